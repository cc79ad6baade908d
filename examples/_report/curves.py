"""What the figure shows: panels of curves, read from metrics.jsonl and results.json."""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from .comparing import OWN_QUANTITY, differing_meanings
from .methods import Methods
from .runs import Row, Run, Scores, is_finite, read_lines
from .terminal import Mistake

Curve = dict[int, float]  # one run's value at each step, or at each length of answer

_TRAINING, _DEV, _EXPOSURE_BIAS = range(3)  # the kinds of panel, in the figure's order
_WINDOWS_IN_A_RUN = 25  # By default, a training curve is smoothed over this fraction of its steps.


@dataclass
class Panel:
    x_label: str
    y_label: str
    title: str = ""
    curves: dict[str, list[Curve]] = field(default_factory=dict)  # for each method, a curve for each seed
    teachers: dict[str, list[float]] = field(default_factory=dict)  # each teacher's score, as each run measured it


def _curve(lines: Sequence[Row], metric: str) -> Curve:
    curve = {}
    for line in lines:
        if is_finite(line.get(metric)) and is_finite(line.get("step")):
            curve[line["step"]] = line[metric]
    return curve


def _exposure_bias(scores: Scores) -> Curve:
    curve = {}
    for name, value in scores.items():
        metric, _, length = name.partition("/")
        if metric == "exaccerr":
            curve[int(length)] = value
    return curve


def _curves_of(run: Run, args: argparse.Namespace) -> Iterator[tuple[tuple[int, str, str], Curve, Curve]]:
    """Each curve's (kind, split, metric), its points, and the teacher's score as a curve of one point or none."""
    lines = defaultdict(list)
    for line in read_lines(run.folder / "metrics.jsonl"):
        lines[line.get("split")].append(line)
    for metric in args.curves:
        yield (_TRAINING, "train", metric), _curve(lines["train"], metric), {}
    untrained, trained = lines["dev/untrained"], lines["dev"]
    known = set(chain.from_iterable(trained or untrained))
    asked = [metric for metric in args.metric if metric in known]
    for metric in asked or [run.main_metric(known)]:
        student = _curve(untrained + trained, metric)
        teacher = _curve(lines["dev/teacher"], metric)
        yield (_DEV, "dev", metric), student, teacher
    for split, scores in run.results.items():
        yield (_EXPOSURE_BIAS, split, "exaccerr"), _exposure_bias(scores), {}


def _smoothed(curve: Curve, reach: int) -> Curve:
    """The mean of each point and of `reach` on either side, as far as there are any."""
    totals = np.cumsum([0, *curve.values()])
    result = {}
    for place, step in enumerate(curve):
        steps_back = min(reach, place)
        start = place - steps_back
        # A loss falls fastest at the start, where looking further ahead than back would hide the fall.
        end = min(place + steps_back + 1, len(curve))
        result[step] = float(totals[end] - totals[start]) / (end - start)
    return result


def _smooth(panel: Panel, window: int | None) -> None:
    if window is None:
        every_curve = chain.from_iterable(panel.curves.values())
        window = max(map(len, every_curve)) // _WINDOWS_IN_A_RUN
    reach = window // 2
    if not reach:
        return
    for name, curves in panel.curves.items():
        panel.curves[name] = [_smoothed(curve, reach) for curve in curves]
    panel.y_label += f", {2 * reach + 1}-step mean"


def _empty_panel(kind: int, split: str, metric: str) -> Panel:
    if kind == _EXPOSURE_BIAS:
        return Panel("answer length, tokens", f"{split} exposure bias, %")
    return Panel("step", f"{split} {metric}")


def make_panels(methods: Methods, args: argparse.Namespace) -> list[Panel]:
    panels: dict[tuple[int, str, str], Panel] = {}
    for name, runs in methods.items():
        for run in runs:
            for key, curve, teacher in _curves_of(run, args):
                if not curve:
                    continue
                panel = panels.setdefault(key, _empty_panel(*key))
                panel.curves.setdefault(name, []).append(curve)
                for score in teacher.values():
                    panel.teachers.setdefault(run.flags.get("teacher", ""), []).append(score)
    for metric in args.curves:
        if metric != "loss" and (_TRAINING, "train", metric) not in panels:
            raise Mistake(f"--curves {metric}: no run's metrics.jsonl has it for a training step")
    if not panels:
        raise Mistake("--plot: these runs have no training steps, dev scores or exposure bias to draw")
    for (kind, _, metric), panel in panels.items():
        drawn = {name: methods[name] for name in panel.curves}
        if differing_meanings(drawn, metric, in_training=kind == _TRAINING):
            panel.title = f"{OWN_QUANTITY} {metric}"
        if kind == _TRAINING:
            _smooth(panel, args.smooth)
    in_order = sorted(panels, key=lambda key: key[0])
    return [panels[key] for key in in_order]
