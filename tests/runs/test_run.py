"""What `Run` does of itself: --check, scoring alone, and never ending "Done" on numbers that aren't finite."""

import json
import math
import re

import pytest
import torch
import toy
from helpers import results
from processes import snapshot

import common

SCALER = torch.amp.GradScaler("cpu", enabled=False)


def check(capsys, *sources, rows=None, **flags):
    with pytest.raises(SystemExit, match="0"), common.Run("toy", toy.Args(check=True, **flags)) as run:
        (run.scratch / "rows.arrow").touch()
        run.begin(toy.DATA, *sources, rows=rows)
    assert not run.scratch.exists()
    return capsys.readouterr().out


def test_check_counts_the_steps_and_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert "9 steps. An epoch is 3 steps" in check(capsys, batch_size=4, report_to=("tensorboard",))
    assert "75 steps" in check(capsys, batch_size=4, rows=100)
    assert not list(tmp_path.iterdir())


def test_check_leaves_a_begun_run_alone_and_names_what_would_be_refused(tmp_path, capsys):
    out = toy.train(tmp_path / "run", kill_in=3)
    before = snapshot(out)
    check(capsys, out=str(out), **toy.FLAGS)
    with pytest.raises(common.Mistake, match="--steps was 4, now 5"):
        check(capsys, out=str(out), **toy.FLAGS | {"steps": 5})
    assert snapshot(out) == before


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"save_every": 1}, "36.0GB of disk: up to 3 at a time, of 12.0GB"),
        ({"save_every": 3, "keep": 0}, "48.0GB of disk: up to 4 at a time"),
        ({"save_every": 50}, "12.0GB of disk: up to 1 at a time"),
        ({"save_every": 0}, "4.00GB of disk: up to 1 at a time"),
    ],
)
def test_check_sizes_the_checkpoints_from_shapes_alone(tmp_path, capsys, flags, expected):
    weights = {"w": torch.empty(10**5, 10**4, device="meta")}
    student, teacher = toy.Source(weights=weights), toy.Source("teacher", False, weights=weights)
    student.fingerprint = teacher.fingerprint = lambda: pytest.fail("weights were read")
    assert expected in check(capsys, student, teacher, out=str(tmp_path), steps=10, **flags)


def test_a_real_checkpoint_is_as_large_as_check_says(tmp_path, capsys):
    weight = torch.nn.Parameter(torch.ones(1000, 1000))
    assert "of 12.0MB" in check(capsys, toy.Source(weights={"w": weight}), out=str(tmp_path), steps=1)
    optimizer = torch.optim.AdamW([weight])
    with common.Run("toy", toy.Args(out=str(tmp_path), steps=1)) as run:
        run.begin(toy.DATA)
        for step in run.steps(1, {"w": weight}, [optimizer], SCALER):
            weight.sum().backward()
            optimizer.step()
            run.checkpoint(step)
    assert sum(map(len, snapshot(tmp_path / "checkpoints").values())) == pytest.approx(12e6, rel=0.01)


def test_scoring_alone_shows_answers_and_copies_no_model(tmp_path, capsys):
    out = toy.train(tmp_path, steps=0, train=("rows.jsonl",))
    said = capsys.readouterr()
    assert "--train is ignored" in said.err and "'because'" in said.out and "no model was saved" in said.out
    assert not list(out.rglob("*.safetensors")) and "held" in results(out)


def test_no_steps_and_nothing_to_score_saves_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, "DATA", toy.DATA._replace(dev=None, tests={}))
    assert (toy.train(tmp_path, steps=0) / "final/model.safetensors").exists()


@pytest.mark.parametrize("call", ["report_dev", "checkpoint", "save_final"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_weight_that_is_not_finite_is_never_saved(tmp_path, capsys, call, value):
    weight = torch.nn.Parameter(torch.ones(3))
    arguments = {"report_dev": (1, {"rougeL": 1}, [], "rougeL", print), "checkpoint": (1,), "save_final": (print,)}
    with pytest.raises(SystemExit, match="1"), common.Run("toy", toy.Args(out=str(tmp_path), steps=1)) as run:
        run.begin(toy.DATA)
        for _ in run.steps(1, {"gate": weight}, [], SCALER):
            weight.data[1] = value
            getattr(run, call)(*arguments[call])
    assert "the weight gate is not finite" in capsys.readouterr().err
    assert not {"best", "final", "checkpoints"} & {path.name for path in tmp_path.iterdir()}


def test_a_test_loss_that_is_not_finite_stops_the_run(tmp_path):
    with pytest.raises(SystemExit, match="1"), common.Run("toy", toy.Args(out=str(tmp_path))) as run:
        run.report_test("held", {"loss": math.nan}, [])
    assert not (tmp_path / "results.json").exists()


def test_another_score_that_is_not_finite_is_null_and_named(tmp_path, capsys):
    with common.Run("toy", toy.Args(out=str(tmp_path))) as run:
        run.begin(toy.DATA)
        run.report_test("held", {"pearson": math.nan}, [(0, {}, {"pearson": math.inf})])
        run.finish()
    said = capsys.readouterr().out
    assert "no finite value for pearson on held" in said and "Done" not in said
    assert results(tmp_path) == {"held": {"pearson": None}}
    assert json.loads((tmp_path / "predictions/held.jsonl").read_text()) == {"pearson": None}


def test_a_baseline_may_have_any_name(tmp_path, capsys):
    with common.Run("toy", toy.Args(out=str(tmp_path), steps=1)) as run:
        run.begin(toy.DATA)
        run.report_baseline("oracle", {"loss": 0.5}, [(0, {"prediction": "yes"}, {})])
        for step in run.steps(1, {}, [], SCALER):
            run.report_dev(step, {"loss": 1.0}, [], None, str)
        run.finish()
    assert re.search(r"dev +oracle +trained\nloss +0.5 +1", capsys.readouterr().out)
    assert json.loads((tmp_path / "predictions/baselines/oracle.jsonl").read_text()) == {"prediction": "yes"}


def test_escape_codes_do_not_reach_the_terminal(capsys):
    common.say("a\x1b[2J.jsonl\nb")
    common.warn("\x9b\r")
    assert tuple(capsys.readouterr()) == ("a\\x1b[2J.jsonl\nb\n", "warning: \\x9b\\r\n")
