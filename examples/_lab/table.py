"""The methods side by side, as Markdown."""

from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from _report.significance import paired_bootstrap

from .running import score

Runs = dict[str, list[Path]]  # each method's run for each training seed


def _mean_and_deviation(values: list[float], digits: int = 1) -> str:
    text = f"{fmean(values):.{digits}f}"
    if len(values) > 1:
        text += f" ± {stdev(values):.{digits}f}"
    return text


def _by_prompt(runs: list[Path], test: Path, temperature: float, metric: str) -> np.ndarray:
    """[training seeds, prompts]."""
    return np.array([score(run, test, temperature).by_prompt(metric) for run in runs])


def _gain(ours: np.ndarray, baseline: np.ndarray) -> str:
    differences = ours.mean(0) - baseline.mean(0)
    low, high, _ = paired_bootstrap(differences.tolist())
    return f"{differences.mean():+.1f} [{low:+.1f}, {high:+.1f}]"


def make_table(methods: Runs, baseline: str, test: Path, metric: str) -> str:
    """± is the deviation over training seeds. The brackets hold a 95% interval, from resampling the test prompts."""
    against = f"Against {baseline}"
    lines = [
        f"| Method | Greedy {metric} | {against} | Sampled {metric} | {against} | Diversity | Loss | CPU s |",
        "|---|---:|---:|---:|---:|---:|---:|---:|",
    ]
    theirs = {temperature: _by_prompt(methods[baseline], test, temperature, metric) for temperature in (0, 1)}
    for name, runs in methods.items():
        cells = [name]
        for temperature in (0, 1):
            ours = _by_prompt(runs, test, temperature, metric)
            cells.append(_mean_and_deviation(ours.mean(1).tolist()))
            cells.append("" if name == baseline else _gain(ours, theirs[temperature]))
        diversity = _by_prompt(runs, test, 1, "diversity")
        losses = [score(run, test, 0).means["loss"] for run in runs]
        costs = [float(path.read_text()) for run in runs for path in run.glob("cpu_seconds.txt")]
        cells.append(_mean_and_deviation(diversity.mean(1).tolist()))
        cells.append(_mean_and_deviation(losses, digits=2))
        is_known = costs and name != "teacher"  # That took two runs. A kill just after a run's end leaves it no time.
        cells.append(f"{fmean(costs):.0f}" if is_known else "")
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines) + "\n"
