"""From the sources that the flags name to rows."""

import datasets
import pytest
from helpers import write_rows
from loading import numbered_rows, read

import common
from _common.data.files import fingerprint_sources


def test_parquet_folders_globs_and_renaming(tmp_path):
    rows = [{"prompt": "007", "completion": "NA"}, {"prompt": "Größe", "completion": "1.50"}]
    datasets.Dataset.from_list(rows[:1]).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.csv").write_text("Q,completion\nGröße,1.50\n", "utf-8")
    (tmp_path / "notes.txt").write_text("not data")
    assert read(tmp_path, columns=("prompt=q",)) == read(tmp_path / "*", columns=("Prompt=Q",)) == rows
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


def test_a_name_too_long_for_the_system_is_a_mistake():
    with pytest.raises(common.Mistake):
        read("x" * 5000 + ".csv")


def test_a_fingerprint_follows_bytes_and_roles_but_not_places(tmp_path):
    def fingerprint(**flags):
        return fingerprint_sources(common.Args(**flags))

    first, copy = (write_rows(tmp_path / name, numbered_rows(3)) for name in ("a.jsonl", "b.jsonl"))
    other = write_rows(tmp_path / "c.jsonl", numbered_rows(4))
    assert fingerprint(train=(first,)) == fingerprint(train=(copy,)) != fingerprint(train=(other,))
    assert fingerprint(train=(first,), dev=other) != fingerprint(train=(other,), dev=first)
    assert fingerprint(test=(first,)) != fingerprint(test=(copy,))  # Their results have different names.
    assert fingerprint(train=("org/set",)) is None
