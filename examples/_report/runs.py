"""One run's folder, read."""

import json
import math
import re
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .terminal import Mistake, warn

Row = dict[str, Any]
Scores = dict[str, float]

FORMAT_VERSION = 2
# A test file named dev goes by this name, so that "dev" is always the rows that pick best/.
TEST_NAMED_DEV = "test/dev"


@dataclass
class Run:
    folder: Path
    script: str  # A fork of kd.py may still say "kd".
    code: list[tuple[str, str]]  # (file, hash) for each text of the script that trained the run; format 1 has none
    flags: Row
    train_hash: str  # of the rows, and empty for a run of no steps
    dev_hash: str  # empty where the dev rows were held out of the training rows
    tests: dict[str, str]  # each test set's hash, by its name
    results: dict[str, Scores]  # empty until the run is finished
    _predictions: dict[str, list[Row]] = field(default_factory=dict)

    def main_metric(self, known: Container[str]) -> str:
        """The score that the run is judged by, out of those that are known."""
        chosen = self.flags.get("best_metric")
        if not chosen and self.flags.get("labels"):
            chosen = "accuracy"
        for name in (chosen, "rougeL", "ndcg@10", "accuracy"):
            if name and name in known and name not in ("loss", "divergence"):
                return name
        return "loss"

    def predictions_path(self, split: str) -> Path:
        name = split.removeprefix("test/")
        return self.folder / "predictions" / f"{name}.jsonl"

    def predictions(self, split: str) -> list[Row]:
        if split not in self._predictions:  # Several columns read one file.
            self._predictions[split] = read_lines(self.predictions_path(split))
        return self._predictions[split]


def read_lines(path: Path) -> list[Row]:
    """A run that never wrote the file has no lines, and one that is writing it may be in the middle of the last."""
    if not path.exists():
        return []
    lines = path.read_bytes().splitlines()
    if lines and not lines[-1].rstrip().endswith(b"}"):
        lines.pop()
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                rows.append({**json.loads(line)})
        except (ValueError, TypeError, RecursionError):
            raise Mistake(f"{path} is damaged: line {number} is not a JSON object") from None
    return rows


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _read_results(folder: Path) -> dict[str, Scores]:
    path = folder / "results.json"
    if not path.exists():
        return {}
    results: dict[str, Scores] = {}
    for split, scores in json.loads(path.read_bytes()).items():
        results[split] = {}
        for name, value in scores.items():
            if is_finite(value):
                results[split][name] = value
            else:
                warn(f"{folder}: {split} {name} is not finite, and is left out")
    return results


def _plain_flags(stored: Row) -> Row:
    """The flags, with one spelling for each value: `model/` is `model`, and 1.0 is 1."""
    flags = {"seed": 0, "row_format": 1}
    for name, value in stored.items():
        if name in ("model", "teacher", "student", "store") and value:
            value = str(Path(value))
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        flags[name] = value
    return flags


def _read_run(folder: Path) -> Run:
    config = json.loads((folder / "config.json").read_bytes())
    version = config["format_version"]
    if version > FORMAT_VERSION:
        raise Mistake(f"{folder} has format version {version}, and this reads up to {FORMAT_VERSION}; upgrade")
    code = [(entry["file"], entry["sha256"]) for entry in config.get("code", [])]
    flags = _plain_flags(config["flags"])
    results = _read_results(folder)
    hashes = config["data"]
    pairs = re.findall(r"(.+?):([0-9a-f]{64}) ?", hashes["--test"], re.DOTALL)  # from "name:hash name:hash"
    tests = dict(pairs)
    # A run of no steps lists its --dev among the tests, and that one is rightly called dev.
    only_dev = flags.get("dev") and flags["dev"] not in flags.get("test", [])
    if "dev" in tests and not only_dev:
        tests[TEST_NAMED_DEV] = tests.pop("dev")
        if "dev" in results:
            results[TEST_NAMED_DEV] = results.pop("dev")
    return Run(folder, config["script"], code, flags, hashes["--train"], hashes["--dev"], tests, results)


def read_run(folder: Path) -> Run:
    try:
        return _read_run(folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Mistake(f"{folder} is not a whole run of plainkd. Give the folders that were --out") from None
