"""Which checkpoints there are, which one a run goes on from, and `run.state`."""

import json
import math
import re
import shutil
import signal
import zlib

import pytest
import torch
import toy
from helpers import metrics
from processes import assert_identical, finish, signal_in_step, spawn

import common


def saved(out):
    return sorted(path.name for path in out.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ({}, [3, 4]),
        ({"keep": 0}, [1, 2, 3, 4]),
        ({"save_every": 3}, [3, 4]),
        ({"keep": 1}, [4]),
        ({"save_every": 0}, []),
    ],
)
def test_which_are_kept(tmp_path, flags, steps):
    assert saved(toy.train(tmp_path, **flags)) == [f"step-{step}" for step in steps]


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.json", "step.json"])
@pytest.mark.parametrize("damage", ["flip", "missing"])
def test_a_damaged_one_falls_back_to_the_one_before(tmp_path, capsys, name, damage):
    out = toy.train(tmp_path / "cut", kill_in=4)
    (out / "checkpoints/step-2/.DS_Store").write_text("no damage")
    shutil.copytree(out / "best", out / "best.old")  # the user's own copy
    path = out / "checkpoints/step-3" / name
    if damage == "flip":
        path.write_bytes(path.read_bytes()[:30] + b"\xff\xfe" + path.read_bytes()[32:])
    else:
        path.unlink()
    toy.train(out)
    said = capsys.readouterr()
    assert "step-3 is damaged" in said.err and "after step 2" in said.out
    assert_identical(out, toy.train(tmp_path / "whole"))
    assert (out / "best.old/model.safetensors").exists()


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    path = toy.train(tmp_path, kill_in=2) / "checkpoints/step-1/step.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 5}))
    with pytest.raises(common.Mistake, match="format version 5"):
        toy.train(tmp_path)
    assert saved(tmp_path) == ["step-1"]


def test_with_no_checkpoints_asked_for_a_kill_in_test_scoring_costs_no_training(tmp_path, capsys):
    out = toy.train(tmp_path / "cut", kill_in="test", save_every=0)
    seconds = metrics(out, "seconds")
    toy.train(out, save_every=0)
    assert metrics(out, "seconds") == seconds and not (out / "checkpoints").exists()
    assert_identical(out, toy.train(tmp_path / "whole", save_every=0))


@pytest.mark.slow
def test_each_rank_gets_its_own_state_back(tmp_path):
    out = tmp_path / "run"
    assert spawn("toy", out, 2, (signal_in_step, 2, signal.SIGTERM), **toy.FLAGS).statuses == [143, 143]
    with pytest.raises(common.Mistake, match="run.state differed between its 2 ranks"):
        toy.train(out, max_prompt_length=16, max_new_tokens=8, batch_size=4, dtype="fp32")
    finish("toy", out, 2, **toy.FLAGS)
    assert metrics(out, "seen") == [3, 9, 18, 30]


@pytest.mark.parametrize("value", [(1, 2), {1: "a"}, math.nan, torch.ones(2), {"a"}], ids=str)
def test_state_that_would_come_back_changed_is_refused_at_the_first_step(tmp_path, value):
    with common.Run("toy", toy.Args(out=str(tmp_path), steps=100, save_every=50)) as run:
        run.begin(toy.DATA)
        run.state["mine"] = value
        with pytest.raises(common.Mistake, match=r"run.state\['mine'\] can't be saved"):
            for step in run.steps(1, {}, [], torch.amp.GradScaler("cpu", enabled=False)):
                run.checkpoint(step)
    assert step == 1


@pytest.mark.parametrize(
    ("flags", "expected"), [({}, []), ({"save_minutes": 0}, ["step-2"]), ({"save_minutes": 0, "save_every": 0}, [])]
)
def test_checkpoints_go_by_the_clock_too(tmp_path, flags, expected):
    toy.train(tmp_path, kill_in=3, **{"save_every": 100, "keep": 1} | flags)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == expected


def note_checksums_and_fall_back():
    from _common.model.probes import fall_back
    from _common.run import folder

    def noted(path, checksum=folder.checksum):
        if path.suffix == ".distcp":
            print(f"rank {common.rank()} read {path.name}", flush=True)
            fall_back("All ranks", "a reason")
            fall_back(f"Rank {common.rank()}", "a reason")
        return checksum(path)

    folder.checksum = noted


@pytest.mark.slow
def test_each_rank_sums_its_own_files_and_any_rank_can_report_a_fallback(tiny, rows, tmp_path):
    flags = {"model": tiny(), "train": rows, "steps": 1, "save_every": 1, "parallel": "fsdp"}
    said = finish("sft", tmp_path / "run", 2, fault=(note_checksums_and_fall_back,), **flags).out
    assert sorted(re.findall(r"rank (\d) read __(\d)", said)) == [("0", "0"), ("1", "1")]
    assert [said.count(f"{who} (a reason)") for who in ("All ranks", "Rank 0", "Rank 1")] == [1, 1, 1]
    checkpoint = tmp_path / "run/checkpoints/step-1"
    stored = json.loads((checkpoint / "step.json").read_text())["checksums"]
    assert stored == {path.name: zlib.crc32(path.read_bytes()) for path in checkpoint.iterdir() if path.stem != "step"}
