"""Files and data sets as people save them give the same rows, and any other bytes give one clear message."""

import csv
import gzip
import io
import json
import random
from itertools import count

import datasets
import pandas as pd
import pyarrow.json
import pyarrow.parquet
import pytest
from chats import CASES, chat, shown, tokens
from helpers import write_rows
from loading import examples, load_data, numbered_rows, read

import common
from _common.data import files

CLEAN = [
    {"prompt": "Say null, twice; now", "completion": "NA"},
    {"prompt": 'Two "lines"\nhere', "completion": "007"},
    {"prompt": "Größe 今天", "completion": "1.50"},
    {"prompt": "When?", "completion": "2024-01-02"},
    {"prompt": "Nothing", "completion": "None"},
]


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
    "plain.ndjson": LINES,
    "wrapped.json": json.dumps({"version": 1, "data": CLEAN}),
    "pandas.json": pd.DataFrame(CLEAN).to_json(),
    "pandas.csv": pd.DataFrame(CLEAN).to_csv(),
    "pandas.tsv": pd.DataFrame(CLEAN).to_csv(sep="\t"),
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "lines.json": LINES,
    "array.json": json.dumps(CLEAN, indent=2),
    "array.jsonl": json.dumps(CLEAN),
    "joined.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(keepends=True)),
    "joined.csv": "\ufeff" + table(CLEAN[:2]) + "\ufeff" + table(CLEAN[2:]),
    "repeated-key.jsonl": LINES.replace('"completion": "NA"', '"completion": "NA", "completion": "NA"'),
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


def nested(depth):
    return '{"prompt": ' + "[" * depth + "]" * depth + "}"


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
        ("a.json", '{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', "several lists of rows"),
        ("a.json", '{"source": ["web"], "shots": [{"q": "a"}], "instances": [{"q": "b"}]}', "several lists of rows"),
        ("a.csv", "prompt,completion\na,['x' 'y']\n", "line 2: can't tell whether 'completion' holds lists"),
        ("a.csv", "q,a\n1,2\n", "'q,a'.*--columns"),
        ("a.csv", "prompt,completion\né,b\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt,completion\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "a.jsonl.gz"),
        ("a.parquet", "not parquet", "a.parquet"),
        ("a.xlsx", "x", "unknown kind of file"),
        ("a.jsonl", LINES + '{"prompt": "x", "prompt": "y"}', "line 6: the key 'prompt' is given twice"),
        ("a.json", '[{}, {"messages": [{"role": "a", "role": "b"}]}]', "a row: the key 'role' is given twice"),
        ("a.json", '[{"prompt": "x"}]\n[{"prompt": "y"}]', "line 2 .*Extra data"),
        ("a.json", '[{"prompt": "x"}\n{"prompt": "y"}]', "line 2 .*Expecting ','"),
        ("a.json", '[{"prompt": "' + "x" * 4_000_001 + '"}]', "row 1: .*over the limit of 4,000,000"),
        ("a.jsonl", "```json\n" + LINES, "line 1 is not JSON .*near '```json'"),
        ("a.json", '[{"prompt": "x"},\n]', r"line 2 is not JSON .*\},\\n\]'"),
        ("a.csv", table() + "```\n", "line 8 has 1 cells, the header 2, and starts '```'"),
        ("a.csv", "\n" * 40 + "prompt\na\n", "among the first 30 lines"),
        *(("a.jsonl", nested(depth), "line 1.* nested too deep") for depth in (600, 100_000)),
        *(("a.json", f"[{nested(depth)}]", "row.* nested too deep") for depth in (600, 100_000)),
    ],
    ids=count(),
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(common.Mistake, match=message):
        read(tmp_path / name)


def test_a_field_that_is_null_for_ten_megabytes_and_then_text(tmp_path):
    rows = [{"instruction": "x" * 10_000, "input": None}] * 1100 + [{"instruction": "y", "input": "late"}]
    assert read(write_rows(tmp_path / "a.jsonl", rows))[-1]["input"] == "late"


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind < 2:
        return "".join(rng.choices(["a", '"', "\\", "]", "}", ",", "\n", "今", "🙂"], k=rng.randrange(9)))
    if kind == 2:
        return rng.choice([True, False, None])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if kind == 3 else dict(zip("ab", values, strict=False))


def test_an_array_gives_what_json_does(tmp_path):
    rng = random.Random(0)
    for _ in range(100):
        rows = [{"prompt": "p", "more": random_value(rng)} for _ in range(rng.randrange(5))]
        text = json.dumps(rows, indent=rng.choice([None, 0, 2]), ensure_ascii=rng.random() < 0.5)
        (tmp_path / "a.json").write_text(text, "utf-8")
        assert read(tmp_path / "a.json") == rows
        (tmp_path / "a.json").write_text(text[: rng.randrange(1, len(text))], "utf-8")
        with pytest.raises(common.Mistake, match="is not JSON"):
            read(tmp_path / "a.json")


