"""The table as Markdown, LaTeX or CSV. Each escapes names, so that they stay text."""

import csv
import re
import sys
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .cells import Cell, Table
from .columns import Column
from .methods import Methods
from .terminal import visible

# --- Markdown and LaTeX ---

_LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "`": r"\textasciigrave{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
}


def _escape_latex(text: str) -> str:
    escaped = visible(text).translate(str.maketrans(_LATEX_ESCAPES))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would be a dash.


def _escape_markdown(text: str) -> str:
    markup = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"  # Inside a word, _ is only itself.
    return re.sub(markup, r"\\\g<0>", visible(text))


def _lay_out_latex(lines: list[list[str]]) -> list[str]:
    alignment = "l" + "r" * (len(lines[0]) - 1)
    header, *rows = [" & ".join(line) + r" \\" for line in lines]
    opening = r"\begin{tabular}{" + alignment + "}"
    return [opening, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]


def _lay_out_markdown(lines: list[list[str]]) -> list[str]:
    alignment = "|---|" + "---:|" * (len(lines[0]) - 1)
    header, *rows = ["| " + " | ".join(line) + " |" for line in lines]
    return [header, alignment, *rows]


class _Style(NamedTuple):
    escape: Callable[[str], str]
    lay_out: Callable[[list[list[str]]], list[str]]
    plus_minus: str
    times: str
    bold: str  # a pattern with %s, as is the next
    maths: str


_STYLES = {
    "markdown": _Style(_escape_markdown, _lay_out_markdown, "±", "×", "**%s**", "%s"),
    "latex": _Style(_escape_latex, _lay_out_latex, r"$\pm$", r"$\times$", r"\textbf{%s}", "$%s$"),
}


def _size(cell: Cell) -> str:
    if not cell.rows:
        return ""
    one, many = ("query", "queries") if cell.by_query else ("row", "rows")
    if cell.rows == 1:
        return f"1 {one}"
    return f"{cell.rows:,} {many}"


def _with_notes(text: str, notes: Iterable[str]) -> str:
    joined = ", ".join(filter(None, notes))
    if not joined:
        return text
    return f"{text} ({joined})"


def _score(cell: Cell, digits: int, style: _Style) -> str:
    text = f"{cell.mean:.{digits}f}"
    if cell.seeds > 1:  # One value has no deviation, and ± 0 would claim that seeds don't matter.
        text += f" {style.plus_minus} {cell.deviation:.{digits}f}"
    if cell.best:
        return style.bold % text
    return text


def _difference(cell: Cell | None, digits: int, style: _Style) -> str:
    if cell is None or cell.difference is None:
        return ""
    text = style.maths % f"{cell.difference:+.{digits}f}"
    if cell.low is not None:
        text += " " + style.maths % f"[{cell.low:+.{digits}f}, {cell.high:+.{digits}f}]"
    if cell.p is not None:
        p = "p < 0.001" if cell.p < 0.001 else f"p = {cell.p:.3f}"
        text += ", " + style.maths % p
    return text


def _score_column(column: Column, cells: dict[str, Cell], methods: Methods, digits: int, style: _Style) -> list[str]:
    """The number of test rows stands in the heading, or in each cell where it differs between them."""
    sizes = {_size(cell) for cell in cells.values()}
    one_size = len(sizes) == 1
    notes = [column.note]
    if one_size:
        notes += sizes
    title = _with_notes(column.title(), notes)
    texts = [style.escape(title)]
    for name, runs in methods.items():
        cell = cells.get(name)
        if cell is None:
            texts.append("")
            continue
        notes = []
        if not one_size:
            notes.append(_size(cell))
        if cell.training_seeds < len(runs):
            notes.append(f"{cell.training_seeds} of {len(runs)} seeds")
        texts.append(_with_notes(_score(cell, digits, style), notes))
    return texts


def _seeds_column(table: Table, methods: Methods, style: _Style) -> list[str]:
    sampling = dict.fromkeys(methods, 1)
    for cells in table.values():
        for name, cell in cells.items():
            sampling[name] = max(sampling[name], cell.seeds // cell.training_seeds)
    if max(sampling.values()) == 1:
        return ["Seeds"] + [str(len(runs)) for runs in methods.values()]
    texts = [f"Seeds (training {style.times} sampling)"]
    for name, runs in methods.items():
        texts.append(f"{len(runs)} {style.times} {sampling[name]}")
    return texts


def print_text(table: Table, methods: Methods, baseline: str | None, digits: int, markup: str) -> None:
    style = _STYLES[markup]
    columns = [["Method", *map(style.escape, methods)]]
    for column, cells in table.items():
        columns.append(_score_column(column, cells, methods, digits, style))
        if baseline in cells and not column.note:
            differences = [_difference(cells.get(name), digits, style) for name in methods]
            columns.append([style.escape(f"Against {baseline}"), *differences])
    columns.append(_seeds_column(table, methods, style))
    lines = [list(line) for line in zip(*columns, strict=True)]
    print(*style.lay_out(lines), sep="\n")


# --- CSV ---


def _escape_csv(text: str) -> str:
    text = visible(text)
    if re.match(r"\s*[=+\-@]", text):  # A spreadsheet would run it.
        return "'" + text
    return text


def print_csv(table: Table, methods: Methods, baseline: str | None) -> None:
    figures = ["mean", "deviation", "seeds", "best"]
    if baseline is not None:
        figures += ["difference", "low", "high", "p"]
    fields = []
    for parts in (figures, ["rows", "training_seeds"]):
        for column in table:
            fields += [(column, part) for part in parts]
    writer = csv.writer(sys.stdout)
    titles = [_escape_csv(f"{column.title()} {part}") for column, part in fields]
    writer.writerow(["method", *titles])
    for name in methods:
        line: list[object] = [_escape_csv(name)]
        for column, part in fields:
            cell = table[column].get(name)
            line.append(cell and getattr(cell, part))
        writer.writerow(line)
