"""Each layout's reader: the text that a row becomes, and the rows that are refused."""

import json
from collections import Counter

import pytest
from chats import case, chat, encode, shown, tokens

import common

ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
)
TURNS = [("system", "S"), ("user", "a"), ("assistant", " b "), ("user", "c"), ("assistant", "d")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS]
COT = "Question:\nq\nAnswer reasoning:\n"


LAYOUTS = [
    ({"prompt": "Reply: ", "completion": "yes"}, {}, "Reply: ⟦yes</s>⟧"),
    ({"prompt": "p", "instruction": "i", "output": ["x", "y"]}, {}, "p⟦x</s>⟧"),
    ({"source": ["One.", "Two."], "target": "t"}, {}, "One. Two.⟦t</s>⟧"),
    ({"prompt": '[{"role": "admin"}]', "completion": "c"}, {}, '[{"role": "admin"}]⟦c</s>⟧'),
    ({"text": ["a", "b"]}, {}, "a⟦ b</s>⟧"),
    ({"answer": "a", "label": "y"}, {"template": "{answer}?"}, "a?⟦y</s>⟧"),
    ({"question": "q", "answer": "x\n#### Notes"}, {"template": "cot"}, COT + "⟦x\n#### Notes</s>⟧"),
    ({"text": "abc"}, {}, "a⟦bc</s>⟧"),
    (
        {"instruction": "i", "input": None, "output": "o"},
        {},
        ALPACA.format("") + "### Instruction:\ni\n\n### Response:\n⟦o</s>⟧",
    ),
    (
        {"question": "i", "context": "c", "answer": "o"},
        {},
        ALPACA.format(", paired with an input that provides further context")
        + "### Instruction:\ni\n\n### Input:\nc\n\n### Response:\n⟦o</s>⟧",
    ),
    ({"question": " q ", "answer": "why\n#### 1,800"}, {}, COT + "⟦why\nTherefore, the answer is: 1,800</s>⟧"),
    (
        {"question": "q", "answer_cot": "why", "answer_value": "3"},
        {},
        COT + "⟦why\nTherefore, the answer is: 3</s>⟧",
    ),
    (
        {"question": "q", "answer_cot": "def solution(): 3", "answer_value": "3"},
        {},
        COT + "⟦def solution(): 3</s>⟧",
    ),
    ({"instruction": "i", "output": "o"}, {"template": "chat"}, "<|user|>\ni\n<|assistant|>\n⟦o</s>⟧"),
    *(
        (row, {}, "<|system|>\nS\n<|user|>\na\n<|assistant|>\n⟦b</s>⟧\n<|user|>\nc\n<|assistant|>\n⟦d</s>⟧")
        for row in ({"messages": MESSAGES}, {"conversations": SHAREGPT}, {"messages": json.dumps(MESSAGES)})
    ),
    (
        {"p": "{x}", "c": {"t": ["u", "v"]}, "y": 3},
        {"template": r"{P}\n{c[t][1]}", "target": "={y}"},
        "{x}\nv⟦=3</s>⟧",
    ),
    *(
        ({"p": "p", "label": label}, {"template": "{p}", "labels": ("no", "yes")}, "p⟦yes</s>⟧")
        for label in (True, "TRUE", 1, "1.0", "Yes")
    ),
]


@pytest.mark.parametrize("row_format", [1, 2])
@pytest.mark.parametrize(("row", "flags", "expected"), LAYOUTS)
def test_layouts(row, flags, expected, row_format):
    assert shown(tokens(row_format=row_format, **flags), row) == expected


@pytest.mark.parametrize(
    ("row", "flags"),
    [(row, flags) for row, flags, _ in LAYOUTS if "text" not in row]
    + [({"instruction": "i", "system": "S", "output": "o"}, {"template": name}) for name in ("alpaca", "cot", "chat")],
)
def test_an_examples_row_gives_the_same_prompt_again(row, flags):
    model = tokens("plain", **flags)
    example = encode(model, row)
    again = encode(model, json.loads(json.dumps(example.row)), training=False)
    assert (again.prompt, again.learned, again.answer) == (example.prompt, example.learned, [])


