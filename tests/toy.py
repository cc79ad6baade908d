"""A script with no language model, which uses all of `Run` and takes milliseconds."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import common
from _common.data.splits import Data

Args = common.Args


def split_of(count):
    return common.Split(None, np.arange(count), "0" * 64)


@dataclass
class Source:
    name: str = "student"
    trained: bool = True
    content: str = "first"
    weights: dict = field(default_factory=dict)

    def fingerprint(self):
        return self.content


DATA = Data(split_of(10), split_of(3), {"held": split_of(2)})


class Killed(BaseException):
    """Ends a run with nothing more saved."""


def dev_loss(step, true_loss):
    return true_loss


def main(args, make_optimizer=torch.optim.AdamW, sources=(), kill_in=None):
    with common.Run("toy", args) as run:
        run.begin(DATA, *sources)
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 6).view(2, 3))
        tensors = {"weight": weight, "average": weight.detach().clone(), "count": torch.tensor(0)}
        optimizer = make_optimizer([weight], lr=0.1)
        scaler = torch.amp.GradScaler("cpu", enabled=False)
        run.state["seen"] = []

        def loss():
            return (weight - 3).square().mean()

        def save(folder):
            if common.rank() == 0:
                save_file(tensors, folder / "model.safetensors")

        if run.needs_baselines:
            run.report_baseline("untrained", {"loss": loss().item()})
            run.report_baseline("teacher", {"loss": 0.25})
        for step in run.steps(len(DATA.train), tensors, [optimizer], scaler):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.9  # as torch's schedulers do
            tensors["average"].lerp_(weight.detach(), 0.5)
            tensors["count"] += 1
            run.state["seen"].append(step * (common.rank() + 1))
            run.log(step, {"loss": loss().item(), "seen": sum(map(sum, common.gather(run.state["seen"])))})
            run.log_samples(step, [f"prompt {step}"], [f"answer {step}"])
            if run.eval_due(step):
                scores = {"loss": dev_loss(step, loss().item())}
                run.report_dev(step, scores, [(0, {"prediction": f"step {step}"}, scores)], "loss", save)
            if step == kill_in:
                raise Killed
            run.checkpoint(step)
        run.save_final(save)
        if kill_in == "test":
            raise Killed
        run.report_test("held", {"loss": loss().item()}, [(0, {"prompt": "why", "prediction": "because"}, {})])
        run.finish()


FLAGS = {"steps": 4, "eval_every": 1, "save_every": 1}


def train(out, make_optimizer=torch.optim.AdamW, sources=(), kill_in=None, **flags):
    """`kill_in` is a step, to be killed after its dev scoring and before its checkpoint, or "test"."""
    with suppress(Killed):
        main(Args(out=str(out), **FLAGS | flags), make_optimizer, sources, kill_in)
        assert kill_in is None
    return Path(out)
