"""Where a run's metrics go."""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..aliases import Row, Scores
from ..disk import write_lines


def peak_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


Tracker = Callable[[Scores, int], None]  # takes scores and their step


@contextmanager
def _tensorboard(folder: Path, flags: Row, done: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def track(scores: Scores, step: int) -> None:
        for name, value in scores.items():
            writer.add_scalar(name, value, step)
        writer.flush()  # or a kill would leave a gap before the checkpoint

    with SummaryWriter(str(folder), purge_step=done + 1) as writer:  # Steps that are taken again replace the old.
        yield track


@contextmanager
def _wandb(folder: Path, flags: Row, done: int) -> Iterator[Tracker]:
    import wandb

    if not (folder / "id").exists():  # so that a resumed run goes on in the same charts
        write_lines(folder / "id", [os.urandom(8).hex()])
    known_as: Row = {"id": (folder / "id").read_text().strip(), "name": folder.absolute().parent.name}
    project = os.environ.get("WANDB_PROJECT", "plainkd")
    run, status = wandb.init(project=project, dir=folder.parent, config=flags, resume="allow", **known_as), 1
    run.define_metric("*", step_metric="step")  # Its own count of steps can't go back to a checkpoint's.
    try:
        yield lambda scores, step: run.log(scores | {"step": step})
        status = 0
    finally:
        run.finish(status)


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
