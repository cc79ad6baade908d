"""What common.py itself holds: the model, its logits, and pairs of models."""

import pytest
from helpers import (
    SMALL,
    VOCABULARY,
    examples_of,
    random_rows,
)

import common

EXAMPLES = examples_of(random_rows(5))


def pair(teacher, student):
    models = [common.Model(name, common.Args(**SMALL)) for name in (teacher, student)]
    common.pair_models(*models)
    return models


def test_tokenizers_of_one_size_with_two_ids_exchanged_are_refused(tiny):
    swapped = [*VOCABULARY[:10], VOCABULARY[11], VOCABULARY[10], *VOCABULARY[12:]]
    with pytest.raises(common.Mistake, match="'h' is id 10 to the student and 11 to the teacher.*--seqkd"):
        pair(tiny(tokenizer={"vocabulary": swapped}), tiny())


def test_different_end_tokens_warn_and_both_stop(tiny, capsys):
    _, student = pair(tiny(tokenizer={"eos": "m"}), tiny())
    assert student.stop_ids == [0, 15]
    assert "end tokens" in capsys.readouterr().err


def test_the_tokenizer_flag_does_not_hide_a_teachers_different_ids(tiny):
    teacher, args = tiny(tokenizer={"vocabulary": VOCABULARY[::-1]}), common.Args(tokenizer=tiny())
    assert common.tokenizer_difference(common.Model(teacher, args, trained=False), common.Model(tiny(), args))