def damaged(content, rng):
    pieces = [b"", b"\0", b"\xff", b'"', b"\r", b"\n", b"[", b"{", b",", b"\t", b"\\ud800", b"1e999", rng.randbytes(9)]
    content = bytearray(content)
    for _ in range(rng.randint(1, 4)):
        place = rng.randrange(len(content) + 1)
        content[place : place + rng.choice([0, 1, 1, 20, 10**6])] = rng.choice(pieces)
    return bytes(content)


@pytest.mark.parametrize("name", ["plain.csv", "tabs.tsv", "plain.jsonl", "array.json", "plain.csv.gz", "a.parquet"])
def test_any_bytes_give_rows_or_one_message_that_names_the_file(tmp_path, name):
    path, rng = tmp_path / name, random.Random(name)
    if name.endswith(".parquet"):
        datasets.Dataset.from_list(CLEAN).to_parquet(path)
    else:
        path.write_bytes((gzip.compress if name.endswith(".gz") else bytes)(SAVED[name.removesuffix(".gz")].encode()))
    whole, refused = path.read_bytes(), 0
    for _ in range(20 if name.endswith(".parquet") else 200):
        path.write_bytes(damaged(whole, rng))
        try:
            assert all(isinstance(field, str) for row in read(path) for field in row)
        except common.Mistake as mistake:
            assert str(mistake).startswith(str(path)) and len(str(mistake)) < 1000
            str(mistake).encode()  # so that it can be printed
            refused += 1
    assert refused


def test_parquet_folders_globs_and_renaming(tmp_path):
    rows = [{"prompt": "007", "completion": "NA"}, {"prompt": "Größe", "completion": "1.50"}]
    datasets.Dataset.from_list(rows[:1]).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("Q,completion\nGröße,1.50\n", "utf-8")
    (tmp_path / "notes.txt").write_text("not data")
    assert read(tmp_path, columns=("prompt=q",)) == read(tmp_path / "*", columns=("Prompt=Q",)) == rows
    with pytest.raises(common.Mistake, match="no such data file"):
        read(tmp_path / "c.csv")


def test_a_name_too_long_for_the_system_is_a_mistake():
    with pytest.raises(common.Mistake):
        read("x" * 5000 + ".csv")


def test_a_fingerprint_follows_bytes_and_order_but_not_places(tmp_path):
    first, copy = (write_rows(tmp_path / name, numbered_rows(3)) for name in ("a.jsonl", "b.jsonl"))
    other = write_rows(tmp_path / "c.jsonl", numbered_rows(4))
    assert files.fingerprint_files([first]) == files.fingerprint_files([copy]) != files.fingerprint_files([other])
    assert files.fingerprint_files([first, other]) != files.fingerprint_files([other, first])
    assert files.fingerprint_files(["org/set"]) is None


