"""A conversation's ids are the template's own, and the loss is on the assistant's part."""

import json
import random
from collections import Counter

import pytest
from chats import TEMPLATES, case, chat, encode, shown, template, tokenizer, tokens, with_loss

import common

THOUGHT = "<think>\nTwo and three make five.\n</think>\n\n5<|end|>"
WORDS = ["a", "user", "assistant", " ", "\n", "é", "猫", "5", "<", "[over]", "{{ x }}", "\ue000"]


def own_ids(model, turns, **options):
    return model.tokenizer.apply_chat_template(turns, return_dict=False, **options)


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_conversation_is_the_templates_own_text_with_loss_on_its_replies(name):
    model = tokens(name)
    rng = random.Random(name)
    for _ in range(10):
        texts = [f"T{i}" + "".join(rng.choices(WORDS, k=4)) + "." for i in range(2 * rng.randint(1, 4))]
        turns = chat(*texts)["messages"]
        skipped = [i for i in range(1, len(turns) - 1, 2) if rng.random() < 0.3]
        row = {"messages": [turn | {"loss": i not in skipped} for i, turn in enumerate(turns)]}
        example = encode(model, row)

        assert example.prompt + example.cue == own_ids(model, turns[:-1], add_generation_prompt=True)
        ids = example.prompt + example.answer
        whole = own_ids(model, turns)
        if name in ("open-ended", "no markers"):  # Their last turn has no stop token of its own.
            assert model.tokenizer.decode(ids[:-1]) == model.tokenizer.decode(whole).rstrip()
        else:
            assert ids == whole
        assert ids[-1] in model.stop_ids
        learnt = model.tokenizer.decode(common.Batch([example]).labels)
        assert [i for i, text in enumerate(texts) if text in learnt] == sorted({*range(1, len(texts), 2)} - {*skipped})
        assert model.decode(example.answer).strip() == example.references[0] == texts[-1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", ["Blue.<|end|>", "Red.<|end|>"]),
        ("thinks", ["Blue.<|end|>", "<think>\n\n</think>\n\nRed.<|end|>"]),
        ("opens", ["Blue.<|end|>", "\n</think>\n\nRed.<|end|>"]),
        ("forgets", ["Blue.<|end|>", "Red.<|end|>"]),
        ("channels", ["<|final|>Blue.<|end|>", "<|final|>Red.<|done|>"]),
        ("open-ended", ["Blue.<|user|>", "Red.<|user|>"]),
        ("two closers", ["Blue.<|said|><|end|>", "Red.<|said|><|end|>"]),
        ("no markers", [" Blue. [over]", " Red. [over]</s>"]),
        ("moves system", [" Blue.<|end|>", " Red.<|end|>"]),
    ],
)
def test_the_loss_runs_from_the_generation_prompt_through_what_closes_the_turn(name, expected):
    assert with_loss(shown(tokens(name), case("two_turns"))) == expected


@pytest.mark.parametrize("row", ["reasoning_content", "think_in_content"])
@pytest.mark.parametrize("name", ["thinks", "opens", "forgets"])
def test_reasoning_is_trained_once_and_is_part_of_the_reference(name, row):
    model = tokens(name)
    example = encode(model, case(row))
    text = model.tokenizer.decode(example.prompt + example.answer)
    assert text == "<|user|>What is 2 + 3?<|end|><|assistant|>" + THOUGHT
    assert example.cue == []
    assert example.references == [model.decode(example.answer)] == [THOUGHT.removesuffix("<|end|>")]


def test_reasoning_in_the_content_is_not_put_after_an_empty_one():
    assert with_loss(shown(tokens("field"), case("think_in_content"))) == [THOUGHT.replace("\n", "")]


@pytest.mark.parametrize(
    ("name", "reply", "ending"),
    [
        ("thinks", {"content": "<think>\nSo"}, "<|assistant|>⟦<think>\nSo⟧"),
        ("opens", {"content": "<think>\nSo"}, "<|assistant|><think>\n⟦So⟧"),
        ("channels", {"content": "", "reasoning_content": "So"}, "<|assistant|>⟦<|aside|>So⟧"),
        ("two closers", {"content": "So"}, "<|assistant|>⟦So⟧"),
        ("open-ended", {"content": "So"}, "<|assistant|>⟦So⟧"),
    ],
)
def test_an_unfinished_reply_stays_open(name, reply, ending):
    turns = [*chat("q")["messages"], {"role": "assistant"} | reply]
    assert shown(tokens(name), {"messages": turns, "unfinished": True}).endswith(ending)


def test_where_the_finished_turn_lacks_the_prompts_end_sampling_still_has_it():
    model = tokens("forgets")
    notes = Counter()
    example = encode(model, case("one_turn"), notes=notes)
    assert model.tokenizer.decode(example.prompt + example.answer).endswith("<|assistant|>Blue.<|end|>")
    assert model.tokenizer.decode(example.with_answer([]).prompt).endswith("<|assistant|><think>\n")
    assert notes[r"whose answer lacks the generation prompt's '<think>\n' (see --chat-variables)"] == 1


def test_where_the_finished_turn_changes_earlier_ones_the_generation_prompt_wins():
    expected = "<|user|>a<|assistant|>⟦ b<|end|>⟧<|user|>Sc<|assistant|>⟦ d<|end|>⟧"
    assert shown(tokens("moves system"), chat("a", "b", "c", "d", system="S")) == expected


