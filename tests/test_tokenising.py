"""From rows to a file of examples: the same ones however the work is cut, with a digest of what the model reads."""

import os
from collections import Counter
from dataclasses import replace
from datetime import date

import datasets
import pytest
from helpers import write_rows
from loading import examples, load_data, numbered_rows

import common
from _common.data import tokenising


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(tokenising, "cores", lambda: 3)
    monkeypatch.setattr(tokenising, "_BATCH_ROWS", 4)


def test_workers_give_what_the_encoder_does_row_by_row(tiny, tmp_path, three_cores, capsys):
    rows = [{"prompt": "p" * (1 + i % 7), "output": f"o{i}", "mine": [str(i)]} for i in range(50)]
    flags = {"train": (write_rows(tmp_path / "a.jsonl", rows),), "max_prompt_length": 6, "eval_every": 0}
    train = load_data(tiny, tmp_path, **flags).train
    assert "43 kept, 7 dropped" in capsys.readouterr().out

    args = common.Args(**flags)
    encode = common.Encoder(common.Model(tiny(spell={}), args), args)
    expected = [replace(one, index=index) for index, row in enumerate(rows) for one in encode(row, True, Counter())]
    assert (train[6].index, train[6].columns) == (7, {"mine": ["7"]})
    assert [replace(example, place=0) for example in examples(train)] == expected
    assert common.load_split("train", args.train, encode.__call__, args, tmp_path).digest == train.digest


def test_a_bad_row_is_named_though_a_worker_met_it(tiny, tmp_path, three_cores):
    rows = numbered_rows(50)
    del rows[30]["output"]
    with pytest.raises(common.Mistake, match="a.jsonl, line 31: training needs an answer"):
        load_data(tiny, tmp_path, train=(write_rows(tmp_path / "a.jsonl", rows),))


class Unknown(common.Encoder):
    def __call__(self, row, training, notes):
        return [common.Example([1], [2], columns=row | {"process": os.getpid()})]


class Pure(Unknown):
    pure = True


class HeirOfPure(Pure):
    pass


@pytest.mark.parametrize(("kind", "processes"), [(Unknown, 1), (Pure, 4), (HeirOfPure, 1)])
def test_only_an_encoder_that_says_it_is_pure_leaves_this_process(tiny, tmp_path, three_cores, kind, processes):
    data = load_data(tiny, tmp_path, kind, train=(write_rows(tmp_path / "a.jsonl", numbered_rows(50)),))
    assert len({example.columns["process"] for example in examples(data.train)}) == processes


def test_columns_of_types_that_json_lacks_come_through(tiny, tmp_path):
    datasets.Dataset.from_list([{"day": date(2024, 1, 2), "raw": b"\0\xff"}]).to_parquet(tmp_path / "a.parquet")
    columns = load_data(tiny, tmp_path, Unknown, train=(str(tmp_path / "a.parquet"),)).train[0].columns
    assert (columns["day"], columns["raw"]) == ("2024-01-02", "00ff")


@pytest.mark.parametrize(
    ("change", "formats_that_see_it"),
    [
        ({"prompt": [9, 2]}, [2]),
        ({"learned": [1]}, [2]),
        ({"cue": [9]}, [2]),
        ({"prompt": [1], "cue": [2]}, [2]),
        ({"answer": [9]}, [1, 2]),
        ({"references": ["s"]}, [1, 2]),
        ({"row": {"weights": 2.0}}, [1, 2]),
        ({"columns": {"mine": "x"}}, []),
    ],
)
def test_what_a_digest_covers(tmp_path, change, formats_that_see_it):
    sources = [write_rows(tmp_path / "a.jsonl", numbered_rows(1))]

    def digest(example, row_format):
        args = common.DataArgs(row_format=row_format)
        return common.load_split("train", sources, lambda *_: [example], args, tmp_path / "scratch").digest

    example = common.Example([1, 2], [3], text="t", references=["r"], row={"weights": 1.0})
    seen = [number for number in (1, 2) if digest(example, number) != digest(replace(example, **change), number)]
    assert seen == formats_that_see_it


def test_json_in_a_field_that_is_nested_too_deep(tiny, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": "[" * 100_000}])
    with pytest.raises(common.Mistake, match="a.jsonl, line 1: "):
        load_data(tiny, tmp_path, train=(path,))