def test_a_json_document_over_its_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_JSON_CHARACTERS", 50)
    (tmp_path / "a.json").write_text(json.dumps(CLEAN))
    with pytest.raises(common.Mistake, match="may have 50 characters; save it as JSON Lines"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize("cells", [['"Hi", he said', "x"], ['"b', 'd"'], ['"open', "x"]])
def test_a_tsv_with_no_quoting(tmp_path, cells):
    (tmp_path / "a.tsv").write_text("prompt\tcompletion\n" + "".join(f"p\t{cell}\n" for cell in cells))
    assert read(tmp_path / "a.tsv") == [{"prompt": "p", "completion": cell} for cell in cells]


@pytest.mark.parametrize("method", ["csv", "json", "parquet"])
@pytest.mark.parametrize(
    "rows",
    [
        [
            {"prompt": "Capital?", "completion": ["Paris", "the city of Paris"]},
            {"prompt": "Or?", "completion": ["it's"]},
        ],
        [chat("a", 'it\'s "b"\n'), chat("c", "d", "e", "f")],
        [
            {"instruction": "i", "history": [["a", "b"]], "output": "o"},
            {"instruction": "j", "history": [], "output": "o"},
        ],
        [{"prompt": "p", "completion": "c"}, {"instruction": "i", "output": "o"}, chat("a", "b")],
    ],
    ids=["references", "messages", "history", "three layouts"],
)
def test_what_pandas_writes_gives_the_examples_of_json_lines(tmp_path, rows, method):
    def load(path):
        train = load_data(tmp_path, train=(str(path),), answer_list="references").train
        return [(e.prompt, e.answer, e.references) for e in examples(train)]

    getattr(pd.DataFrame(rows), f"to_{method}")(tmp_path / f"a.{method}")
    assert load(tmp_path / f"a.{method}") == load(write_rows(tmp_path / "a.jsonl", rows))


def test_parquets_nulls_are_no_arguments(tmp_path):
    pyarrow.parquet.write_table(pyarrow.json.read_json(CASES / "two_tools.jsonl"), tmp_path / "a.parquet")
    model = tokens("tools")
    found = [shown(model, row) for row in read(tmp_path / "a.parquet")]
    assert found == [shown(model, row) for row in read(CASES / "two_tools.jsonl")]
    assert '<call>wait{"seconds": 5}</call>' in found[1]


def test_nan_is_no_answer(tmp_path):
    columns = {"prompt": ["a", "b"], "completion": [1.5, float("nan")]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    write_rows(tmp_path / "b.jsonl", [{"prompt": "a", "completion": 1.5}, {"prompt": "b", "completion": float("nan")}])
    for split in load_data(tmp_path, test=(str(tmp_path),)).tests.values():
        assert [example.references for example in examples(split)] == [["1.5"], []]


# --- Data sets, in the folders that the Hub has them in ---


def prompts(source, split="train"):
    return [row["prompt"] for row in read(source, split)]


def write_splits(folder, *names):
    folder.mkdir(parents=True)
    for name in names:
        datasets.Dataset.from_dict({"prompt": [f"{name} {i}" for i in range(2)]}).to_parquet(
            folder / f"{name}-00000-of-00001.parquet"
        )


@pytest.mark.parametrize("place", ["set", "set/data"])
def test_a_downloaded_data_set_gives_the_split_that_is_asked_for(tmp_path, place):
    write_splits(tmp_path / "set/data", "train", "test")
    assert prompts(tmp_path / place) == ["train 0", "train 1"]
    assert prompts(tmp_path / place, "test") == ["test 0", "test 1"]
    with pytest.raises(common.Mistake, match="split.* validation"):
        read(tmp_path / place, "validation")


CARD = """---
configs:
- config_name: main
  default: true
  data_files: [{split: train, path: main/train-*}, {split: eval, path: main/eval-*}]
- config_name: testmini
  data_files: [{split: train, path: mini/small-*}, {split: test, path: mini/tiny-*}]
---
"""


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", ["train 0", "train 1"]),
        (":eval", ["eval 0", "eval 1"]),
        (":testmini", ["small 0", "small 1"]),
        (":testmini:test", ["tiny 0", "tiny 1"]),
        (":train[:50%]", ["train 0"]),
        (":main:train[-1:]+eval[:1]", ["train 1", "eval 0"]),
    ],
)
def test_configs_splits_and_slices_and_only_their_files_are_fetched(tmp_path, monkeypatch, suffix, expected):
    write_splits(tmp_path / "main", "train", "eval")
    write_splits(tmp_path / "mini", "small", "tiny")
    (tmp_path / "README.md").write_text(CARD)
    fetched, download = set(), datasets.DownloadManager.download
    monkeypatch.setattr(datasets.DownloadManager, "download", lambda self, url: fetched.add(url) or download(self, url))
    assert prompts(f"{tmp_path}{suffix}") == expected
    assert {url.rpartition("/")[2].partition("-")[0] for url in fetched} == {text.split()[0] for text in expected}


@pytest.mark.parametrize("name", ["plain.csv", "plain.jsonl"])
def test_a_data_set_of_text_files_is_not_retyped(tmp_path, name):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / name.replace("plain", "train")).write_text(SAVED[name], "utf-8")
    assert read(f"{tmp_path}:train") == CLEAN


def test_a_data_set_that_was_saved_to_disk(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"prompt": [name]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert prompts(tmp_path) == ["train"]
    assert prompts(tmp_path, "test") == prompts(f"{tmp_path}:test") == prompts(tmp_path / "test") == ["test"]
    with pytest.raises(common.Mistake, match="validation"):
        read(tmp_path, "validation")


@pytest.mark.parametrize(("labels", "expected"), [((), ["pos", "neg"]), (("bad", "good"), ["good", "bad"])])
def test_a_class_has_its_name_a_hidden_one_is_no_reference_and_a_picture_is_not_opened(tmp_path, labels, expected):
    kinds = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["neg", "pos"])}
    columns = {"text": ["a", "b", "c"], "label": [1, 0, -1], "photo": [{"bytes": b"no picture", "path": None}] * 3}
    table = pyarrow.table(columns, datasets.Features(kinds | {"photo": datasets.Image()}).arrow_schema)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    split = load_data(tmp_path, test=(str(tmp_path / "a.parquet"),), template="{text}", labels=labels).tests["a"]
    assert [example.references for example in examples(split)] == [expected[:1], expected[1:], []]
