"""Examples cut into forward passes."""

import random

import pytest
import torch
from helpers import dense_logits, examples_of, load, random_rows, reference
from torch.testing import assert_close

import common
from _common.data.batch import length, token_batches


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_token_batches_hold_every_row_once_and_keep_their_budget(seed, padded):
    rng = random.Random(seed)
    budget = rng.randint(1, 200)
    examples = [common.Example([3] * rng.randint(1, 60), [4], place=i) for i in range(rng.randint(1, 30))]
    batches = token_batches(examples, budget, padded)
    assert sorted(example.place for batch in batches for example in batch.examples) == list(range(len(examples)))
    for batch in batches:
        lengths = list(map(length, batch.examples))
        computed = len(lengths) * max(lengths) if padded else sum(lengths)
        assert computed <= budget or len(lengths) == 1
        assert computed - sum(lengths) <= budget // 8


def test_other_prompts_line_up_with_the_same_answers(tiny):
    (batch,) = common.micro_batches(examples_of(random_rows(6)), 8)
    other = batch.with_prompts(lambda example: [5] * (9 - len(example.prompt)) + [6])  # in the opposite order by length
    assert [e.answer for e in other.examples] == [e.answer for e in batch.examples]
    model, expected = load(tiny()), dense_logits(reference(tiny()), other.examples)
    assert_close(model.head(model(other).hidden), expected.float(), atol=1e-4, rtol=0)
    assert torch.equal(other.labels, batch.labels) and torch.equal(other.row, batch.row)


def test_other_prompts_that_would_not_line_up_are_refused():
    with pytest.raises(common.Mistake, match="don't line up"):
        common.Batch([common.Example([3, 4], [5])], whole_prompt=True).with_prompts(lambda _: [3, 4, 6])


def test_numbers_go_from_examples_to_positions_and_back():
    examples = [common.Example([1, 2], [3, 4], learned=[1]), common.Example([5], [6])]
    batch = common.Batch(examples)
    numbers = batch.along_answers(lambda example: [example.prompt[i] for i in example.learned] + example.answer)
    assert numbers.tolist() == batch.labels.tolist()
    assert batch.by_example(numbers) == [(examples[0], [2, 3, 4]), (examples[1], [6])]
    with pytest.raises(ValueError, match="3 numbers were given for 4"):
        batch.along_answers(lambda example: example.answer)
    nothing = common.Batch([])
    assert nothing.by_example(nothing.along_answers(lambda example: 1 / 0)) == []
