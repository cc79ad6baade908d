"""The train, dev and test examples, and their order."""

import pytest
from helpers import write_rows
from loading import load_data, numbered_rows, texts

import common


def test_the_held_out_slice_is_fixed_and_shares_no_prompt_with_training(tiny, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": str(i % 60), "output": str(i)} for i in range(120)])
    data = load_data(tiny, tmp_path, train=(path,))
    assert (len(data.train), len(data.dev)) == (114, 6) and not set(texts(data.train)) & set(texts(data.dev))
    assert texts(load_data(tiny, tmp_path, train=(path,), seed=5).dev) == texts(data.dev)
    assert load_data(tiny, tmp_path, train=(path,), eval_every=0).dev is None


def test_limits_names_and_the_sample(tiny, tmp_path, capsys):
    (tmp_path / "x").mkdir(), (tmp_path / "y").mkdir()
    rows = numbered_rows(10)
    paths = tuple(write_rows(tmp_path / name, rows) for name in ("x/t.jsonl", "y/t.jsonl", "y/u.v1.jsonl"))
    data = load_data(tiny, tmp_path, train=paths[:1], test=paths, train_limit=0.3, eval_limit=2)
    assert texts(data.train) == ["0", "1", "2"]
    assert {name: len(split) for name, split in data.tests.items()} == {"x_t": 2, "y_t": 2, "u.v1": 2}
    assert len(load_data(tiny, tmp_path, eval_every=0).train) == 40 and "bundled sample" in capsys.readouterr().out


def test_no_rows_left_stops_the_run(tiny, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "x" * 40, "output": "abc"}])
    with pytest.raises(common.Mistake, match="no rows to use: 0 kept, 1 dropped .* --max-prompt-length 32"):
        load_data(tiny, tmp_path, train=(path,), max_prompt_length=32)


def test_every_epoch_has_every_row_once_in_a_new_order():
    steps = [[i for _, i in common.step_indices(7, step, common.RunArgs(batch_size=4))] for step in (1, 2, 3, 4)]
    assert list(map(len, steps)) == [4, 3, 4, 3]
    assert sorted(steps[0] + steps[1]) == sorted(steps[2] + steps[3]) == list(range(7)) and steps[:2] != steps[2:]


@pytest.mark.parametrize(("limit", "train", "dev"), [(1e30, 95, 5), (0.5, 47, 2), (2, 2, None)])
def test_limits_of_any_size(tiny, tmp_path, limit, train, dev):
    path = write_rows(tmp_path / "a.jsonl", numbered_rows(100))
    data = load_data(tiny, tmp_path, train=(path,), train_limit=limit, eval_limit=limit)
    assert (len(data.train), data.dev and len(data.dev)) == (train, dev)
