"""Examples in micro-batches, and their random numbers."""

import random

import pytest
import torch
from helpers import dense_logits, examples_of, load, random_rows, reference
from torch.testing import assert_close

import common
from _common.data.batch import length, micro_batches


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_micro_batches_hold_every_row_once_and_keep_their_size(seed, padded):
    rng = random.Random(seed)
    most = rng.randint(1, 200)
    examples = [common.Example([3] * rng.randint(1, 60), [4], place=i) for i in range(rng.randint(1, 30))]
    batches = micro_batches(examples, 0, most, padded, common.UNLIMITED, False)
    assert sorted(example.place for batch in batches for example in batch.examples) == list(range(len(examples)))
    for batch in batches:
        lengths = list(map(length, batch.examples))
        computed = len(lengths) * max(lengths) if padded else sum(lengths)
        assert computed <= most or len(lengths) == 1
        assert computed - sum(lengths) <= most // 8


def test_other_prompts_line_up_with_the_same_answers(tiny):
    batch = common.Batch(examples_of(random_rows(6)))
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


def test_a_size_in_rows_and_a_long_row_that_must_be_alone():
    examples = [common.Example([3] * size, []) for size in (2, 9, 3, 8, 4, 1)]
    batches = micro_batches(examples, 3, common.UNLIMITED, False, 8, False)
    assert [list(map(length, batch.examples)) for batch in batches] == [[9], [8], [4, 3, 2], [1]]


def test_a_repeated_example_gets_other_random_numbers_whatever_stands_beside_it():
    one, other = (common.Example([3], [], place=place) for place in (0, 1))
    numbers = common.uniform_numbers([one, other, one, one, other], (0, 0), 4)
    assert len(set(map(tuple, numbers.tolist()))) == 5
    assert torch.equal(common.uniform_numbers([other, other], (0, 0), 4), numbers[[1, 4]])
