"""Each layout's reader: the text that a row becomes, and the rows that are refused."""

import json

import pytest
from chats import CASES, case, chat, encode, shown, tokens, unread, with_loss
from loading import read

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
    ({"question": "q", "answer": "x\n#### Notes\nNone."}, {"template": "cot"}, COT + "⟦x\n#### Notes\nNone.</s>⟧"),
    ({"prompt": "p", "answer": "a"}, {}, "p⟦a</s>⟧"),
    ({"prompt": "p", "completion": "", "answer": "a", "output": "o"}, {}, "p⟦o</s>⟧"),
    ({"question": "q", "answer": "why\n#### 1/2"}, {}, COT + "⟦why\nTherefore, the answer is: 1/2</s>⟧"),
    ({"question": "q", "solution": "", "answer": "3"}, {}, COT + "⟦Therefore, the answer is: 3</s>⟧"),
    *(
        ({asked: "q", reasoning: "why", "answer": "3"}, {}, COT + "⟦why\nTherefore, the answer is: 3</s>⟧")
        for asked, reasoning in (("question", "solution"), ("problem", "solution"), ("question", "rationale"))
    ),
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


@pytest.mark.parametrize(("row", "flags", "expected"), LAYOUTS)
def test_layouts(row, flags, expected):
    assert shown(tokens(**flags), row) == expected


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


def test_other_fields_are_kept_with_their_numbers():
    row = {"prompt": "p", "completion": "c", "history": [], "id": "7", "weights": "2", "category": "x"}
    example = encode(tokens(), row)
    assert example.columns == {"id": "7", "category": "x"}
    assert example.row == {"prompt": "p", "weights": 2, "category": "x"}


PAIR = {"prompt": "Why?", "completion": "So."}


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"text": "Fine.", "label": 1}, {}, ["label"]),
        ({"text": "Long.", "summary": "Short."}, {}, ["summary"]),
        (PAIR | {"system": "Be brief."}, {"raw": True}, ["system"]),
        (PAIR | {"rationale": "Because."}, {}, ["rationale"]),
        ({"question": "Which?", "choices": ["x", "y"], "answer": "x"}, {}, ["choices"]),
        ({"question": "Who?", "text": "Ann left.", "answer": "Ann"}, {}, ["text"]),
        ({"question": "Who?", "context": "Ann left.", "answer": "Ann"}, {"template": "cot"}, ["context"]),
        (chat("What is it?", "A cat.", images=["a.png"]), {}, ["images"]),
        (PAIR | {"system": "Be brief."}, {"template": "{system}{prompt}"}, []),
        (PAIR | {"system": "", "tools": [], "context": None}, {}, []),
        (PAIR | {"id": 7, "source": "web"}, {}, ["id", "source"]),
    ],
)
def test_every_filled_field_that_is_not_read_is_named(row, flags, expected):
    assert unread(tokens(**flags), row) == expected


def test_an_answer_that_is_labelled_bad_is_neither_trained_nor_a_reference():
    model = tokens("plain")
    assert [with_loss(shown(model, row)) for row in read(CASES / "judged_bad.jsonl")] == [[], ["5<|end|>"]]
    for row in (
        chat("a", "b", "c", "d", label="False"),
        PAIR | {"label": False},
        {"prompt": chat("a")["messages"], "completion": "b", "label": False},
        {"instruction": "i", "output": "o", "kto_tag": False},
    ):
        assert shown(model, row) == "" and encode(model, row, training=False).references == []
    assert shown(tokens(template="Q: {prompt}"), PAIR | {"label": False}) == ""


@pytest.mark.parametrize("flags", [{"target": "{label}"}, {"template": "{prompt}"}])
def test_a_label_that_is_itself_the_answer_may_be_false(flags):
    assert shown(tokens(**flags), {"prompt": "p", "label": False}) == "p⟦false</s>⟧"


@pytest.mark.parametrize("name", ["messages", "prompt"])
def test_a_conversation_with_no_reply_has_its_gold_answer_as_reference(name):
    model = tokens("plain")
    example = encode(model, {name: chat("2 + 3?")["messages"], "answer": 5}, training=False)
    assert (example.references, example.row["value"]) == (["5"], "5")
    assert encode(model, {name: chat("Where?")["messages"], "answer": "Oslo"}, training=False).references == ["Oslo"]


def test_a_chat_model_gets_a_problem_in_its_template_and_is_asked_for_a_form_that_we_read():
    example = encode(tokens("plain"), {"question": "2 + 3?", "answer": "Add.\n#### 5"})
    assert example.text.startswith("<|user|>2 + 3?\n\n") and example.text.endswith("<|end|><|assistant|>")
    assert common.COT_MARKER.strip() in example.text and example.references == ["5"]
