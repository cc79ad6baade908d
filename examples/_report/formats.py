"""The table as Markdown, LaTeX or CSV. Each escapes names, so that they stay text."""

import argparse
import csv
import re
import sys
import textwrap
from itertools import zip_longest

from .runs import Methods, visible
from .table import Cell, Column

Entry = list[str]  # the phrases of one cell; Markdown joins them, and LaTeX gives each a line
Block = list[list[Entry]]  # columns that belong side by side, each from its heading down

_TEXT_WIDTH = 345  # points, in LaTeX's article class
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[*"},  # At a line's start, these would belong to the \\.
    **{"\\": r"\textbackslash{}", "`": r"\textasciigrave{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "×": r"$\times$"},
}


class _Bold(str):
    """The phrase that holds a column's best value."""


def _notes(*notes: str | bool) -> Entry:
    joined = ", ".join(str(note) for note in notes if note)
    return [f"({joined})"] if joined else []


def _size(cell: Cell, column: Column) -> str:
    one, many = ("query", "queries") if "queries" in cell.runs[0].results[column.split] else ("row", "rows")
    return f"{cell.rows:,} {one if cell.rows == 1 else many}" if cell.rows else ""


def _score(cell: Cell, size: str, runs: int, digits: int) -> Entry:
    text = f"{cell.mean:.{digits}f}"
    if cell.seeds > 1:  # One value has no deviation, and ± 0 would claim that seeds don't matter.
        text += f" ± {cell.deviation:.{digits}f}"
    seeds = cell.training_seeds < runs and f"{cell.training_seeds} of {runs} seeds"
    return [_Bold(text) if cell.best else text, *_notes(size, seeds, cell.trained_on and "trained on these rows")]


def _difference(cell: Cell | None, digits: int) -> Entry:
    if cell is None or cell.difference is None:
        return [cell.not_comparable] if cell else []
    text = f"{cell.difference:+.{digits}f}"
    if cell.low is not None:
        text += f" [{cell.low:+.{digits}f}, {cell.high:+.{digits}f}]"
    if cell.p is None:
        return [text]
    return [text + ",", "p < 0.001" if cell.p < 0.001 else f"p = {cell.p:.3f}"]


def _blocks(table: list[Column], methods: Methods, args: argparse.Namespace) -> list[Block]:
    """The names, each metric with its differences, and the counts of seeds."""
    blocks = [[[["Method"], *([name] for name in methods)]]]
    sampling = dict.fromkeys(methods, 1)
    for column in table:
        # The number of test rows stands in the heading, or in each cell where it differs between them.
        sizes = {_size(cell, column) for cell in column.cells.values()}
        shared_size = sizes.pop() if len(sizes) == 1 else ""
        scores: dict[str, Entry] = {name: [] for name in methods}
        for name, cell in column.cells.items():
            scores[name] = _score(cell, "" if shared_size else _size(cell, column), len(methods[name]), args.digits)
            sampling[name] = max(sampling[name], cell.seeds // cell.training_seeds)
        heading = [column.title(), *_notes(not column.one_quantity and "each method's own", shared_size)]
        blocks.append([[heading, *scores.values()]])
        if args.baseline in column.cells:
            differences = [_difference(column.cells.get(name), args.digits) for name in methods]
            blocks[-1].append([[f"Against {args.baseline}"], *differences])
    seeds = [["Seeds"], *([str(len(runs))] for runs in methods.values())]
    if max(sampling.values()) > 1:
        seeds = [["Seeds", "(training × sampling)"]]
        seeds += [[f"{len(runs)} × {sampling[name]}"] for name, runs in methods.items()]
    return [*blocks, [seeds]]


def _markdown_phrase(phrase: str) -> str:
    markup = r"[\\`*>|&~$]|<(?! )|(?<=\])[(\[]|(?<![^\W_])_|_(?![^\W_])"  # Inside a word, _ is only itself.
    text = re.sub(markup, r"\\\g<0>", visible(phrase))
    return f"**{text}**" if isinstance(phrase, _Bold) else text


def print_markdown(table: list[Column], methods: Methods, args: argparse.Namespace) -> None:
    columns = [column for block in _blocks(table, methods, args) for column in block]
    for number, row in enumerate(zip(*columns, strict=True)):
        print("|", " | ".join(" ".join(map(_markdown_phrase, entry)) for entry in row), "|")
        if number == 0:
            print("|---|" + "---:|" * (len(columns) - 1))


def _latex_phrase(phrase: str) -> str:
    text = phrase.translate(str.maketrans(_LATEX_ESCAPES))
    text = re.sub(r"(?<![\w-])-(?=\d)", "$-$", text)
    text = re.sub("-(?=-)", "-{}", text)  # Two hyphens would be a dash.
    return rf"\textbf{{{text}}}" if isinstance(phrase, _Bold) else text


def _wrap(entry: Entry, letters: int) -> Entry:
    return [type(phrase)(line) for phrase in entry for line in textwrap.wrap(visible(phrase), letters)]


def _points(block: Block) -> float:
    """A generous estimate of the block's width in small type, with the gaps between its columns."""
    total = 0.0
    for column in block:
        lines = [line for entry in column for line in entry]
        total += 8 + max(4.8 * len(line) + 3 * len(re.findall("[A-Zmw±×]", line)) for line in lines)
    return total


def print_latex(table: list[Column], methods: Methods, args: argparse.Namespace) -> None:
    """Long entries take several lines, and columns that don't fit continue in another tabular below."""
    blocks = _blocks(table, methods, args)
    for number, block in enumerate(blocks):
        for column in block:
            column[:] = [_wrap(column[0], 12), *(_wrap(entry, 24 if number else 16) for entry in column[1:])]
    names = blocks[0]
    tabulars = [names + blocks[1]]
    for block in blocks[2:]:
        if _points(tabulars[-1] + block) > _TEXT_WIDTH:
            tabulars.append(list(names))
        tabulars[-1] += block
    for columns in tabulars:
        print(r"{\small\setlength{\tabcolsep}{4pt}\noindent")
        print(r"\begin{tabular}{l" + "r" * (len(columns) - 1) + r"} \hline")
        for number, row in enumerate(zip(*columns, strict=True)):
            for line in zip_longest(*row, fillvalue=""):
                print(" & ".join(map(_latex_phrase, line)), r"\\")
            if number in (0, len(methods)):
                print(r"\hline")
        print(r"\end{tabular}\par\medskip}")


def _csv_text(text: str) -> str:
    """Put a ' before what a spreadsheet would run: at the start, and after a ; since some readers split there."""
    return re.sub(r"""(^|;)(?=[\s"]*[=+\-@])""", r"\1'", visible(text))


def print_csv(table: list[Column], methods: Methods, args: argparse.Namespace) -> None:
    parts = ["mean", "deviation", "seeds", "best", "rows", "training_seeds", "trained_on"]
    if args.baseline:
        parts += ["difference", "low", "high", "p", "not_comparable"]
    lines = [["method", *(f"{column.title()} {part}" for column in table for part in parts)]]
    for name in methods:
        lines.append([name, *(getattr(column.cells.get(name), part, "") for column in table for part in parts)])
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC)
    for line in lines:
        writer.writerow(_csv_text(value) if isinstance(value, str) else value for value in line)


PRINTERS = {"markdown": print_markdown, "latex": print_latex, "csv": print_csv}
