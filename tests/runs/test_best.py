"""best/ is whole, and comes from a step that counts."""

import json
import random

import pytest
import toy
from helpers import read_lines, results
from processes import assert_identical

import common


def best_step(out):
    step = json.loads((out / "best/scores.json").read_text())["step"]
    assert read_lines(out / "predictions/dev.jsonl")[0]["prediction"] == f"step {step}"
    return step


@pytest.mark.parametrize("seed", range(12))
def test_steps_that_a_resume_threw_away_leave_no_best(tmp_path, seed):
    """On other ranks or a GPU, a step that is taken again may score worse than it did."""
    rng = random.Random(seed)
    first, second = ([rng.random() + shift for _ in range(6)] for shift in (0, 0.5))
    every, killed = rng.choice([0, 2, 3]), rng.randint(1, 6)
    for losses, kill_in in ((first, killed), (second, None)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(toy, "dev_loss", lambda step, _, losses=losses: losses[step - 1])
            toy.train(tmp_path, kill_in=kill_in, steps=6, save_every=every)
    saved = every and (killed - 1) // every * every
    counted = first[:saved] + second[saved:]
    assert results(tmp_path)["dev"]["loss"] == min(counted)
    assert best_step(tmp_path) == counted.index(min(counted)) + 1
    assert not list(tmp_path.glob(".best*"))


@pytest.mark.parametrize("name", ["scores.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_damaged_best_is_set_aside_and_the_run_goes_on(tmp_path, capsys, name, damage):
    out = toy.train(tmp_path / "cut", kill_in=3, eval_every=2)
    path = out / "best" / name
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:-10])
    else:
        path.unlink()
    toy.train(out, eval_every=2)
    assert "best is damaged" in capsys.readouterr().err and len(list(out.glob("best.damaged-*"))) == 1
    assert_identical(out, toy.train(tmp_path / "whole", eval_every=2))


def test_a_best_damaged_after_the_last_step_leaves_the_final_model_and_its_scores(tmp_path, capsys):
    out = toy.train(tmp_path, kill_in="test")
    (out / "best/model.safetensors").write_text("")
    toy.train(out)
    assert f"The model is in {out / 'final'}" in capsys.readouterr().out
    assert results(out)["dev"] == results(out)["held"]


def test_a_tie_goes_to_the_lower_dev_loss(tmp_path):
    with common.Run("toy", toy.Args(out=str(tmp_path), steps=3)) as run:
        run.begin(toy.DATA)
        for step, loss in enumerate([2.0, 1.0, 1.5], 1):
            run.report_dev(step, {"accuracy": 0.0, "loss": loss}, [(0, {"prediction": f"step {step}"}, {})], None, str)
    assert best_step(tmp_path) == 2