@pytest.mark.parametrize("row", ["tool_calls", "tools_unused"])
@pytest.mark.parametrize("name", ["tools", "channels"])
def test_tools_are_the_templates_own(name, row):
    model = tokens(name)
    example = encode(model, case(row))
    plain = json.loads(json.dumps(case(row)).replace('"2"', "2").replace('"3"', "3"))
    assert example.prompt + example.answer == own_ids(model, plain["messages"], tools=plain["tools"])


def test_a_call_ends_with_its_own_token_and_its_result_has_no_loss():
    call = '<call>add{"a": 2, "b": 3}</call>'
    row = case("tool_calls")
    assert with_loss(shown(tokens("channels"), row))[0] == call + "<|wait|>"
    model = tokens("open-ended")
    assert with_loss(shown(model, row)) == [call + "<|tool|>", "It is 5.<|user|>"]
    assert with_loss(shown(model, row | {"messages": row["messages"][:2]})) == [call + "<|tool|>"]


def test_tools_and_calls_that_a_template_ignores_stay_in_the_text():
    row = case("tool_calls") | {"system": "S"}
    assert shown(tokens("plain"), row) == (
        f"<|system|>S\n\n{json.dumps(row['tools'])}<|end|><|user|>What is 2 + 3?<|end|>"
        '<|assistant|>⟦{"name": "add", "arguments": {"a": 2, "b": 3}}<|end|>⟧'
        "<|tool|>5<|end|><|assistant|>⟦It is 5.<|end|>⟧"
    )


def test_a_template_of_two_roles_gets_tools_and_results_from_the_user():
    turn = "{% if m.role in ('user', 'assistant') %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endif %}"
    text = shown(tokens(tokenizer(template(turn))), case("tool_calls") | {"tools": "add(a, b)"})
    assert text.startswith("<|user|>add(a, b)\n\nWhat is")
    assert "<|user|>5<|end|>" in text


@pytest.mark.parametrize("name", ["plain", "channels", "no markers"])
def test_a_greeting_has_no_loss_and_replies_in_a_row_each_have_their_own(name):
    roles = ["assistant", "user", "assistant", "assistant", "assistant", "user", "assistant"]
    turns = [{"role": role, "content": f"T{i}", "loss": i != 3} for i, role in enumerate(roles)]
    learnt = with_loss(shown(tokens(name), {"messages": turns}))
    assert [text.count("T") for text in learnt] == [1, 1, 1]
    assert all(f"T{i}" in text and "assistant" not in text for i, text in zip((2, 4, 6), learnt, strict=True))


def test_a_stop_token_in_a_reply_is_neither_its_end_nor_doubled():
    row = chat("a", "say <|end|> so", "c", "d<|end|>\n")
    assert with_loss(shown(tokens("plain"), row)) == ["say <|end|> so<|end|>", "d<|end|>"]


def test_a_template_that_looks_at_how_a_turn_ends():
    turn = "<|{{ 'tool' if m.content.endswith('</result>') else m.role }}|>{{ m.content }}<|end|>"
    text = shown(tokens(tokenizer(template(turn))), chat("a", "b", "it gave 5 and no error</result>", "d"))
    assert "<|tool|>" in text
    assert with_loss(text) == ["b<|end|>", "d<|end|>"]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ("{{ raise_exception('Only pictures') }}", "refuses this conversation: Only pictures"),
        ("{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>", "doesn't show a turn's text"),
        ("{{ m.content | length }}{{ m.content }}<|end|>", "puts this conversation's replies"),
    ],
)
def test_a_template_that_cannot_be_served_is_refused_by_name_unless_the_text_is_raw(turn, message):
    model = tokens(tokenizer(template(turn)))
    with pytest.raises(common.Mistake, match=f"{model.name} .*{message}|{model.name} {message}"):
        encode(model, case("two_turns"))
    assert shown(tokens(model.tokenizer, raw=True), {"prompt": "p", "completion": "c"}) == "p⟦c</s>⟧"


def test_reasoning_that_the_template_has_no_place_for_is_trained_between_markers():
    assert with_loss(shown(tokens("plain"), case("reasoning_content"))) == [THOUGHT]


def test_earlier_reasoning_that_the_template_leaves_out_is_counted():
    notes = Counter()
    encode(tokens("thinks"), {"messages": case("reasoning_content")["messages"] * 2}, notes=notes)
    assert notes["with earlier reasoning that the chat template leaves out"] == 1


@pytest.mark.parametrize("other", ["user", "tool"])
def test_the_work_grows_as_the_turns_do(other, monkeypatch):
    model = tokens("plain")
    render, written = model.template.render, []
    monkeypatch.setattr(
        model.template, "render", lambda turns, *a, **k: written.append(len(turns)) or render(turns, *a, **k)
    )
    turns = [{"role": ("assistant", other)[i % 2], "content": f"T{i}"} for i in range(399)]
    text = shown(model, {"messages": chat("go")["messages"] + turns})
    assert with_loss(text) == [f"T{i}<|end|>" for i in range(0, 399, 2)]
    assert sum(written) < 10 * 400
