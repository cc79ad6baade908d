"""The figure: training loss, dev metric and exposure bias. It is drawn at the size that it will have on the page."""

import argparse
import math
import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from .comparability import differing, meaning, obstacles
from .runs import Methods, Mistake, Row, Run, is_finite, read_lines, short_names, visible

Curve = dict[int, float]  # one run's value at each step, or at each length of answer

WIDTHS = {"column": 3.25, "page": 6.75}  # Sizes are in inches.
_PANEL_HEIGHT = 1.9
_LETTER_WIDTH = 0.066  # of an ordinary letter at 8 points
_SETTINGS: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "text.parse_math": False,  # Names stay text, with or without a $.
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse the default, Type 3.
    "savefig.dpi": 300,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart, without the yellow.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
# Five kinds of dash and eight of marker come round together only after forty lines.
_DASHES = ["-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)), (0, (3, 1, 1, 1, 1, 1))]
_MARKERS = "os^Dv<>p"


@dataclass
class _Panel:
    split: str  # empty for the training steps
    metric: str
    curves: dict[str, list[Curve]] = field(default_factory=dict)  # for each method, a curve for each seed
    teachers: dict[str, list[float]] = field(default_factory=dict)  # the teacher's value, as each method measured it


def _curves_of(run: Run, args: argparse.Namespace) -> Iterator[tuple[str, str, Curve, Curve]]:
    """Each curve's split, metric and points, and the teacher's value as a curve of one point or none."""
    lines = defaultdict(list)
    for line in read_lines(run.folder / "metrics.jsonl"):
        if is_finite(line.get("step")):
            lines[line.get("split")].append(line)

    def curve(lines: Sequence[Row], metric: str) -> Curve:
        return {line["step"]: line[metric] for line in lines if is_finite(line.get(metric))}

    for metric in args.curves:
        yield "", metric, curve(lines["train"], metric), {}
    known = {name for line in lines["dev"] or lines["dev/untrained"] for name in line}
    for metric in [metric for metric in args.metric if metric in known] or [run.main_metric(known)]:
        yield "dev", metric, curve(lines["dev/untrained"] + lines["dev"], metric), curve(lines["dev/teacher"], metric)
    if "exaccerr_last" in known - set(args.metric):
        yield "dev", "exaccerr_last", curve(lines["dev/untrained"] + lines["dev"], "exaccerr_last"), {}
    for split, scores in run.results.items():
        names = [name for name in scores if name.startswith("exaccerr/")]
        yield split, "exaccerr", {int(name.removeprefix("exaccerr/")): scores[name] for name in names}, {}


def _with_short_names(methods: Methods) -> Methods:
    """Leave out a default folder's hash where the rest is unique, and the words that all long names share."""
    bare = [re.sub(r"-[0-9a-f]{8}$", "", name) for name in methods]
    names = [
        short if bare.count(short) == 1 and short not in methods else name
        for name, short in zip(methods, bare, strict=True)
    ]
    if len(names) > 1 and max(map(len, names)) > 20:  # A sweep's folders often differ in only one word.
        start = re.sub(r"[^-_/]*$", "", os.path.commonprefix([name[:-1] for name in names]))
        names = [name.removeprefix(start) for name in names]
        end = re.sub(r"^[^-/]*", "", os.path.commonprefix([name[:0:-1] for name in names])[::-1])
        names = [name.removesuffix(end) for name in names]
    return dict(zip(names, methods.values(), strict=True))


def _make_panels(methods: Methods, args: argparse.Namespace) -> list[_Panel]:
    panels: dict[tuple[str, str], _Panel] = {}
    for name, runs in methods.items():
        for run in runs:
            for split, metric, curve, teacher in _curves_of(run, args):
                if curve:
                    panel = panels.setdefault((split, metric), _Panel(split, metric))
                    panel.curves.setdefault(name, []).append(curve)
                    for score in teacher.values():
                        panel.teachers.setdefault(name, []).append(score)
    for metric in args.curves:
        if metric != "loss" and ("", metric) not in panels:
            raise Mistake(f"--curves {metric}: no run's metrics.jsonl has it for a training step")
    if not panels:
        raise Mistake("--plot: these runs have no training steps, dev metrics or exposure bias to draw")
    return sorted(panels.values(), key=lambda panel: (panel.split != "", panel.metric == "exaccerr"))


def _smoothed(curve: Curve, reach: int) -> Curve:
    """The mean of each point and of `reach` on either side, as far as there are any."""
    totals = np.cumsum([0, *curve.values()])
    result = {}
    for place, step in enumerate(curve):
        # A loss falls fastest at the start, where looking further ahead than back would hide the fall.
        span = min(reach, place)
        start, end = place - span, min(place + span + 1, len(curve))
        result[step] = float(totals[end] - totals[start]) / (end - start)
    return result


def _wrapped(text: str, inches: float) -> str:
    return textwrap.fill(visible(text), int(inches / _LETTER_WIDTH), break_on_hyphens=False)


def _draw_method(axes: Any, curves: Sequence[Curve], number: int) -> Any:
    """The seeds' mean as a line, in a band from the least to the greatest."""
    xs = sorted(set().union(*curves))
    values = [[curve[x] for curve in curves if x in curve] for x in xs]
    colour = _COLOURS[number % len(_COLOURS)]
    if len(curves) > 1:
        axes.fill_between(xs, list(map(min, values)), list(map(max, values)), color=colour, alpha=0.15, linewidth=0)
    every = max(1, len(xs) // 6)  # about six markers on a line
    first = number * max(1, every // 5) % every  # staggered, so that the lines' markers don't hide each other
    (line,) = axes.plot(xs, list(map(fmean, values)), color=colour, markevery=(first, every), clip_on=False)
    line.set(linestyle=_DASHES[number % len(_DASHES)], marker=_MARKERS[number % len(_MARKERS)])
    return line


def _draw_teachers(axes: Any, panel: _Panel, methods: Methods, evaluated_alike: bool) -> None:
    """A level line for each teacher. Teachers that were evaluated differently are not averaged into one."""
    paths = [Path(os.path.abspath(methods[name][0].flags.get("teacher") or "")) for name in panel.teachers]
    labels = short_names(paths) if evaluated_alike else list(panel.teachers)
    scores: dict[str, list[float]] = defaultdict(list)
    for label, found in zip(labels, panel.teachers.values(), strict=True):
        scores[label] += found
    for level in dict.fromkeys(map(fmean, scores.values())):  # One line for equal values, or labels would overlap.
        axes.axhline(level, color="0.45", linewidth=0.7)
        names = visible(", ".join(name for name, found in scores.items() if fmean(found) == level))
        label = f"teacher {names}" if len(scores) > 1 else "teacher"
        label = label if evaluated_alike else f"teacher for {names}"
        text = axes.annotate(label, (0, level), xycoords=axes.get_yaxis_transform(), color="0.3")
        text.set(anncoords="offset points", position=(3, 2), in_layout=False)
        axes.margins(y=0.12)  # room for the label


def _draw_panel(axes: Any, panel: _Panel, methods: Methods, window: int | None, width: float) -> dict[str, Any]:
    """Returns each method's line, for the legend."""
    x_label, y_label = "step", f"{panel.split or 'train'} {panel.metric}"
    if panel.metric == "exaccerr":
        x_label, y_label = "answer length, tokens", f"{panel.split} exposure bias, %"
    if window is None:
        window = max(len(curve) for curves in panel.curves.values() for curve in curves) // 25
    reach = 0 if panel.split else window // 2
    if reach:
        y_label += f", {2 * reach + 1}-step mean"
    lines = {}
    for number, name in enumerate(methods):
        if name in panel.curves:
            curves = [_smoothed(curve, reach) if reach else curve for curve in panel.curves[name]]
            lines[name] = _draw_method(axes, curves, number)

    runs = [methods[name][0] for name in panel.curves]
    evaluated_alike = not (panel.split and obstacles(runs, panel.split, panel.metric, same_references=False))
    _draw_teachers(axes, panel, methods, evaluated_alike)
    title = "" if evaluated_alike else "evaluated differently"
    if differing(meaning(run, panel.split, panel.metric) for run in runs):
        title = f"each method's own {panel.metric}"
    axes.set(title=_wrapped(title, width - 0.3), xlabel=x_label, ylabel=_wrapped(y_label, _PANEL_HEIGHT - 0.3))
    axes.set_xlim(0, max(axes.get_xlim()[1], 1))
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.locator_params(axis="y", nbins=5)
    return lines


def _add_legend(figure: Any, lines: dict[str, Any], width: float) -> None:
    """Put the names under the panels, in as many columns as fit, and make the figure taller by their height."""
    sample = 0.6  # a piece of the line, and the gaps around it
    labels = [_wrapped(name, width - sample - 0.2) for name in lines]
    longest = max(map(len, labels)) * _LETTER_WIDTH + sample
    rows = math.ceil(len(labels) / max(1, width // longest))
    shape = {"ncols": math.ceil(len(labels) / rows), "handlelength": 3, "columnspacing": 1.2, "frameon": False}
    # matplotlib would drop a label that starts with _, so the texts are set afterwards.
    legend = figure.legend(lines.values(), [" "] * len(labels), loc="outside lower center", **shape)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    figure.set_figheight(figure.get_figheight() + 0.18 * (rows + "".join(labels).count("\n")))


def save_figure(methods: Methods, args: argparse.Namespace) -> None:
    methods = _with_short_names(methods)
    panels = _make_panels(methods, args)
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise Mistake("--plot needs a package: pip install matplotlib") from None
    width = args.width or WIDTHS["column" if len(panels) == 1 else "page"]
    rows = math.ceil(len(panels) / (width // 2))  # No panel is under two inches wide.
    columns = math.ceil(len(panels) / rows)
    with rc_context(_SETTINGS):
        figure = Figure((width, rows * _PANEL_HEIGHT), layout="constrained")
        lines: dict[str, Any] = {}
        for place, panel in enumerate(panels, 1):
            lines |= _draw_panel(figure.add_subplot(rows, columns, place), panel, methods, args.smooth, width / columns)
        figure.align_ylabels()
        _add_legend(figure, {name: lines[name] for name in methods if name in lines}, width)
        try:
            figure.savefig(args.plot)
        except (OSError, ValueError) as error:
            raise Mistake(f"--plot {args.plot}: {error}") from None
