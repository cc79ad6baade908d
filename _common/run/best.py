"""best/: the model with the best dev metric so far."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ..disk import FORMAT_VERSION, read_stored, write_json
from ..distributed import on_rank_zero, warn
from ..evaluation.metrics import Prediction
from ..types import Scores
from .folder import UNREADABLE, checksums, matches, remove, replacing, set_aside
from .log import Log, stored_scores, with_nulls


def is_a_loss(name: str) -> bool:
    return re.search("loss|divergence|exaccerr", name) is not None


class Best:
    """A resumed run goes back to its last checkpoint, so that checkpoint's best model is kept until the next one."""

    def __init__(self, out: Path, log: Log) -> None:
        self._folder = out / "best"
        self._previous = out / ".best.previous"
        self._predictions = out / "predictions" / "dev.jsonl"
        self._log = log
        self._is_checkpointed = False

    def scores(self) -> Scores:
        if not self._folder.exists():
            return {}
        return stored_scores(read_stored(self._folder / "scores.json")["scores"])

    def is_beaten_by(self, scores: Scores, name: str) -> bool:
        best = on_rank_zero(self.scores)
        if name not in best:
            return True
        if scores[name] == best[name] and "loss" in scores and "loss" in best:  # Accuracy, for one, often ties.
            name = "loss"
        return scores[name] < best[name] if is_a_loss(name) else scores[name] > best[name]

    def replace(
        self, step: int, scores: Scores, predictions: Sequence[Prediction], save: Callable[[Path], None]
    ) -> None:
        def write_record() -> None:
            record = {"format_version": FORMAT_VERSION, "step": step, "scores": with_nulls(scores)}
            write_json(folder / "scores.json", record | {"checksums": checksums(folder)})

        def write_predictions() -> None:
            if self._is_checkpointed:
                _move(self._predictions, self._previous / "dev.jsonl")
            self._log.write_predictions("dev", predictions)

        keep_old_as = self._previous if self._is_checkpointed else None
        with replacing(self._folder, write_record, keep_old_as) as folder:
            save(folder)
        on_rank_zero(write_predictions)
        self._is_checkpointed = False

    def commit(self) -> None:
        """On rank 0, once no resumed run can go back to before the present best."""
        remove(self._previous)
        self._is_checkpointed = self._folder.exists()

    def rewind(self, done: int) -> None:
        """On rank 0: go back to the best of the first `done` steps, if that model is still there."""
        if self._folder.exists():
            step = _step_if_whole(self._folder)
            if step is None:
                warn(f"{self._folder} is damaged, so it is set aside. The best of the steps that are left replaces it")
                self._drop(set_aside)
            elif step > done:
                self._drop(remove)
        if not self._folder.exists():
            step = _step_if_whole(self._previous)
            if step is not None and step <= done:
                _move(self._previous / "dev.jsonl", self._predictions)
                self._previous.rename(self._folder)
        self.commit()

    def _drop(self, how: Callable[[Path], None]) -> None:
        # A kill may have come before the previous best's predictions were moved to it.
        are_the_previous_ones = self._previous.exists() and not (self._previous / "dev.jsonl").exists()
        if not are_the_previous_ones:
            self._predictions.unlink(missing_ok=True)
        how(self._folder)


def _step_if_whole(folder: Path) -> int | None:
    with suppress(*UNREADABLE):
        record = read_stored(folder / "scores.json")
        if record["scores"].keys() and matches(folder, record.get("checksums", {})):
            return int(record["step"])
    return None


def _move(file: Path, to: Path) -> None:
    with suppress(FileNotFoundError):
        file.replace(to)