def test_alpacas_system_and_history_come_before_the_instruction():
    row = case("alpaca_system_history")
    expected = (
        "<|system|>Answer in one word.<|end|><|user|>Name a colour.<|end|><|assistant|>⟦Blue.<|end|>⟧"
        "<|user|>Another.<|end|><|assistant|>⟦Red.<|end|>⟧"
    )
    assert shown(tokens("plain"), row) == expected
    assert shown(tokens("plain"), row | {"history": json.dumps(row["history"])}) == expected
    assert shown(tokens(), row) == (
        "Answer in one word.\n\n" + ALPACA.format("") + "### Instruction:\nName a colour.\n\n### Response:\nBlue.\n\n"
        "### Instruction:\nAnother.\n\n### Response:\n⟦Red.</s>⟧"
    )


@pytest.mark.parametrize("empty", ["", [], "[]", None])
def test_an_empty_system_or_history_changes_nothing(empty):
    row = {"instruction": "i", "output": "o"}
    assert encode(tokens(), row | {"history": empty, "system": " "}) == encode(tokens(), row)


def test_only_the_completion_of_a_conversational_prompt_carries_loss():
    model = tokens("plain")
    assert encode(model, case("conversational_prompt")) == encode(model, case("one_turn"))
    turns = chat("a", "b", "c", "d")["messages"]
    expected = "<|user|>a<|end|><|assistant|>b<|end|><|user|>c<|end|><|assistant|>⟦d<|end|>⟧"
    assert shown(model, {"prompt": turns[:3], "completion": turns[3:]}) == expected
    assert shown(model, {"prompt": json.dumps(turns[:3]), "completion": json.dumps(turns[3:])}) == expected
    assert shown(model, {"prompt": turns[:3], "completion": "d"}) == expected


def test_a_target_answers_a_conversation():
    model = tokens("plain", target="{gold}")
    assert shown(model, chat("a", gold="b")) == "<|user|>a<|end|><|assistant|>⟦b<|end|>⟧"


def test_other_fields_are_kept_and_those_that_may_matter_are_named():
    notes = Counter()
    row = {"prompt": "p", "completion": "c", "system": "S", "history": [], "id": "7", "weights": "2"}
    example = encode(tokens(), row, notes=notes)
    assert example.columns == {"system": "S", "history": [], "id": "7"}
    assert example.row == {"prompt": "p", "weights": 2}
    assert [note for note in notes if note.startswith("unread")] == ["unread field system"]

    notes.clear()
    example = encode(tokens(template="{system}{prompt}"), row, notes=notes)
    assert example.columns["system"] == "S"
    assert not [note for note in notes if note.startswith("unread")]


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"prompt": "Name a fruit"}, {}, r"needs an answer \(completion.*\['prompt'\]"),
        ({"q": "x", "a": "y"}, {}, r"\['q', 'a'\].*--columns"),
        ({"q": "x", "output": "y"}, {"template": "{question}"}, r"\{question\}.*\['q', 'output'\]"),
        ({"prompt": "x", "output": "2"}, {"labels": ("no", "yes")}, "'2' is not an index into --labels"),
        ({"instruction": " ", "output": "y"}, {}, "prompt is empty"),
        ({"text": "x", "summary": "y"}, {"target": "{summary}"}, "add --template"),
        ({"prompt": "x", "output": "5"}, {"labels": tuple("12345")}, "'5' is not an index"),
        ({"prompt": "", "output": "y"}, {}, "prompt is empty"),
        ({"prompt": {"a": 1}, "output": "y"}, {}, "nested"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, {}, "narrator"),
        ({"instruction": "i", "output": "o", "history": ["a", "b"]}, {}, "pairs"),
        ({"prompt": "x", "output": "y", "weights": "high"}, {}, "must be a number"),
        ({"prompt": chat("a")["messages"]}, {}, "needs an answer"),
        ({"prompt": str(chat("a")["messages"]), "completion": "b"}, {}, "must be JSON"),  # as pandas writes a list
        ({"messages": ""}, {}, "conversation is empty"),
        ({"messages": ["x"]}, {}, "list of turns"),
    ],
)
def test_rows_that_do_not_fit(row, flags, message):
    with pytest.raises(common.Mistake, match=message):
        encode(tokens(**flags), row)
