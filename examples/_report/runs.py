"""Read the runs' folders, group the seeds of each method, and name its row."""

import json
import math
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]

FORMAT_VERSION = 4
# Flags that say nothing about the method. The files that some of them name are compared by their rows' hash.
IGNORED_FLAGS = {
    *("seed", "out", "train", "dev", "test", "row_format", "template_date"),
    *("save_every", "save_minutes", "save_dtype", "keep", "keep_models"),
    *("report_to", "no_baselines", "baselines", "only_store"),
    *("micro_batch_size", "micro_batch_tokens", "eval_batch_size", "check", "gpus", "gpu_memory"),
    *("parallel", "cpu_offload", "activation_checkpointing", "compile", "trust_remote_code", "server_timeout"),
}
_SEED_WORD = re.compile(r"[-_.]seed[-_=]?\d+|seed[-_=]?\d+[-_.]?")  # in kd-seed0, kd/seed0 or seed0-kd
_LAST_NUMBER = re.compile(r"([-_.]s?)?\d+$")  # in kd-0, kd_s0, kd0 or kd/0
# Control characters, line breaks, marks that reverse the text, and the stand-ins for a file name's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Mistake(Exception):
    """Something for the user to put right."""


def visible(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and doesn't obey them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def note(message: str) -> None:
    print(visible(message), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_lines(path: Path) -> list[Row]:
    """A run that never wrote the file has no lines, and one that is writing it may be in the middle of the last."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    if lines and not lines[-1].rstrip().endswith(b"}"):
        lines.pop()
    try:
        return [{**json.loads(line)} for line in lines if line.strip()]
    except (ValueError, TypeError, RecursionError):
        raise Mistake(f"{path} is damaged: a line is not a JSON object") from None


@dataclass
class Run:
    folder: Path
    script: str  # A fork of kd.py may still say "kd".
    code: list[tuple[str, str]]  # (file, hash) for each text of the script that trained the run; format 1 has none
    format: str  # stands for the rules by which rows were read and values were judged
    flags: Row
    train_hash: str  # of the rows, and empty for a run of no steps
    dev_hash: str  # Formats 1 and 2 have none for held-out rows.
    tests: dict[str, str]  # each test set's hash, by its name
    results: dict[str, dict[str, float]]  # each split's scores; empty until the run is finished
    metrics: dict[str, str]  # the one that suits each split's references
    predictions: dict[str, dict[tuple, list[Row]]] = field(default_factory=dict)  # by split and group, as they are read

    def main_metric(self, known: Container[str], split: str = "dev") -> str:
        """The score that the run is judged by, out of those that are known."""
        chosen = self.flags.get("best_metric") or ("accuracy" if self.flags.get("labels") else "")
        for name in (chosen, self.metrics.get(split, ""), "rougeL", "ndcg@10", "accuracy"):
            if name in known and name not in ("loss", "divergence"):
                return name
        return "loss"

    def method_flags(self) -> list[str]:
        names = self.flags.keys() - IGNORED_FLAGS
        if "store" in names:  # Only the run that wrote it had to name the teacher.
            names.discard("teacher")
        return sorted(names)


Methods = dict[str, list[Run]]  # the seeds of each method, by the name of its row


def _plain_flags(stored: Row) -> Row:
    """The flags, with one spelling for each value: `model/` is `model`, and 1.0 is 1."""
    flags = {"seed": 0}
    for name, value in stored.items():
        if name in ("model", "teacher", "student", "store") and value:
            value = " ".join(str(Path(one)) for one in (value if isinstance(value, list) else [value]))
            value = re.sub(rf"seed[-_=]?{stored.get('seed', 0)}(?!\d)", "seed", value)  # Each seed may have its own.
        elif isinstance(value, float) and value.is_integer():
            value = int(value)
        flags[name] = value
    flags.setdefault("eval_temperature", flags.get("temperature", 0))
    return flags


def _read_run(folder: Path) -> Run:
    config = json.loads((folder / "config.json").read_bytes())
    flags = _plain_flags(config["flags"])
    version = config["format_version"]
    if version > FORMAT_VERSION:
        raise Mistake(f"{folder} has format version {version}, and this reads up to {FORMAT_VERSION}; upgrade")
    if origin := config.get("converted") or config.get("upgraded"):
        version = f"{version} upgraded from {origin['from']}"
    if config["format_version"] > 1 and flags.get("row_format") == 1:
        version = f"{version} with --row-format 1"

    path = folder / "results.json"
    stored = json.loads(path.read_bytes()) if path.exists() else {}
    stored.pop("scorecard", None)
    results = {}
    for split, scores in stored.items():
        results[split] = {name: value for name, value in scores.items() if is_finite(value)}
        for name in sorted(scores.keys() - results[split].keys()):
            warn(f"{folder}: {split} {name} is not finite, and is left out")
    if not results:
        warn(f"{folder} is unfinished or has no scores, so it is left out of the table")

    hashes = config["data"]
    tests = dict(re.findall(r"(.+?):([0-9a-f]{64}) ?", hashes["--test"], re.DOTALL))  # from "name:hash name:hash"
    # "dev" is always the rows that pick best/, so a test file of that name gets another.
    # But a run of no steps lists its --dev among the tests, and that one is rightly called dev.
    only_dev = flags.get("dev") and flags["dev"] not in flags.get("test", [])
    if "dev" in tests and not only_dev:
        tests["test/dev"] = tests.pop("dev")
        if "dev" in results:
            results["test/dev"] = results.pop("dev")
    code = [(entry["file"], entry["sha256"]) for entry in config.get("code", [])]
    data = hashes["--train"], hashes["--dev"], tests
    return Run(folder, config["script"], code, str(version), flags, *data, results, config.get("metrics", {}))


def read_runs(given: Sequence[str]) -> list[Run]:
    runs = []
    for folder in dict.fromkeys(Path(os.path.abspath(name)) for name in given):
        try:
            if not folder.is_file():  # runs/* may hold notes and pictures.
                runs.append(_read_run(folder))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Mistake(f"{folder} is not a whole run of plainkd. Give the folders that were --out") from None
    # The finished ones come first, so that an abandoned try of a seed doesn't take the place of the finished one.
    return sorted(runs, key=lambda run: not run.results)


def _group_seeds(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs of one setting go together, but a seed that was run twice doesn't count twice: it starts another group."""
    repeats: Counter[tuple[str, int]] = Counter()
    groups = defaultdict(list)
    for run in runs:
        flags = {name: run.flags[name] for name in run.method_flags()}
        code = [digest for _, digest in run.code]
        setting = repr([run.script, code, run.format, flags, run.train_hash, run.dev_hash, sorted(run.tests.items())])
        groups[setting, repeats[setting, run.flags["seed"]]].append(run)
        repeats[setting, run.flags["seed"]] += 1
    return list(groups.values())


def _shared_path(group: Sequence[Run]) -> Path:
    """What the runs' folders have in common: runs/kd for runs/kd-seed0 and runs/kd-seed1."""
    folders = [str(run.folder) for run in group]
    spellings = []
    for folder in folders:
        no_seed = _SEED_WORD.sub("", folder)
        spellings.append({folder, no_seed, _LAST_NUMBER.sub("", no_seed)})
    shortest = _SEED_WORD.sub("", min(folders, key=len))
    return Path(max(set.intersection(*spellings), key=len, default=shortest))


def short_names(paths: Sequence[Path]) -> list[str]:
    """Each path's last part, with the folders above it where another path ends the same or the part is only a seed."""
    parents = defaultdict(list)
    for path in paths:
        parents[path.name].append(path.parent)
        if re.fullmatch(r"(seed[-_=]?)?\d+", path.name):
            parents[path.name].append(path.parent.parent)
    roots = {name: os.path.commonpath(above) for name, above in parents.items()}
    return [os.path.relpath(path, roots[path.name]) for path in paths]


def find_methods(runs: Sequence[Run]) -> Methods:
    groups = _group_seeds(runs)
    names = short_names([_shared_path(group) for group in groups])
    uses = Counter(names)
    methods = {}
    for name, group in zip(names, groups, strict=True):
        if uses[name] > 1 and len(group) > 1:
            seeds = ", ".join(str(run.flags["seed"]) for run in group)
            name += f" (seeds {seeds})"
        while name in methods:
            name += "'"
        methods[name] = group
    return methods
