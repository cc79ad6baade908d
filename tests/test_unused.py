"""A flag about rows that would do nothing is refused, or in a run of format 1, warned of."""

import pytest
from helpers import write_rows
from loading import load_data, texts

import common

ROW = {"prompt": "p", "q": "q", "score": 0.5, "output": "o"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"columns": ("input=typo",)}, "no row has the field 'typo'; the fields are .*'score'"),
        ({"columns": ("prompt=q", "input=q")}, "renames a field twice"),
        ({"columns": ("prompt=q", "prompt=score")}, "line 1: --columns gives two fields one name"),
        ({"template": "{q} {score:.2f}"}, r"--template gives \{score\} a format"),
        ({"target": "is {q!r}"}, r"--target gives \{q\} a format"),
    ],
)
def test_a_flag_that_would_be_ignored(tiny, tmp_path, capsys, flags, message):
    train = (write_rows(tmp_path / "a.jsonl", [ROW]),)
    with pytest.raises(common.Mistake, match=message):
        load_data(tiny, tmp_path, train=train, **flags)
    assert len(load_data(tiny, tmp_path, train=train, row_format=1, **flags).train) == 1
    assert "goes on as it began" in capsys.readouterr().err


def test_a_renamed_field_need_not_be_in_every_row_or_file(tiny, tmp_path):
    train = write_rows(tmp_path / "a.jsonl", [{"prompt": "1", "output": "o"}, {"q": "2", "a": "o"}])
    test = write_rows(tmp_path / "b.jsonl", [{"q": "3"}])
    data = load_data(tiny, tmp_path, train=(train,), test=(test,), columns=("prompt=q", "output=a"))
    assert texts(data.train) + texts(data.tests["b"]) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({"columns": ("category=kind",)}, "no row of --train has the field 'kind'"),
        ({"columns": ("output=a",), "steps": 0}, "no row has the field 'a'"),
        ({"train_limit": 1.5}, "--train-limit 1.5 counts rows, so it means 1"),
    ],
)
def test_what_may_be_meant_gets_a_warning(tiny, tmp_path, capsys, flags, warning):
    train = write_rows(tmp_path / "a.jsonl", [ROW])
    test = write_rows(tmp_path / "b.jsonl", [ROW | {"kind": "k"}])
    load_data(tiny, tmp_path, train=(train,), test=(test,), **flags)
    assert warning in capsys.readouterr().err
