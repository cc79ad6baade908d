"""Exposure bias with an interval. It is a ratio of two means, so it is measured on ten parts of the prompts."""

import json
import math
from pathlib import Path
from statistics import fmean, stdev

import common

from .running import run

_PARTS = 10
_T_95 = 2.262  # Student's t, for a mean of ten
_LENGTH = 16  # of the answers' beginnings, as the papers' code prints it


def _parts(test: Path) -> list[Path]:
    lines = test.read_bytes().splitlines(keepends=True)
    if len(lines) < _PARTS:
        raise common.Mistake(f"--exposure-bias needs at least {_PARTS} test prompts")
    paths = [test.with_name(f"part-{number}.jsonl") for number in range(_PARTS)]
    for number, path in enumerate(paths):
        path.write_bytes(b"".join(lines[number::_PARTS]))
    return paths


def make_table(students: dict[str, Path], teacher: Path, test: Path) -> str:
    lines = [f"| Method | Exposure bias at {_LENGTH} tokens, % | 95% interval |", "|---|---:|---:|"]
    parts = _parts(test)
    for name, trained in students.items():
        out = trained.parent / ".scores" / trained.name / "exposure"
        models = ["--teacher", teacher / "final", "--student", trained / "final"]
        run("promptkd.py", out, *models, "--test", *parts, f"--no-baselines --exposure-bias --max-new-tokens {_LENGTH}")
        results = json.loads((out / "results.json").read_bytes())
        values = [scores[f"exaccerr/{_LENGTH}"] for scores in results.values()]
        mean = fmean(values)
        margin = _T_95 * stdev(values) / math.sqrt(_PARTS)
        lines.append(f"| {name} | {mean:+.1f} | [{mean - margin:+.1f}, {mean + margin:+.1f}] |")
    return "\n".join(lines) + "\n"
