"""What the tests of context_kd.py, stored_kd.py and encoder-decoders share: golden values, and a run to interrupt."""

import json

import pytest
import torch
from helpers import ROOT, run

import common

GOLDEN = json.loads((ROOT / "tests/golden_teachers.json").read_text())


def golden_logits():
    """The student's logits as a leaf, [2, 5, 10], the teacher's, and the labels, which are negative past an answer."""
    s, t, labels = map(torch.tensor, GOLDEN["inputs"].values())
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
