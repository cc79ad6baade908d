"""What a run prints: its progress, its scores and a few answers."""

import math
import resource
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from ..aliases import Row, Scores
from ..data.scores import Prediction
from ..ranks import rank, say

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

    def show(self, step: int, metrics: Scores, seconds: float) -> None:
        parts = []
        if "loss" in metrics:
            parts.append(f"loss {metrics['loss']:.3f}")
        if "tokens" in metrics:
            parts.append(f"{metrics['tokens'] / seconds:,.0f} tokens/s")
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


def show_scores(label: str, scores: Scores) -> None:
    parts = [f"{name} {scores[name]:.5g}" for name in _headline(scores)]
    say(f"{label}: {', '.join(parts)}")


def show_answer(prompt: str, answer: str) -> None:
    say(f"  ...{prompt[-100:]!r}\n  -> {answer[:300]!r}")  # repr keeps terminal escapes as text.


def show_answers(predictions: Sequence[Prediction]) -> None:
    """Those to the first three rows. A row has one for each seed, and a ranked document has none."""
    firsts: dict[int, Row] = {}
    for place, shown, _ in predictions:
        if "prediction" in shown and len(firsts) < 3:
            firsts.setdefault(place, shown)
    for shown in firsts.values():
        show_answer(str(shown.get("prompt", "")), str(shown["prediction"]))


def show_comparison(baselines: dict[str, Scores], result: Scores) -> None:
    """A table of dev scores, with a column for each model."""
    models = {"untrained": baselines.get("untrained"), "trained": result, "teacher": baselines.get("teacher")}
    names = [name for name in _headline(result) if name != "count"]
    columns = [["dev", *names]]
    for model, scores in models.items():
        if scores:
            cells = [f"{scores[name]:.5g}" if name in scores else "-" for name in names]
            columns.append([model, *cells])
    widths = [max(map(len, column)) for column in columns]
    for label, *cells in zip(*columns, strict=True):
        aligned = map(str.rjust, cells, widths[1:])
        say("  ".join([label.ljust(widths[0]), *aligned]))


def show_ending(results: dict[str, Scores], path: Path, model: Path | None) -> None:
    undefined = []
    for split, scores in results.items():
        undefined += [f"{name} on {split}" for name, value in scores.items() if not math.isfinite(value)]
    verdict = f"Ended with no finite value for {', '.join(undefined)}." if undefined else "Done."
    if model is None:
        say(f"{verdict} Nothing was trained and no model was saved. The scores are in {path}.")
    elif results:
        say(f"{verdict} The model is in {model}, the scores in {path}.")
    else:
        say(f"{verdict} The model is in {model}. Nothing was scored.")


def _headline(scores: Scores) -> list[str]:
    """The names of scores over a whole split. Those of its parts have a slash."""
    return [name for name in scores if "/" not in name]
