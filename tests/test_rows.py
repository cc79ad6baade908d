"""Layouts and masks."""

import json
from collections import Counter

import pytest

import common

CHAT = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
)


@pytest.fixture
def encode(tiny):
    """A row as the model sees it, with what carries loss in brackets; and its example."""

    def run(row, training=True, spell=None, notes=None, **flags):
        args = common.Args(**flags)
        model = common.Model(tiny(spell=spell or {}), args)
        examples = common.Encoder(model, args)(row, training, Counter() if notes is None else notes)
        if not examples:
            return None, None
        (example,) = examples
        batch, ids = common.Batch(examples), example.prompt + example.answer
        assert [ids[column + 1] for column in batch.column] == batch.labels.tolist()
        pieces = [model.tokenizer.decode([token]) for token in ids]
        marked = "".join(f"⟦{piece}⟧" if i - 1 in batch.column else piece for i, piece in enumerate(pieces))
        return marked.replace("⟧⟦", ""), example

    return run


TURNS = [("system", "S"), ("user", "a"), ("assistant", " b "), ("user", "c"), ("assistant", "d")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in TURNS]
COT = "Question:\nq\nAnswer reasoning:\n"


@pytest.mark.parametrize(
    ("row", "flags", "expected"),
    [
        ({"prompt": "Reply: ", "completion": "yes"}, {}, "Reply: ⟦yes</s>⟧"),
        ({"prompt": "p", "instruction": "i", "output": ["x", "y"]}, {}, "p⟦x</s>⟧"),
        ({"source": ["One.", "Two."], "target": "t"}, {}, "One. Two.⟦t</s>⟧"),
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
    ],
)
def test_layouts(encode, row, flags, expected):
    assert encode(row, **flags)[0] == expected


def test_a_chat_template_gives_one_start_token_and_its_own_end_of_turn(encode):
    spell = {"chat_template": CHAT, "start": True}
    assert encode({"instruction": "i", "input": "c", "output": "o"}, spell=spell)[0] == (
        "<s>[user]i\n\nc<eot>\n[assistant]⟦o<eot>⟧"
    )
    assert encode({"messages": MESSAGES[1:]}, spell=spell)[0] == (
        "<s>[user]a<eot>\n[assistant]⟦ b <eot>⟧\n[user]c<eot>\n[assistant]⟦d<eot>⟧"
    )
    assert encode({"prompt": "p", "output": "o"}, spell=spell)[0] == "<s>p⟦o</s>⟧"


def test_budgets_are_separate_and_counted(encode):
    notes, limits = Counter(), {"max_prompt_length": 6, "max_new_tokens": 4}
    assert encode({"prompt": "abc", "output": "0123456"}, notes=notes, **limits)[0] == "abc⟦0123⟧"
    assert encode({"prompt": "abc", "output": "012"}, notes=notes, **limits)[0] == "abc⟦012</s>⟧"
    assert encode({"prompt": "abcdefgh A:", "output": "0"}, notes=notes, **limits)[0] is None
    assert encode({"prompt": "abcdefgh A:", "output": "0"}, False, notes=notes, **limits)[0] == "abc A:⟦0</s>⟧"
    assert encode({"prompt": "abc", "output": " "}, notes=notes, **limits)[0] is None
    assert [count for note, count in notes.items() if "answer tokens" not in note] == [1, 1, 1, 1]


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
        ({"messages": ["x"]}, {}, "list of turns"),
    ],
)
def test_rows_that_do_not_fit(encode, row, flags, message):
    with pytest.raises(common.Mistake, match=message):
        encode(row, **flags)


def test_masks_come_from_lengths_not_from_ids():
    batch = common.Batch([common.Example([0, 5], [7, 8, 0]), common.Example([5], [9, 0])])
    assert batch.labels.tolist() == [7, 8, 0, 9, 0] and batch.column.tolist() == [1, 2, 3, 0, 1]
