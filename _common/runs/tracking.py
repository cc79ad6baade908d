"""A run's log: metrics.jsonl, samples.jsonl and predictions/. Only rank 0 writes, and only it has trackers."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from ..aliases import Row, Scores
from ..data.scores import Prediction
from ..disk import write_lines
from ..errors import blame
from ..ranks import rank
from .display import show_answer
from .trackers import TRACKERS, Tracker

BASELINES = {"dev/untrained": "untrained", "dev/teacher": "teacher"}  # by their splits in metrics.jsonl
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
            self._restart(baselines or self.baselines())
        elif self._metrics.exists():
            os.truncate(self._metrics, min(metrics_bytes, self.size()))
        if self._samples.exists():
            kept = [record for record in _read(self._samples) if record["step"] <= done]
            write_lines(self._samples, map(_line, kept))
            self._last_sampled = kept[-1]["step"] if kept else 0

    def _restart(self, baselines: dict[str, Scores]) -> None:
        lines = []
        for name, scores in baselines.items():
            lines.append(_line({"split": f"dev/{name}", "step": 0} | scores))
        if lines or self._metrics.exists():
            write_lines(self._metrics, lines)

    def open_trackers(self, flags: Row, done: int, cleanup: ExitStack) -> None:
        for name in dict.fromkeys(flags["report_to"]):
            with blame(f"--report-to {name}", Exception):
                tracker = TRACKERS[name](self._out / name, flags, done)
                self._trackers.append(cleanup.enter_context(tracker))
        if done == 0:
            for name, scores in self.baselines().items():
                self._track(f"dev/{name}", 0, scores)

    def add_scores(self, split: str, step: int, scores: Scores) -> None:
        if rank() == 0:
            _append(self._metrics, [{"split": split, "step": step} | scores])
            self._track(split, step, scores)

    def _track(self, split: str, step: int, scores: Scores) -> None:
        named = {f"{split}/{name}": value for name, value in scores.items()}
        for tracker in self._trackers:
            tracker.add_scores(named, step)

    def add_samples(self, step: int, total_steps: int, prompts: Iterable[str], answers: Iterable[str]) -> None:
        """Keep a few, if they are the first in their twentieth of the run."""
        every = max(5, total_steps // 20)
        is_due = (step - 1) // every > (self._last_sampled - 1) // every
        samples = list(islice(zip(prompts, answers, strict=False), _SAMPLES_AT_A_TIME))
        if rank() > 0 or not is_due or not samples:
            return
        self._last_sampled = step
        _append(self._samples, [{"step": step, "prompt": prompt, "answer": answer} for prompt, answer in samples])
        for tracker in self._trackers:
            tracker.add_samples(samples, step)
        show_answer(*samples[0])

    def write_predictions(self, split: str, predictions: Sequence[Prediction]) -> None:
        if predictions:
            lines = (_line(shown | scores) for _, shown, scores in predictions)
            write_lines(self._out / "predictions" / f"{split}.jsonl", lines)

    def size(self) -> int:
        return self._metrics.stat().st_size if self._metrics.exists() else 0

    def baselines(self) -> dict[str, Scores]:
        records = takewhile(_is_baseline, _read(self._metrics))
        return {BASELINES[record["split"]]: _scores(record) for record in records}

    def last_dev_scores(self) -> Scores:
        scores: Scores = {}
        for record in _read(self._metrics):
            if record["split"] == "dev":
                scores = _scores(record)
        return scores


def holds_only_baselines(out: Path) -> bool:
    path = out / "metrics.jsonl"
    return any(_read(path)) and all(map(_is_baseline, _read(path)))


def with_nulls(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: with_nulls(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(with_nulls, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _is_baseline(record: Row) -> bool:
    return record["split"] in BASELINES


def _scores(record: Row) -> Scores:
    scores = {}
    for name, value in record.items():
        if name not in ("split", "step"):
            scores[name] = math.nan if value is None else value
    return scores


def _line(record: Row) -> str:
    return json.dumps(with_nulls(record), ensure_ascii=False)


def _append(path: Path, records: list[Row]) -> None:
    with open(path, "a", encoding="utf-8") as file:
        for record in records:
            file.write(_line(record) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _read(path: Path) -> Iterator[Row]:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError):  # A kill may have cut the last line short.
                yield json.loads(line)
