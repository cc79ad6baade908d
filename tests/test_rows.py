"""Readers, layouts and masks."""

import csv
import gzip
import io
import json
import random
from collections import Counter

import datasets
import pytest
from helpers import write_rows

import common

CLEAN = [
    {"prompt": "Say null, twice; now", "completion": "NA"},
    {"prompt": 'Two "lines"\nhere', "completion": "007"},
    {"prompt": "Größe 今天", "completion": "1.50"},
    {"prompt": "When?", "completion": "2024-01-02"},
    {"prompt": "Nothing", "completion": "None"},
]
CHAT = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
ALPACA = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request.\n\n"
)


def read(path, **flags):
    return [row for _, row in common.read_rows([str(path)], common.DataArgs(**flags))]


def table(rows=CLEAN, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


LINES = "".join(json.dumps(row) + "\n" for row in CLEAN)
SAVED = {
    "plain.csv": table(),
    "bom.csv": "\ufeff" + table(),
    "semicolons.csv": table(delimiter=";"),
    "excel.CSV": "\ufeffsep=;\r\n" + table(delimiter=";").replace("\n", "\r\n"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "title.csv": "My prompts, v2\n,\n\n" + table(),
    "title-like-a-field.csv": "Prompt\n" + table(delimiter=";"),
    "case.csv": table(header=(" Prompt", "COMPLETION ")),
    "empty-rows.csv": table(CLEAN[:2]) + ",\n\n" + table(CLEAN[2:]) + " , \n",
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "plain.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "lines.json": LINES,
    "array.json": json.dumps(CLEAN, indent=2),
    "array.jsonl": json.dumps(CLEAN),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, name, zipped):
    path = tmp_path / (name + ".gz" * zipped)
    path.write_bytes((gzip.compress if zipped else bytes)(SAVED[name].encode()))
    assert read(path) == CLEAN


def test_a_table_typed_with_a_space_after_each_comma(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, completion\nSky?, "blue, mostly"\n')
    assert read(tmp_path / "a.csv") == [{"prompt": "Sky?", "completion": "blue, mostly"}]


@pytest.mark.parametrize("seed", range(20))
def test_any_text_survives_any_table(tmp_path, seed):
    rng = random.Random(seed)
    pieces = ["a", ",", ";", '"', "\n", " ", "|", "é", "NA", "\u2028", "=1+1", "{x}"]
    rows = [{name: "x" + "".join(rng.choices(pieces, k=6)) for name in CLEAN[0]} for _ in range(8)]
    (tmp_path / "t.csv").write_text(table(rows, delimiter=rng.choice(",;\t|")), "utf-8")
    assert read(tmp_path / "t.csv") == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"prompt": "x", \n', "a.jsonl: line 6 is not JSON"),
        ("a.jsonl", '{"prompt": "x"}\n"text"\n', "line 2: this is not an object"),
        ("a.jsonl", '{"prompt": "x", "Prompt": "y"}\n', "line 1: a field stands twice"),
        ("a.csv", "prompt,Prompt\na,b\n", "a field twice"),
        ("a.json", '{"prompt": ["a", "b"], "completion": ["x", "y"]}', "whole columns"),
        ("a.jsonl", '{"prompt": "' + "x" * 4_000_001 + '"}\n', "over the limit of 4,000,000"),
        ("a.json", '[{"prompt": "x"},\n{', "line 2"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "line 3 has 3 cells"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2 has a stray or unclosed quote"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td"\n', "line 2 opens a quote"),
        ("a.csv", "q,a\n1,2\n", "'q,a'.*--columns"),
        ("a.csv", "prompt,completion\né,b\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt,completion\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "a.jsonl.gz"),
        ("a.parquet", "not parquet", "a.parquet"),
        ("a.xlsx", "x", "unknown kind of file"),
    ],
    ids=range(16),
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(common.Mistake, match=message):
        read(tmp_path / name)


def test_parquet_folders_globs_and_renaming(tmp_path):
    datasets.Dataset.from_list(CLEAN[:2]).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text(table(CLEAN[2:], header=("Q", "completion")), "utf-8")
    (tmp_path / "notes.txt").write_text("not data")
    assert read(tmp_path, columns=("prompt=q",)) == read(tmp_path / "*", columns=("Prompt=Q",)) == CLEAN
    with pytest.raises(common.Mistake, match="no such data file"):
        read(tmp_path / "c.csv")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("org/set", ((), "train")),
        ("set:main", (("main",), "train")),
        ("set:test", ((), "test")),
        ("set:a:b", (("a",), "b")),
    ],
)
def test_hub_names(monkeypatch, source, expected):
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *config, split: [{"asked": (name, config, split)}])
    assert read(source) == [{"asked": (source.split(":")[0], *expected)}]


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
        "<s>[user]a<eot>\n[assistant]⟦b<eot>⟧\n[user]c<eot>\n[assistant]⟦d<eot>⟧"
    )
    assert encode({"prompt": "p", "output": "o"}, spell=spell)[0] == "<s>p⟦o</s>⟧"


