"""A fork's tensors and optimizers come back from a checkpoint, and what wouldn't learn is named."""

from functools import partial

import pytest
import torch
import toy
from processes import assert_identical
from torch import optim

import common


class Counting(optim.Optimizer):
    """Keeps a Python number in its state, as many optimizers from papers do."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    def step(self):
        (weight,) = self.param_groups[0]["params"]
        self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
        weight.data -= self.param_groups[0]["lr"] * weight.grad / self.state[weight]["count"]


OPTIMIZERS = {
    "fused AdamW": partial(optim.AdamW, fused=True),
    "SGD": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9),
    "Adafactor": optim.Adafactor,
    "Adagrad": optim.Adagrad,
    "NAdam": optim.NAdam,
    "Muon": optim.Muon,
    "Counting": Counting,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_and_tensors_without_one_resume_to_the_bit(tmp_path, capsys, name):
    out = toy.train(tmp_path / "cut", OPTIMIZERS[name], kill_in=3)
    toy.train(out, OPTIMIZERS[name])
    said = capsys.readouterr()
    assert "after step 2" in said.out and not said.err
    assert_identical(out, toy.train(tmp_path / "whole", OPTIMIZERS[name]))


def loop(out, tensors, trained, used):
    optimizer = optim.AdamW(trained)
    with common.Run("toy", toy.Args(out=str(out), steps=3)) as run:
        run.begin(toy.DATA)
        for step in run.steps(1, tensors, [optimizer], torch.amp.GradScaler("cpu", enabled=False)):
            (0 * used).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            run.checkpoint(step)


def test_weights_without_a_name_are_refused_and_those_without_a_gradient_named_once(tmp_path, capsys):
    used, gate, forgotten = (torch.nn.Parameter(torch.ones(size)) for size in (1, 2, 7))
    with pytest.raises(common.Mistake, match=r"weights of shape \[7\] that a checkpoint would lose"):
        loop(tmp_path, {"used": used}, [used, forgotten], used)
    loop(tmp_path, {"used": used, "gate": gate, "average": torch.ones(1)}, [used, gate], used)
    (untrained,) = capsys.readouterr().err.splitlines()
    assert "no gradient reached gate in the first step" in untrained


@pytest.mark.parametrize(
    ("name", "size", "message"), [("new", 2, "no tensor called new"), ("w", 3, r"w had the shape \[2\], and now has")]
)
def test_a_tensor_that_the_checkpoint_lacks_is_named(tmp_path, name, size, message):
    weight = torch.nn.Parameter(torch.ones(2))
    loop(tmp_path, {"w": weight}, [weight], weight)
    with pytest.raises(common.Mistake, match=message):
        loop(tmp_path, {name: torch.ones(size)}, [weight], weight)
