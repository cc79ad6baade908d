"""A scheduler's signal ends a run in good order, wherever it arrives. tests/test_scripts.py has it during a step."""

import signal

import pytest
import toy
from helpers import SMALL
from processes import assert_identical, signal_before, spawn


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
