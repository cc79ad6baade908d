"""From rows to a file of examples: the same ones however the work is divided, made again if they could differ."""

import os
import select
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from datetime import date

import datasets
import pytest
import torch
from chats import tokenizer, tokens
from helpers import ROOT, write_rows
from loading import examples, load_data, numbered_rows

import common
from _common.data import arrow_cache

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(arrow_cache, "_cores", lambda: 3)
    monkeypatch.setattr(arrow_cache, "_BATCH_ROWS", 4)


def test_workers_give_what_the_encoder_does_row_by_row(tmp_path, three_cores, capsys):
    rows = [{"prompt": "p" * (1 + i % 7), "output": f"o{i}", "mine": [str(i)]} for i in range(50)]
    flags = {"train": (write_rows(tmp_path / "a.jsonl", rows),), "max_prompt_length": 6, "eval_every": 0}
    train = load_data(tmp_path, **flags).train
    assert "43 kept, 7 dropped" in capsys.readouterr().out

    args = common.Args(**flags)
    encode = common.Encoder(tokens(), args)
    expected = [replace(one, index=index) for index, row in enumerate(rows) for one in encode(row, True, Counter())]
    assert (train[6].index, train[6].columns) == (7, {"mine": ["7"]})
    assert [replace(example, place=0, limit=common.UNLIMITED, kind="") for example in examples(train)] == expected
    assert common.load_split("train", args.train, encode.__call__, args, tmp_path).digest == train.digest


def test_a_bad_row_is_named_though_a_worker_met_it(tmp_path, three_cores):
    rows = numbered_rows(50)
    del rows[30]["output"]
    with pytest.raises(common.Mistake, match="a.jsonl, line 31: training needs an answer"):
        load_data(tmp_path, train=(write_rows(tmp_path / "a.jsonl", rows),), eval_every=0)


class Unknown(common.Encoder):
    def __call__(self, row, training, notes):
        return [common.Example([1], [2], columns=row | {"process": os.getpid()})]


class Pure(Unknown):
    pure = True


class HeirOfPure(Pure):
    pass


@pytest.mark.parametrize(("kind", "processes"), [(Unknown, 1), (Pure, 4), (HeirOfPure, 1)])
def test_only_an_encoder_that_says_it_is_pure_leaves_this_process(tmp_path, three_cores, kind, processes):
    data = load_data(tmp_path, kind, train=(write_rows(tmp_path / "a.jsonl", numbered_rows(50)),), eval_every=0)
    assert len({example.columns["process"] for example in examples(data.train)}) == processes


def test_columns_of_types_that_json_lacks_come_through(tmp_path):
    datasets.Dataset.from_list([{"day": date(2024, 1, 2), "raw": b"\0\xff"}]).to_parquet(tmp_path / "a.parquet")
    columns = load_data(tmp_path, Unknown, train=(str(tmp_path / "a.parquet"),)).train[0].columns
    assert (columns["day"], columns["raw"]) == ("2024-01-02", "00ff")


def test_json_in_a_field_that_is_nested_too_deep(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"messages": "[" * 100_000}])
    with pytest.raises(common.Mistake, match="a.jsonl, line 1: "):
        load_data(tmp_path, train=(path,))


def test_a_digest_covers_all_but_the_users_columns(tmp_path):
    sources = [write_rows(tmp_path / "a.jsonl", numbered_rows(1))]
    example = common.Example([1, 2], [3], text="t", references=["r"], row={"weights": 1.0})

    def digest(**change):
        changed = replace(example, **change)
        return common.load_split("train", sources, lambda *_: [changed], common.DataArgs(), tmp_path).digest

    changes = [{}, {"prompt": [9, 2]}, {"learned": [1]}, {"cue": [9]}, {"prompt": [1], "cue": [2]}, {"answer": [9]}]
    changes += [{"references": ["s"]}, {"row": {"weights": 2.0}}]
    assert len({digest(**change) for change in changes}) == len(changes)
    assert digest(columns={"mine": "x"}) == digest()


def test_workers_leave_torchs_random_state_alone(tmp_path, three_cores):
    state = torch.get_rng_state()
    load_data(tmp_path, train=(write_rows(tmp_path / "a.jsonl", numbered_rows(50)),))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_batch_of_rows_is_bounded_in_characters():
    rows = [(i, ("", {"messages": [{"content": "x" * 600_000}]})) for i in range(5)]
    assert list(map(len, arrow_cache._batches(rows))) == [2, 2, 1]


