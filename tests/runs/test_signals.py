"""A scheduler's signal ends a run in good order, wherever it arrives. tests/test_scripts.py has it during a step."""

import os
import signal

import pytest
import toy
from helpers import SMALL, run
from processes import assert_identical, signal_before, spawn

import sft


@pytest.mark.parametrize(
    ("method", "ranks", "resumes"),
    [("begin", 1, False), ("steps", 1, False), ("save_final", 1, True), ("report_test", 2, True), ("finish", 1, True)],
)
def test_outside_the_loop_it_is_said_and_costs_no_training(tmp_path, capsys, method, ranks, resumes):
    out, flags = tmp_path / "cut", toy.FLAGS | SMALL | {"save_every": 0}
    ended = spawn("toy", out, ranks, (signal_before, method, signal.SIGTERM), **flags)
    assert ended.statuses == [143] * ranks and "Traceback" not in ended.err
    assert ended.out.count("Stopped on SIGTERM. The same command resumes") == 1
    assert (out / "checkpoints/step-4").exists() == resumes
    if ranks == 1:
        toy.train(out, **flags)
        assert ("after step 4" in capsys.readouterr().out) == resumes
        assert_identical(out, toy.train(tmp_path / "whole", **flags))


def test_the_programs_own_handlers_come_back(tmp_path):
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)
    toy.train(tmp_path, kill_in=2)
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)) == before


@pytest.mark.slow
def test_a_finished_step_does_not_wait_behind_its_evaluation(tiny, rows, tmp_path, monkeypatch):
    def signalling(model, examples, *others):
        calls.append(len(examples))
        os.kill(os.getpid(), signal.SIGTERM)
        return sample(model, examples, *others)

    flags = {"model": tiny(), "train": rows, "dev": rows, "steps": 2, "eval_every": 1, "eval_batch_size": 2}
    flags |= {"no_baselines": True, "keep_models": 1}
    calls, sample = [], sft.sample
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(sft, "sample", signalling)
        run(sft, tmp_path / "cut", **flags)
    assert calls == [2] and (tmp_path / "cut/checkpoints/step-1").exists() and (tmp_path / "cut/models/step-1").exists()
    assert_identical(run(sft, tmp_path / "cut", **flags), run(sft, tmp_path / "whole", **flags))
