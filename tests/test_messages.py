"""Conversations as people have them."""

import json
from collections import Counter

import pytest
from chats import case, chat, encode, shown, template, tokenizer, tokens, with_loss

import common

CALL = {"name": "add", "arguments": {"a": 2, "b": 3}}
CALLED = ['<call>add{"a": 2, "b": 3}</call><|end|>', "It is 5.<|end|>"]


def with_turn(row, number, **fields):
    turns = list(row["messages"])
    turns[number] = turns[number] | fields
    return row | {"messages": turns}


def test_text_parts_are_text():
    model = tokens("plain")
    assert encode(model, case("text_parts")) == encode(model, case("one_turn"))
    parts = [{"type": "text", "text": "Bl"}, {"type": "text", "text": "ue."}]
    assert encode(model, chat("Name a colour.", parts)) == encode(model, case("one_turn"))


@pytest.mark.parametrize("name", ["loss_false", "weight_zero", "loss_weight"])
def test_a_turn_marked_as_wrong_is_read_but_not_learnt(name):
    text = shown(tokens("plain"), case(name))
    assert "<|assistant|>6<|end|>" in text
    assert with_loss(text) == ["5<|end|>"]


@pytest.mark.parametrize("mark", [{"loss": False}, {"weight": 0.0}, {"weight": "0"}, {"Loss": "FALSE"}, {"train": 0}])
def test_a_last_turn_marked_as_wrong_is_neither_answer_nor_reference(mark):
    row = with_turn(chat("a", "b", "c", "wrong"), 3, **mark)
    assert with_loss(shown(tokens("plain"), row)) == ["b<|end|>"]
    assert encode(tokens("plain"), row, training=False).references == []


def test_the_nulls_that_parquet_fills_in_change_nothing():
    nulls = dict.fromkeys(["tool_calls", "weight", "loss", "name", "reasoning_content"])
    row = {"messages": [turn | nulls for turn in chat("a", "b")["messages"]], "tools": None, "system": None}
    assert encode(tokens("tools"), row) == encode(tokens("tools"), chat("a", "b"))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"content": None},
        {"tool_calls": [CALL]},
        {"tool_calls": json.dumps([CALL])},
        {"tool_calls": [{"id": "c1", "type": "function", "function": CALL | {"arguments": '{"a":2,"b":3}'}}]},
        {"tool_calls": None, "function_call": CALL},
    ],
)
def test_a_call_in_any_spelling_keeps_its_numbers(fields):
    assert with_loss(shown(tokens("tools"), with_turn(case("tool_calls"), 1, **fields))) == CALLED


def test_sharegpts_calls_and_tools_are_openais():
    row = case("tool_calls")
    said = {"human": "What is 2 + 3?", "function_call": json.dumps(CALL), "observation": "5", "gpt": "It is 5."}
    turns = [{"from": speaker, "value": text} for speaker, text in said.items()]
    sharegpt = {"conversations": turns, "tools": json.dumps([row["tools"][0]["function"]])}
    model = tokens("tools")
    assert shown(model, sharegpt) == shown(model, row)


@pytest.mark.parametrize("name", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_under_any_name(name):
    row = with_turn(chat("q", "a"), 1, **{name: "t"})
    assert with_loss(shown(tokens("field"), row)) == ["<think>t</think>a<|end|>"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weight": 0.5}, "`weight` is 0.5.*write 1 or 0"),
        ({"content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, "'image_url'"),
        ({"tool_calls": [{"arguments": {}}]}, "needs a `name`"),
        ({"tool_calls": "add(2, 3)"}, "`tool_calls` is not JSON"),
        ({"tool_calls": '{"name": "a", "name": "b"}'}, "'name' is given twice"),
        ({"role": "narrator"}, "'narrator'"),
        ({"role": None}, "role and content"),
    ],
)
def test_a_turn_that_cannot_be_read_is_refused_by_its_cause(fields, message):
    with pytest.raises(common.Mistake, match=message):
        encode(tokens("tools"), with_turn(chat("a", "b"), 1, **fields))


@pytest.mark.parametrize("number", [1, 3])
def test_a_turns_field_that_may_matter_is_named(number):
    notes = Counter()
    encode(tokens("plain"), with_turn(chat("a", "b", "c", "d"), number, loss_mask=0, images=[]), notes=notes)
    assert [note for note in notes if "doubt" in note] == [
        "doubt: a turn has `loss_mask`, which the model would not get; remove it"
    ]


def test_an_encoder_decoder_says_that_it_learns_only_the_last_reply():
    notes = Counter()
    encode(tokens("plain", seq2seq=True), chat("a", "b", "c", "d"), notes=notes)
    assert any("reads but doesn't learn" in note for note in notes)


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "thinking", "thinking": "t"}, {"type": "text", "text": "a"}],
        [{"type": "reasoning", "value": "t"}, {"type": "text", "value": "a"}],
        [{"type": "thinking", "text": None, "thinking": "t"}, {"type": "output_text", "text": "a"}],
    ],
)
def test_parts_in_any_spelling(parts):
    row = with_turn(chat([{"type": "text", "value": "q"}], parts), 1, reasoning_content=None)
    assert shown(tokens("field"), row) == "<|user|>q<|end|><|assistant|>⟦<think>t</think>a<|end|>⟧"


def test_half_a_character_in_a_call_is_a_mistake():
    row = with_turn(chat("a", "b"), 1, tool_calls=[{"name": "f", "arguments": {"x": "\ud800"}}])
    with pytest.raises(common.Mistake, match="not valid Unicode"):
        encode(tokens("tools"), row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(*["a"] * 50_000), "50,000 turns, over the limit of 2,000"),
        ({"instruction": "i", "history": [["a", "b"]] * 1000, "output": "o"}, "2,001 turns, over the limit"),
        ({"messages": chat("a")["messages"] + [{"role": "assistant", "content": "b"}] * 101}, "100 replies in a row"),
    ],
)
def test_a_conversation_beyond_the_limits_is_refused(row, message):
    with pytest.raises(common.Mistake, match=message):
        encode(tokens("plain"), row)


def test_a_system_turn_that_the_template_drops_is_named_but_not_one_that_it_rewrites():
    row = chat("a", "b", system="Be brief. /no_think")
    drops = template("{% if m.role != 'system' %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endif %}")
    rewrites = template("<|{{ m.role }}|>{{ m.content.replace('/no_think', '') }}<|end|>")
    for source, is_named in ((drops, True), (rewrites, False)):
        encode(tokens(tokenizer(source)), row, notes=(notes := Counter()))
        assert any("doubt: the chat template leaves the system turn out" in note for note in notes) == is_named
