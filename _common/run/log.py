"""A run's log: metrics.jsonl, samples.jsonl and predictions/; TensorBoard and W&B; and what is printed."""

import importlib.util
import json
import math
import os
import re
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import torch
from tqdm import tqdm

from ..data.layouts import GROUP_FIELDS
from ..data.messages import without
from ..disk import append_lines, read_lines, write_lines
from ..distributed import rank, say
from ..errors import Mistake, blame
from ..evaluation.metrics import Prediction
from ..flags import Args
from ..types import Row, Scores
from .scorecard import COSTS

_SAMPLES_AT_A_TIME = 4


class Log:
    def __init__(self, out: Path) -> None:
        self._out = out
        self._metrics = out / "metrics.jsonl"
        self._samples = out / "samples.jsonl"
        self._trackers: list[Tracker] = []
        self._last_sampled = 0

    def resume(self, done: int, metrics_bytes: int, baselines: dict[str, Scores]) -> None:
        """Forget the steps after `done`. New baselines are stored together, so that a kill leaves all or none."""
        if done == 0:
            baselines = baselines or self.baselines()
            lines = [_line({"split": name, "step": 0} | scores) for name, scores in baselines.items()]
            if lines or self._metrics.exists():
                write_lines(self._metrics, lines)
        elif self._metrics.exists():
            os.truncate(self._metrics, min(metrics_bytes, self.size()))
        if self._samples.exists():
            kept = [record for record in read_lines(self._samples) if record["step"] <= done]
            write_lines(self._samples, map(_line, kept))
            self._last_sampled = kept[-1]["step"] if kept else 0

    def open_trackers(self, args: Args, done: int, cleanup: ExitStack) -> None:
        for name in dict.fromkeys(args.report_to):
            with blame(f"--report-to {name}", Exception):
                tracker = TRACKERS[name](self._out / name, args, done)
                self._trackers.append(cleanup.enter_context(tracker))
        if done == 0:
            for split, scores in self.baselines().items():
                self._track(split, 0, scores)

    def add_scores(self, split: str, step: int, scores: Scores) -> None:
        if rank() == 0:
            append_lines(self._metrics, [_line({"split": split, "step": step} | scores)])
            self._track(split, step, scores)

    def _track(self, split: str, step: int, scores: Scores) -> None:
        named = {f"{split}/{name}": value for name, value in scores.items()}
        for tracker in self._trackers:
            tracker.add_scores(named, step)

    def add_samples(self, step: int, total_steps: int, prompts: Iterable[str], answers: Iterable[str]) -> None:
        """Record a few sampled answers, about twenty times in a run."""
        every = max(5, total_steps // 20)
        is_due = (step - 1) // every > (self._last_sampled - 1) // every
        samples = list(islice(zip(prompts, answers, strict=False), _SAMPLES_AT_A_TIME))
        if rank() > 0 or not is_due or not samples:
            return
        self._last_sampled = step
        records = [{"step": step, "prompt": prompt, "answer": answer} for prompt, answer in samples]
        append_lines(self._samples, map(_line, records))
        for tracker in self._trackers:
            tracker.add_samples(samples, step)
        show_answer(*samples[0])

    def write_predictions(self, split: str, predictions: Sequence[Prediction]) -> None:
        if predictions:
            lines = (_line(_with_columns(shown | scores)) for _, shown, scores in predictions)
            write_lines(self._out / "predictions" / f"{split}.jsonl", lines)

    def predictions(self, split: str) -> list[Row]:
        return list(read_lines(self._out / "predictions" / f"{split}.jsonl"))

    def size(self) -> int:
        return self._metrics.stat().st_size if self._metrics.exists() else 0

    def baselines(self) -> dict[str, Scores]:
        records = takewhile(_is_baseline, read_lines(self._metrics))
        return {record["split"]: stored_scores(record) for record in records}

    def last_dev_scores(self) -> Scores:
        records = [record for record in read_lines(self._metrics) if record["split"] == "dev"]
        return stored_scores(records[-1]) if records else {}


def _with_columns(prediction: Row) -> Row:
    """The row's own columns come first. One whose name a prediction may have is kept as `row_NAME`."""
    columns = {name: cell for name, cell in prediction.pop("columns", {}).items() if cell is not None}
    taken = {*prediction, "value", "accuracy", "loss"}
    return {
        f"row_{n}" if n in taken and prediction.get(n) != cell else n: cell for n, cell in columns.items()
    } | prediction


def holds_only_baselines(out: Path) -> bool:
    path = out / "metrics.jsonl"
    return any(read_lines(path)) and all(map(_is_baseline, read_lines(path)))


def with_nulls(value: Any) -> Any:
    """The value with None in place of NaN and infinity, which JSON doesn't have."""
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def _is_baseline(record: Row) -> bool:
    return record["split"].startswith("dev/") or record["split"] in ("test/teacher", "test/untrained")


def stored_scores(record: Row) -> Scores:
    """The metrics of a stored record, in which null stands for a value that wasn't finite."""
    return {name: math.nan if value is None else value for name, value in without(record, "split", "step").items()}


def _line(record: Row) -> str:
    return json.dumps(with_nulls(record), ensure_ascii=False)


# --- TensorBoard, and Weights & Biases ---


class Tracker(NamedTuple):
    add_scores: Callable[[Scores, int], None]  # with their step
    add_samples: Callable[[list[tuple[str, str]], int], None]  # prompts and answers, with their step


def check_installed(names: Sequence[str]) -> None:
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # A folder of logs has that name too.
            raise Mistake(f"--report-to {name} needs a package: pip install {name}")


@contextmanager
def _tensorboard(folder: Path, args: Args, done: int) -> Iterator[Tracker]:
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
    with SummaryWriter(str(folder), purge_step=first_step) as writer:
        yield Tracker(add_scores, add_samples)


@contextmanager
def _wandb(folder: Path, args: Args, done: int) -> Iterator[Tracker]:
    """Only numbers, the models' names and flags that are numbers or choices leave the machine."""
    import wandb

    def add_scores(scores: Scores, step: int) -> None:
        groups = "|".join(GROUP_FIELDS)  # A group's name is text from the rows.
        overall = {name: value for name, value in scores.items() if not re.search(f"/({groups})/", name)}
        run.log(overall | {"step": step})

    flags = {}
    for name, hint in get_type_hints(type(args)).items():
        if name in ("model", "teacher", "student") or not re.search(r"\b(str|Path|Any)\b", str(hint)):
            flags[name] = getattr(args, name)
    private = wandb.Settings(console="off", x_disable_meta=True, disable_git=True, disable_code=True, save_code=False)
    if not (folder / "id").exists():  # so that a resumed run goes on in the same charts
        write_lines(folder / "id", [os.urandom(8).hex()])
    with blame(f"if that run was deleted from W&B, delete {folder / 'id'} too", wandb.Error):
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "plainkd"),
            name=folder.absolute().parent.name,
            id=(folder / "id").read_text().strip(),
            dir=folder.parent,
            config=flags,
            resume="allow",
            settings=private,
        )
    run.define_metric("*", step_metric="step")  # Its own count of steps can't go back to a checkpoint's.
    status = 1
    try:
        yield Tracker(add_scores, lambda *_: None)
        status = 0
    finally:
        run.finish(status)