KILLED = """
import os, sys, time
from pathlib import Path
import common
from _common.data import arrow_cache

class Slow:
    pure = True
    def __call__(self, row, training, notes):
        if os.getpid() != parent:
            print(os.getpid(), flush=True)
            time.sleep(600)
        return [common.Example([1], [2])]

parent, folder = os.getpid(), Path(sys.argv[1])
arrow_cache._cores = lambda: 2
with common.locked(folder):
    common.load_split("train", [str(folder / "a.jsonl")], Slow(), common.DataArgs(), folder)
"""


@pytest.mark.slow
def test_a_killed_run_frees_its_lock_at_once_and_leaves_no_worker(tmp_path):
    """The worker holds the run's standard output open, so its end of file shows that it has gone."""
    write_rows(tmp_path / "a.jsonl", numbered_rows(600))
    with subprocess.Popen([sys.executable, "-c", KILLED, tmp_path], cwd=ROOT, stdout=subprocess.PIPE) as run:
        worker = int(run.stdout.readline())
        run.kill()
        run.wait()
        try:
            with common.locked(tmp_path):
                assert select.select([run.stdout], [], [], 3)[0]
        except BaseException:
            os.kill(worker, signal.SIGKILL)
            raise


# --- Restarts ---


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Load the data as a new process would. Returns the splits that were tokenised, and the training examples."""
    write_examples = arrow_cache._write_examples
    paths = [
        write_rows(tmp_path / f"{name}.jsonl", numbered_rows(count, 10 * count)) for count, name in enumerate("abc", 2)
    ]

    def run(**flags):
        written = []

        def record(path, rows, work, notes):
            written.append("train" if work.training else "test")
            return write_examples(path, rows, work, notes)

        monkeypatch.setattr(arrow_cache, "_write_examples", record)
        data = load_data(tmp_path, train=tuple(paths[:1]), test=tuple(paths[1:]), eval_every=0, **flags)
        return written, (examples(data.train), data.train.digest)

    return run


def test_a_restart_says_and_gives_the_same_without_tokenising(start, capsys):
    written, first = start()
    said = capsys.readouterr().out
    assert written == ["train", "test", "test"]
    assert start(eval_batch_size=3, parallel="fsdp") == ([], first)
    assert capsys.readouterr().out == said


@pytest.mark.parametrize(
    "flags",
    [
        {"max_new_tokens": 1},
        {"context": 50},
        {"template_date": "2020-01-01"},
        {"train_limit": 1},
        {"words": tokenizer(start=True)},
        {"kind": lambda model, args: common.Encoder(model, args, needs_answer=False)},
    ],
)
def test_whatever_shapes_an_example_makes_a_new_file(start, flags):
    start()
    assert "train" in start(**flags)[0]


def test_a_tokenizer_that_was_edited_in_place(start):
    def edited(model, args):
        model.tokenizer.add_tokens(["o0"])
        return common.Encoder(model, args)

    start()
    assert "train" in start(kind=edited)[0]


def test_an_edited_file_is_read_again(start, tmp_path):
    start()
    write_rows(tmp_path / "a.jsonl", [{"prompt": "new", "output": "o"}])
    written, (found, _) = start()
    assert written == ["train"] and [example.text for example in found] == ["new"]


@pytest.mark.parametrize("suffix", ["arrow", "json"])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b.replace(b"1", b"2").replace(b"0", b"1")])
def test_a_damaged_file_is_made_again(start, tmp_path, suffix, damage):
    _, first = start()
    (path,) = tmp_path.glob(f"scratch/train-*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert start() == (["train"], first)


def test_an_encoder_that_may_keep_state_always_sees_its_rows(start):
    class Own(common.Encoder):
        pass

    start(kind=Own)
    assert len(start(kind=Own)[0]) == 3


def test_a_start_that_met_a_bad_row_leaves_nothing_that_the_next_would_use(start, tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"prompt": "no answer"}])
    for _ in range(2):
        with pytest.raises(common.Mistake, match="needs an answer"):
            start()


def test_another_test_file_changes_the_training_rows(start, tmp_path):
    _, (before, _) = start()
    write_rows(tmp_path / "b.jsonl", numbered_rows(1, 20))
    _, (after, _) = start()
    assert [[example.text for example in found] for found in (before, after)] == [["20", "21"], ["21"]]
