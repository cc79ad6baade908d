"""Which of an example's tokens carry loss, and how that is shown."""

import pytest
from chats import tokenizer, word_start_tokenizer

import common
from _common.data.batch import marked_text, remove_middle


def test_masks_come_from_lengths_not_from_ids():
    batch = common.Batch([common.Example([0, 5], [7, 8, 0]), common.Example([5], [9, 0])])
    assert batch.labels.tolist() == [7, 8, 0, 9, 0]
    assert batch.column.tolist() == [1, 2, 3, 0, 1]


def test_the_marks_are_on_what_a_batch_scores():
    words = tokenizer()
    example = common.Example(words.encode("ab\ncd"), words.encode("ef"), learned=[1, 2])
    assert marked_text(example, words) == r"a⟦b\n⟧cd⟦ef⟧"
    assert words.decode(common.Batch([example]).labels) == "b\nef"


def test_a_word_start_mark_at_the_answers_start_shows():
    words = word_start_tokenizer()
    assert marked_text(common.Example(words.encode("x"), words.encode("Blue")), words) == "x⟦ Blue⟧"


def test_a_new_answer_follows_the_cue_and_the_rows_own_does_not():
    example = common.Example([1, 2], [5], learned=[1], cue=[3])
    assert example.with_answer([6]) == common.Example([1, 2, 3], [6])
    assert example.with_answer(example.answer) == common.Example([1, 2], [5], cue=[3])


@pytest.mark.parametrize("cue", [[], [20, 21]])
@pytest.mark.parametrize("budget", range(1, 13))
def test_a_shortened_prompt_fits_and_its_places_follow_their_tokens(budget, cue):
    example = common.Example(list(range(10)), [], learned=[2, 3, 7, 8], cue=list(cue))
    remove_middle(example, budget)
    assert len(example.prompt + example.cue) == min(budget, 10 + len(cue))
    for place in example.learned:
        assert example.prompt[place] in (2, 3, 7, 8)
        assert place == 0 or example.prompt[place - 1] == example.prompt[place] - 1