TRACKERS = {"tensorboard": _tensorboard, "wandb": _wandb}


# --- What is printed ---

_SECONDS_BETWEEN_LINES = 60


class Progress:
    """A bar in a terminal. Elsewhere a plain line for the first step, the last, and one a minute."""

    def __init__(self, done: int, total: int) -> None:
        self._done_before = done
        self._total = total
        self._began = time.monotonic()
        self._last_line = -math.inf
        has_bar = rank() == 0 and total > 0 and sys.stderr.isatty()
        self._bar = tqdm(initial=done, total=total, unit="step", disable=not has_bar)

    def show(self, step: int, metrics: Scores, tokens_per_second: float) -> None:
        parts = []
        if "loss" in metrics:
            parts.append(f"loss {metrics['loss']:.3f}")
        if tokens_per_second:
            parts.append(f"{tokens_per_second:,.0f} tokens/s")
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(", ".join(parts), refresh=False)
            self._bar.update()
        elif step == self._total or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            pace = (now - self._began) / max(1, step - self._done_before)
            parts.append(f"{tqdm.format_interval(pace * (self._total - step))} left")
            say(f"step {step} of {self._total}: {', '.join(parts)}")

    def close(self) -> None:
        self._bar.close()


def peak_gib() -> float:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    units_in_a_gib = 2**30 if sys.platform == "darwin" else 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_in_a_gib


def show_scores(label: str, scores: Scores, metric: str) -> None:
    """The metric, and what says something else. Those of groups of rows have a slash in their names."""
    hidden = {"rougeL", "exact_match", "accuracy", "f1", "majority", *COSTS}
    hidden |= {name for name in ("hit_limit", "no_value", "no_class") if scores.get(name) == 0}
    names = [*[metric] * (metric in scores), *(name for name in scores if "/" not in name and name not in hidden)]
    say(f"{label}: {', '.join(f'{name} {scores[name]:.5g}' for name in dict.fromkeys(names))}")


def show_answer(prompt: str, answer: str) -> None:
    say(f"  ...{prompt[-100:]!r}\n  -> {answer[:300]!r}")  # repr keeps terminal escapes as text.


def show_answers(predictions: Sequence[Prediction]) -> None:
    """Print one answer to each of the first three rows. A ranked document has no answer."""
    firsts: dict[int, Row] = {}
    for place, shown, _ in predictions:
        if "prediction" in shown and len(firsts) < 3:
            firsts.setdefault(place, shown)
    for shown in firsts.values():
        show_answer(str(shown.get("prompt", "")), str(shown["prediction"]))


def show_ending(results: dict[str, Scores], path: Path, model: Path | None) -> None:
    undefined = []
    for split, scores in results.items():
        undefined += [f"{name} on {split}" for name, value in scores.items() if not math.isfinite(value)]
    verdict = f"Ended with no finite value for {', '.join(undefined)}." if undefined else "Done."
    if model is None:
        say(f"{verdict} Nothing was trained and no model was saved. The metrics are in {path}.")
    elif results:
        say(f"{verdict} The model is in {model}, the metrics in {path}.")
    else:
        say(f"{verdict} The model is in {model}. Nothing was evaluated.")
