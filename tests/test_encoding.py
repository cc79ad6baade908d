"""The budgets: what is cut, split and dropped, and how that is counted."""

import pickle
from collections import Counter

import pytest
from chats import case, chat, encode, shown, tokenizer, tokens, with_loss

import common


def test_budgets_are_separate_and_counted():
    model = tokens(max_prompt_length=6, max_new_tokens=4)
    notes = Counter()
    assert shown(model, {"prompt": "abc", "output": "0123456"}, notes=notes) == "abc⟦0123⟧"
    assert shown(model, {"prompt": "abc", "output": "012"}, notes=notes) == "abc⟦012</s>⟧"
    assert shown(model, {"prompt": "abcdefgh A:", "output": "0"}, notes=notes) == ""
    assert shown(model, {"prompt": "abcdefgh A:", "output": "0"}, False, notes=notes) == "abc A:⟦0</s>⟧"
    assert shown(model, {"prompt": "abc", "output": " "}, notes=notes) == ""
    assert notes == {
        "with the answer cut": 1,
        "dropped for a prompt over --max-prompt-length 6": 1,
        "with the prompt shortened": 1,
        "dropped for an empty answer": 1,
        "answer tokens": 8 + 4 + 2,
        "answer tokens kept": 8,
        "answer tokens lost to --max-new-tokens": 4,
        "answer tokens lost to --max-prompt-length": 2,
    }


@pytest.mark.parametrize("start", [False, True])
@pytest.mark.parametrize("budget", [1, 2, 32, 150, 151])
def test_a_long_text_is_split_so_that_each_token_is_learnt_once(budget, start):
    model = tokens(tokenizer(start=start), max_prompt_length=budget, max_new_tokens=budget)
    row = case("long_text")
    notes = Counter()
    pieces = common.Encoder(model, model.args)(row, True, notes)
    ids = [*model.tokenizer.encode(row["text"]), 0]
    assert common.Batch(pieces).labels.tolist() == ids[1:]
    assert all(len(piece.prompt + piece.answer) == 2 * budget for piece in pieces[:-1])
    assert len(pieces[-1].prompt + pieces[-1].answer) <= 2 * budget
    assert all(after.prompt[-1] == before.answer[-1] for before, after in zip(pieces, pieces[1:], strict=False))
    if start and budget > 1:
        assert {piece.prompt[0] for piece in pieces} == {1}
    assert notes["answer tokens"] == notes["answer tokens kept"] == len(ids) - 1


@pytest.mark.parametrize("name", ["plain", "thinks", "forgets"])
@pytest.mark.parametrize("budget", [25, 45, 46, 47, 48, 100])
def test_a_long_conversation_is_its_longest_beginning_that_fits(name, budget):
    row = case("long_chat") | {"topic": "counting"}
    model = tokens(name, max_prompt_length=budget)
    roomy = tokens(name)
    beginnings = [encode(roomy, row | {"messages": row["messages"][:end]}) for end in range(2, 13, 2)]
    expected = [one for one in beginnings if len(one.prompt + one.cue) <= budget][-1]
    notes = Counter()
    assert encode(model, row, notes=notes) == expected
    assert notes["cut at a turn"] == 1
    assert notes["answer tokens kept"] == common.Batch([expected]).answer_tokens
    assert notes["answer tokens"] == common.Batch(beginnings[-1:]).answer_tokens
    assert notes["answer tokens lost to --max-prompt-length"] == notes["answer tokens"] - notes["answer tokens kept"]


def test_a_cut_never_makes_an_answer_of_a_turn_marked_as_wrong():
    row = chat("a", "b", "c", "wrong", "long " * 20, "d", tools="add(a, b)")
    row["messages"][3]["weight"] = 0
    assert with_loss(shown(tokens("plain", max_prompt_length=60), row)) == ["b<|end|>"]


def test_alpacas_history_is_cut_too():
    row = case("alpaca_system_history") | {"instruction": "long " * 20}
    assert with_loss(shown(tokens("plain", max_prompt_length=60), row)) == ["Blue.<|end|>"]


def test_scoring_keeps_the_last_question_of_a_long_conversation():
    example = encode(tokens("plain", max_prompt_length=60), case("long_chat"), training=False)
    assert len(example.prompt) == 60
    assert example.references == ["7."]


def test_an_encoder_can_be_sent_to_another_process():
    model = tokens("thinks")
    copy = pickle.loads(pickle.dumps(common.Encoder(model, model.args)))
    assert copy(case("two_turns"), True, Counter()) == [encode(model, case("two_turns"))]
