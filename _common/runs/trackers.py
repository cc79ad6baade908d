"""--report-to: the same numbers and samples, sent to TensorBoard or Weights & Biases."""

import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..aliases import Row, Scores
from ..disk import write_lines
from ..errors import Mistake


class Tracker(NamedTuple):
    add_scores: Callable[[Scores, int], None]  # with their step
    add_samples: Callable[[list[tuple[str, str]], int], None]  # prompts and answers, with their step


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # A folder of logs has that name too.
            raise Mistake(f"--report-to {name} needs a package: pip install {name}")


@contextmanager
def _tensorboard(folder: Path, flags: Row, done: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def add_scores(scores: Scores, step: int) -> None:
        for name, value in scores.items():
            writer.add_scalar(name, value, step)
        writer.flush()  # or a kill would leave a gap before the checkpoint

    def add_samples(samples: list[tuple[str, str]], step: int) -> None:
        text = "\n\n".join(f"{prompt}\n-> {answer}" for prompt, answer in samples)
        lines = ["    " + line for line in text.splitlines()]  # Indented, it is not read as Markdown.
        writer.add_text("samples", "\n".join(lines), step)
        writer.flush()

    first_step = done + 1 if done else 0
    with SummaryWriter(str(folder), purge_step=first_step) as writer:  # Steps that are taken again replace the old.
        yield Tracker(add_scores, add_samples)


@contextmanager
def _wandb(folder: Path, flags: Row, done: int) -> Iterator[Tracker]:
    import wandb

    def add_scores(scores: Scores, step: int) -> None:
        run.log(scores | {"step": step})

    def add_samples(samples: list[tuple[str, str]], step: int) -> None:
        table = wandb.Table(columns=["prompt", "answer"], data=list(map(list, samples)))
        run.log({"samples": table, "step": step})

    if not (folder / "id").exists():  # so that a resumed run goes on in the same charts
        write_lines(folder / "id", [os.urandom(8).hex()])
    run = wandb.init(
        project=os.environ.get("WANDB_PROJECT", "plainkd"),
        name=folder.absolute().parent.name,
        id=(folder / "id").read_text().strip(),
        dir=folder.parent,
        config=flags,
        resume="allow",
    )
    run.define_metric("*", step_metric="step")  # Its own count of steps can't go back to a checkpoint's.
    status = 1
    try:
        yield Tracker(add_scores, add_samples)
        status = 0
    finally:
        run.finish(status)


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}
