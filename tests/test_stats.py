"""What is said of the rows at every start and under --check, and the losses that are refused."""

import re
from functools import partial

import pytest
from chats import tokenizer, word_start_tokenizer
from helpers import write_rows
from loading import load_data, numbered_rows

import common
from _common.data import stats


def lengthening_rows(count):
    """Row i has a prompt of i tokens, and an answer of 2 i + 1 with its stop token."""
    return [{"prompt": "p" * i, "output": "oo" * i} for i in range(1, count + 1)]


def test_a_long_example_is_shown_with_both_ends_and_its_marks(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(stats, "_SHOWN_CHARACTERS", 20)
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "A" + "p" * 200 + "Z", "output": "o"}])
    load_data(tmp_path, check=True, train=(path,))
    assert re.search(r" Ap{9} \[… 182 characters …\] p{9}Z⟦o</s>⟧", capsys.readouterr().out)


def test_the_share_of_answer_tokens_is_rounded_down(tmp_path, capsys):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "p", "output": "o" * 9999}])
    for most, said in ((10_000, "\n"), (9999, ", and 99.9% of the answer tokens, 9,999 of 10,000\n")):
        load_data(tmp_path, train=(path,), max_new_tokens=most)
        assert f"train keeps 100% of its rows, 1 of 1{said}" in capsys.readouterr().out


def test_check_gives_lengths_examples_and_the_sampling_limit(tmp_path, capsys):
    load_data(tmp_path, check=True, train=(write_rows(tmp_path / "a.jsonl", lengthening_rows(100)),), eval_every=0)
    out = capsys.readouterr().out
    assert re.search(r"prompt +50 +90 +99 +100\n +answer +101 +181 +199 +201\n", out)
    assert f"train has {sum(3 * i + 1 for i in range(1, 101)):,} tokens" in out and "up to 402 tokens" in out
    assert re.search(r"the longest \(row 100, 301 tokens.*\n +p{100}⟦o{200}</s>⟧", out)
    assert re.search(r"the first \(row 1, 4 tokens.*\n +p⟦oo</s>⟧", out)


def refused_then_accepted(folder, message, **flags):
    """The lengths that the refusal names must end it."""
    with pytest.raises(common.Mistake, match=message) as refusal:
        load_data(folder, **flags)
    context = int(re.search(r"--max-prompt-length (\d+)$", str(refusal.value))[1])
    load_data(folder, max_prompt_length=context, **flags)
    load_data(folder, max_prompt_length=context // 2, max_new_tokens=context // 2, **flags)


def test_a_context_that_costs_over_a_twentieth_of_the_answer_tokens_is_refused(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "p", "output": "o" * 99}])
    assert len(load_data(tmp_path, train=(path,), context=96).train[0].answer) == 95
    refused_then_accepted(
        tmp_path, "context of 95 tokens would cost 6% of the answer tokens", train=(path,), context=95
    )


@pytest.mark.parametrize("long", [{"prompt": "p" * 60}, {"prompt": "p" * 48, "output": "o" * 20}])
@pytest.mark.parametrize("split", ["train", "test"])
def test_where_no_reference_is_trained_the_rows_count(tmp_path, split, long):
    flags = {split: (write_rows(tmp_path / "a.jsonl", [long, *numbered_rows(4)]),), "context": 50}
    refused_then_accepted(tmp_path, "20% of the rows", kind=partial(common.Encoder, needs_answer=False), **flags)


def test_an_encoders_prompt_does_not_lose_its_middle_unasked(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "p" * 60, "output": "o"}])
    flags = {"words": tokenizer(end=True), "seq2seq": True, "context": 50}
    refused_then_accepted(tmp_path, "100% of the answer tokens", train=(path,), **flags)


def test_one_long_row_among_the_few_held_out_is_no_reason_to_refuse(tmp_path):
    rows = [row | {"id": i} for i, row in enumerate(numbered_rows(40))]
    flags = {"train": (write_rows(tmp_path / "a.jsonl", rows),), "context": 50}
    held = load_data(tmp_path, **flags).dev[0].index

    def lengthening(model, args):
        def encode(row, training, notes):
            return common.Encoder(model, args)(
                row | {"prompt": "p" * 60} if row["id"] == str(held) else row, training, notes
            )

        encode.model = model
        return encode

    assert len(load_data(tmp_path, lengthening, **flags).dev) == 2


def test_a_part_of_the_task_that_is_not_read_is_refused_with_a_way_that_works(tmp_path):
    train = (write_rows(tmp_path / "a.jsonl", [{"text": "A fine film.", "label": "pos"}]),)
    with pytest.raises(common.Mistake, match="'label'.*--columns prompt=text output=label.*--columns text=text"):
        load_data(tmp_path, train=train)
    assert load_data(tmp_path, train=train, columns=("text=text",)).train[0].columns == {"label": "pos"}
    assert load_data(tmp_path, train=train, template="{text}").train[0].references == ["pos"]


@pytest.mark.parametrize("row", [{"prompt": "今天天气", "output": "ok"}, {"prompt": "Weather?", "output": "很好"}])
def test_rows_that_the_tokenizer_cannot_spell_are_refused_unless_they_are_few(tmp_path, row):
    flags = {"words": word_start_tokenizer(), "eval_every": 0}
    load_data(tmp_path, train=(write_rows(tmp_path / "a.jsonl", [row, *numbered_rows(19)]),), **flags)
    with pytest.raises(common.Mistake, match="can't encode 1 of 2 rows"):
        load_data(tmp_path, train=(write_rows(tmp_path / "a.jsonl", [row, *numbered_rows(1)]),), **flags)


def test_an_escape_code_in_a_files_name_does_not_reach_the_terminal(tmp_path, capsys):
    load_data(tmp_path, train=(write_rows(tmp_path / "a\x1b[2J.jsonl", numbered_rows(1)),))
    out, err = capsys.readouterr()
    assert r"a\x1b[2J.jsonl" in out and "\x1b" not in out + err
