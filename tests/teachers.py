"""What the tests of examples/forks/ and of encoder-decoders share: golden values, and a run to interrupt."""

import json
import signal

import pytest
import torch
from helpers import ROOT, metrics, run
from processes import assert_identical, finish, signal_in_step, spawn

import common

GOLDEN = json.loads((ROOT / "tests/golden_teachers.json").read_text())


def golden_logits():
    """The student's logits as a leaf, [2, 5, 10], the teacher's, and the labels, which are negative past an answer."""
    s, t, labels = (torch.tensor(GOLDEN["inputs"][name]) for name in ("student_logits", "teacher_logits", "labels"))
    return s.requires_grad_(), t, labels


def assert_golden(name, value, leaf):
    assert value.item() == pytest.approx(GOLDEN[name]["value"], rel=1e-5)
    (gradient,) = torch.autograd.grad(value, leaf)
    torch.testing.assert_close(gradient, torch.tensor(GOLDEN[name]["grad"]), rtol=1e-4, atol=1e-6)


def interrupt(script, out, step, **flags):
    log = common.Run.log
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(common.Run, "log", lambda self, now, scores: exit() if now == step else log(self, now, scores))
        run(script, out, **flags)


def assert_resumes_exactly(script, folder, step, **flags):
    """Stopped during `step`, so that it goes on from the checkpoint before. Returns the unbroken run."""
    flags |= {"save_every": 1}
    whole = run(script, folder / "whole", **flags)
    interrupt(script, folder / "cut", step, **flags)
    assert_identical(run(script, folder / "cut", **flags), whole)
    return whole


def assert_ranks_change_nothing(script, folder, parallel, step, **flags):
    """Two ranks take the steps up to `step`, and three the others."""
    one = run(script, folder / "one", **flags)
    flags |= {"parallel": parallel, "micro_batch_size": 1, "eval_batch_size": 2}
    ended = spawn(script.__name__, folder / "more", 2, (signal_in_step, step, signal.SIGTERM), **flags)
    assert ended.statuses == [143, 143], ended.err
    finish(script.__name__, folder / "more", 3, **flags)
    for name, split in (("loss", "train"), ("grad_norm", "train"), ("divergence", "dev"), ("rougeL", "dev")):
        found, expected = metrics(folder / "more", name, split), metrics(one, name, split)
        assert found == pytest.approx(expected, rel=2e-3, abs=1e-5), (name, found, expected)
