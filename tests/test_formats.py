"""Files as people save them give the same rows, and any other bytes give one clear message."""

import csv
import gzip
import io
import json
import random
import tracemalloc
from itertools import count

import datasets
import pytest
from helpers import write_rows
from loading import read

import common
from _common.data import formats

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
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td"\n', "line 2 opens a quote"),
        ("a.csv", "q,a\n1,2\n", "'q,a'.*--columns"),
        ("a.csv", "prompt,completion\né,b\n".encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt,completion\n".encode("utf-16"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "a.jsonl.gz"),
        ("a.parquet", "not parquet", "a.parquet"),
        ("a.xlsx", "x", "unknown kind of file"),
        ("a.jsonl", LINES + '{"prompt": "x", "prompt": "y"}', "line 6: the key 'prompt' is given twice"),
        ("a.json", '[{}, {"messages": [{"role": "a", "role": "b"}]}]', "row 2: the key 'role' is given twice"),
        ("a.json", '[{"prompt": "x"}]\n[{"prompt": "y"}]', "line 2 .*more follows the array's end"),
        ("a.json", '[{"prompt": "x"}\n{"prompt": "y"}]', "line 2 .*Expecting ','"),
        ("a.json", '[{"prompt": "' + "x" * 4_000_001 + '"}]', "row 1: .*over the limit of 4,000,000"),
        ("a.jsonl", "```json\n" + LINES, "line 1 is not JSON .*near '```json'"),
        ("a.json", '[{"prompt": "x"},\n]', r"line 2 is not JSON .*\},\\n\]'"),
        ("a.csv", table() + "```\n", "line 8 has 1 cells, the header 2, and starts '```'"),
        ("a.csv", "\n" * 40 + "prompt\na\n", "among the first 30 lines"),
        *(("a.jsonl", nested(depth), "line 1.* nested too deep") for depth in (600, 100_000)),
        *(("a.json", f"[{nested(depth)}]", "row 1.* nested too deep") for depth in (600, 100_000)),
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


def test_a_run_of_format_1_reads_the_last_of_two_keys_and_is_told_once(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text('{"prompt": "x", "prompt": "y"}\n' * 3)
    assert read(tmp_path / "a.jsonl", row_format=1) == [{"prompt": "y"}] * 3
    assert capsys.readouterr().err.count("given twice") == 1


def random_value(rng, depth=0):
    kind = rng.randrange(5 if depth < 3 else 3)
    if kind < 2:
        return "".join(rng.choices(["a", '"', "\\", "]", "}", ",", "\n", "今", "🙂"], k=rng.randrange(9)))
    if kind == 2:
        return rng.choice([True, False, None])
    values = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return values if kind == 3 else dict(zip("ab", values, strict=False))


@pytest.mark.parametrize("block", [1, 7, 2**16])
def test_an_array_gives_what_json_does_wherever_its_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(formats, "_BLOCK", block)
    rng = random.Random(block)
    for _ in range(100):
        rows = [{"prompt": "p", "more": random_value(rng)} for _ in range(rng.randrange(5))]
        text = json.dumps(rows, indent=rng.choice([None, 0, 2]), ensure_ascii=rng.random() < 0.5)
        (tmp_path / "a.json").write_text(text, "utf-8")
        assert read(tmp_path / "a.json") == rows
        (tmp_path / "a.json").write_text(text[: rng.randrange(1, len(text))], "utf-8")
        with pytest.raises(common.Mistake, match="is not JSON"):
            read(tmp_path / "a.json")


def test_an_array_is_never_in_memory_whole(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "x" * 4000}] * 5000))  # 20 MB
    tracemalloc.start()
    rows = sum(1 for _ in common.read_rows([str(tmp_path / "a.json")], common.DataArgs()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 5000 and peak < 2**20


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
    for _ in range(40 if name.endswith(".parquet") else 500):
        path.write_bytes(damaged(whole, rng))
        try:
            assert all(isinstance(field, str) for row in read(path) for field in row)
        except common.Mistake as mistake:
            assert str(mistake).startswith(str(path)) and len(str(mistake)) < 1000
            str(mistake).encode()  # so that it can be printed
            refused += 1
    assert refused