def test_budgets_are_separate_and_counted(encode):
    notes, limits = Counter(), {"max_prompt_length": 6, "max_new_tokens": 4}
    assert encode({"prompt": "abc", "output": "0123456"}, notes=notes, **limits)[0] == "abc⟦0123⟧"
    assert encode({"prompt": "abc", "output": "012"}, notes=notes, **limits)[0] == "abc⟦012</s>⟧"
    assert encode({"prompt": "abcdefgh A:", "output": "0"}, notes=notes, **limits)[0] is None
    assert encode({"prompt": "abcdefgh A:", "output": "0"}, False, notes=notes, **limits)[0] == "abc A:⟦0</s>⟧"
    assert encode({"prompt": "abc", "output": " "}, notes=notes, **limits)[0] is None
    assert list(notes.values()) == [1, 1, 1, 1]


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
        ({"messages": [{"role": "assistant", "content": "x", "weight": 0}]}, {}, "weight"),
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


@pytest.fixture
def load_data(tiny, tmp_path):
    def run(**flags):
        args = common.Args(**flags)
        (tmp_path / "scratch").mkdir(exist_ok=True)
        encoder = common.Encoder(common.Model(tiny(spell={}), args), args)
        return common.load_data(args, encoder, tmp_path / "scratch", "arithmetic.jsonl")

    return run


def texts(split):
    return [split[i].text for i in range(len(split))]


def test_the_held_out_slice_is_fixed_and_shares_no_prompt_with_training(load_data, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": str(i % 60), "output": str(i)} for i in range(120)])
    data = load_data(train=(path,))
    assert (len(data.train), len(data.dev)) == (114, 6) and not set(texts(data.train)) & set(texts(data.dev))
    assert texts(load_data(train=(path,), seed=5).dev) == texts(data.dev)
    assert load_data(train=(path,), eval_every=0).dev is None


def test_limits_names_and_the_sample(load_data, tmp_path, capsys):
    (tmp_path / "x").mkdir(), (tmp_path / "y").mkdir()
    rows = [{"prompt": str(i), "output": "o"} for i in range(10)]
    paths = tuple(write_rows(tmp_path / name, rows) for name in ("x/t.jsonl", "y/t.jsonl", "y/u.v1.jsonl"))
    data = load_data(train=paths[:1], test=paths, train_limit=0.3, eval_limit=2)
    assert texts(data.train) == ["0", "1", "2"]
    assert {name: len(split) for name, split in data.tests.items()} == {"x_t": 2, "y_t": 2, "u.v1": 2}
    assert len(load_data(eval_every=0).train) == 40 and "bundled sample" in capsys.readouterr().out


def test_a_field_that_is_null_for_ten_megabytes_and_then_text(tmp_path):
    rows = [{"instruction": "x" * 10_000, "input": None}] * 1100 + [{"instruction": "y", "input": "late"}]
    assert read(write_rows(tmp_path / "a.jsonl", rows))[-1]["input"] == "late"


def test_no_rows_left_stops_the_run(load_data, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "x" * 40, "output": "abc"}])
    with pytest.raises(common.Mistake, match="no rows to use: 0 kept, 1 dropped .* --max-prompt-length 32"):
        load_data(train=(path,), max_prompt_length=32)


def test_every_epoch_has_every_row_once_in_a_new_order():
    steps = [[i for _, i in common.step_indices(7, step, common.RunArgs(batch_size=4))] for step in (1, 2, 3, 4)]
    assert list(map(len, steps)) == [4, 3, 4, 3]
    assert sorted(steps[0] + steps[1]) == sorted(steps[2] + steps[3]) == list(range(7)) and steps[:2] != steps[2:]
