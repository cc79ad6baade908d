"""How the figure looks. It is drawn at the size that it will have on the page, so its type needs no scaling."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from .curves import Curve, Panel
from .terminal import Mistake, visible

# Sizes are in inches.
WIDTHS = {"column": 3.25, "page": 6.75}
_NARROWEST_PANEL = 2.0
_PANEL_HEIGHT = 1.9
_LETTER_WIDTH = 0.066  # of an ordinary letter at 8 points
_LEGEND_SAMPLE = 0.6  # a piece of the line, and the gaps around it
_LEGEND_LINE = 0.18

_SETTINGS = {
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
_MARKERS_PER_LINE = 6


def _line_style(number: int) -> dict[str, Any]:
    return {
        "color": _COLOURS[number % len(_COLOURS)],
        "linestyle": _DASHES[number % len(_DASHES)],
        "marker": _MARKERS[number % len(_MARKERS)],
    }


def _wrapped(text: str, inches: float) -> str:
    letters = int(inches / _LETTER_WIDTH)
    return textwrap.fill(visible(text), letters, break_on_hyphens=False)


def _draw_method(axes: Any, curves: Sequence[Curve], number: int) -> Any:
    """The seeds' mean as a line, in a band from the least to the greatest."""
    values = defaultdict(list)
    for curve in curves:
        for x, value in curve.items():
            values[x].append(value)
    xs = sorted(values)
    by_x = [values[x] for x in xs]
    style = _line_style(number)
    if len(curves) > 1:
        least, greatest = list(map(min, by_x)), list(map(max, by_x))
        axes.fill_between(xs, least, greatest, color=style["color"], alpha=0.15, linewidth=0)
    every = max(1, len(xs) // _MARKERS_PER_LINE)
    first = number * max(1, every // 5) % every  # staggered, so that the lines' markers don't hide each other
    means = list(map(fmean, by_x))
    (line,) = axes.plot(xs, means, markevery=(first, every), clip_on=False, **style)
    return line


def _draw_teachers(axes: Any, teachers: dict[str, list[float]]) -> None:
    for name, scores in teachers.items():
        score = fmean(scores)
        label = "teacher"
        if len(teachers) > 1:
            label += f" {visible(name)}"
        axes.axhline(score, color="0.45", linewidth=0.7)
        text = axes.annotate(label, (0, score), xycoords=axes.get_yaxis_transform(), color="0.3")
        text.set(anncoords="offset points", position=(3, 2), in_layout=False)
        axes.margins(y=0.12)  # room for the label


def _draw_panel(axes: Any, panel: Panel, numbers: dict[str, int], width: float) -> dict[str, Any]:
    lines = {}
    for name, curves in panel.curves.items():
        lines[name] = _draw_method(axes, curves, numbers[name])
    _draw_teachers(axes, panel.teachers)
    axes.set_title(_wrapped(panel.title, width - 0.3))
    axes.set_xlabel(panel.x_label)
    axes.set_ylabel(_wrapped(panel.y_label, _PANEL_HEIGHT - 0.3))
    _, right = axes.get_xlim()
    axes.set_xlim(0, max(right, 1))
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.locator_params(axis="y", nbins=5)
    return lines


def _add_legend(figure: Any, lines: dict[str, Any], width: float) -> None:
    """Put the names under the panels, in as many columns as fit, and make the figure taller by their height."""
    labels = [_wrapped(name, width - _LEGEND_SAMPLE - 0.2) for name in lines]
    blanks = [" "] * len(labels)  # matplotlib would drop a label that starts with _, so the texts are set afterwards.
    longest = max(map(len, labels)) * _LETTER_WIDTH + _LEGEND_SAMPLE
    rows = math.ceil(len(labels) / max(1, width // longest))
    columns = math.ceil(len(labels) / rows)
    shape = {"ncols": columns, "handlelength": 3, "columnspacing": 1.2, "frameon": False}
    legend = figure.legend(lines.values(), blanks, loc="outside lower center", **shape)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)
    breaks = "".join(labels).count("\n")
    figure.set_figheight(figure.get_figheight() + (rows + breaks) * _LEGEND_LINE)


def _draw(figure: Any, panels: Sequence[Panel], names: Sequence[str], width: float) -> None:
    rows = math.ceil(len(panels) / (width // _NARROWEST_PANEL))
    columns = math.ceil(len(panels) / rows)
    figure.set_size_inches(width, rows * _PANEL_HEIGHT)
    numbers = {name: number for number, name in enumerate(names)}
    lines: dict[str, Any] = {}
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place)
        lines |= _draw_panel(axes, panel, numbers, width / columns)
    figure.align_ylabels()
    in_order = {name: lines[name] for name in names if name in lines}
    _add_legend(figure, in_order, width)


def save_figure(path: str, panels: Sequence[Panel], names: Sequence[str], width: float | None) -> None:
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError:
        raise Mistake("--plot needs a package: pip install matplotlib") from None
    if width is None:
        width = WIDTHS["column" if len(panels) == 1 else "page"]
    settings: Any = _SETTINGS
    with rc_context(settings):
        figure = Figure(layout="constrained")
        _draw(figure, panels, names, width)
        try:
            figure.savefig(path)
        except (OSError, ValueError) as error:
            raise Mistake(f"--plot {path}: {error}") from None
