"""Turn runs into a paper's table, on standard output, and into its curves.

    python examples/report.py runs/dolly/* --baseline sft --format latex --plot curves.pdf

A row is a method, named by its run's folder. Runs of the same code that differ only in --seed share a row. A cell is
the mean ± the standard deviation over training and sampling seeds, and the best of a column is marked.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

if __package__ and not TYPE_CHECKING:
    from ._report import cells, columns, comparing, curves, figure, methods, runs, significance, tables, terminal
else:
    sys.path.append(str(Path(__file__).resolve().parent))  # for a program that loads this file by its path
    from _report import cells, columns, comparing, curves, figure, methods, runs, significance, tables, terminal

# These may be imported from here.
Row = runs.Row
Methods = methods.Methods
Table = cells.Table
paired_bootstrap = significance.paired_bootstrap


def _read_runs(given: Sequence[str]) -> list[runs.Run]:
    folders = [Path(os.path.abspath(name)) for name in given]
    found = []
    for folder in dict.fromkeys(folders):
        if folder.is_file():  # runs/* may hold notes and pictures.
            continue
        run = runs.read_run(folder)
        if not run.results:
            terminal.warn(f"{folder} is unfinished or has no scores, so it is left out of the table")
        found.append(run)
    # The finished ones come first, so that an abandoned try of a seed doesn't take the place of the finished one.
    return sorted(found, key=lambda run: not run.results)


def _print_table(scored: Methods, args: argparse.Namespace) -> None:
    new_names = dict(args.rename)

    def row(given: str, option: str) -> str:
        name = new_names.get(given, given)  # A renamed row still answers to its old name.
        return methods.find_row(scored, name, option)

    baseline = None
    if args.baseline:
        baseline = row(args.baseline, "--baseline")
    references = {row(given, "--reference") for given in args.reference}
    scored_runs = list(chain.from_iterable(scored.values()))
    chosen = columns.choose_columns(scored_runs, args)
    table = cells.make_table(scored, chosen, baseline, references)
    if args.format == "csv":
        tables.print_csv(table, scored, baseline)
    else:
        tables.print_text(table, scored, baseline, args.digits, args.format)


def _report(args: argparse.Namespace) -> None:
    found = methods.find_methods(_read_runs(args.runs))
    found = methods.renamed(found, dict(args.rename))
    scored = methods.finished(found)
    if not scored and not args.plot:
        raise terminal.Mistake("none of these is a folder with scores. --plot draws the curves of unfinished runs")
    comparing.warn_of_differences(found if args.plot else scored)
    if args.plot:
        panels = curves.make_panels(found, args)
        figure.save_figure(args.plot, panels, list(found), args.width)
    if scored:
        _print_table(scored, args)


def _width(text: str) -> float:
    if text in figure.WIDTHS:
        return figure.WIDTHS[text]
    if text.replace(".", "", 1).isdecimal() and 2 <= float(text) <= 30:
        return float(text)
    raise argparse.ArgumentTypeError(f"expected column, page, or inches from 2 to 30, found {text!r}")


def _steps(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of steps, found {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder")
    add("--metric", nargs="+", default=[], help="scores in results.json (default: the runs' main one)")
    add("--rename", nargs=2, action="append", default=[], metavar=("ROW", "NAME"), help="once for each row")

    add = parser.add_argument_group("the table").add_argument
    add("--format", choices=["markdown", "latex", "csv"], default="markdown", help="(default: markdown)")
    add("--splits", nargs="+", metavar="NAME", help="the sets to show (default: the test sets, or with none, dev)")
    add("--by", choices=["task_name", "category", "topic"], help="add a column for each such group (default: none)")
    add("--baseline", metavar="ROW", help="a row or its folder, to test each other row against (default: none)")
    add("--reference", nargs="+", metavar="ROW", default=[], help="rows that can't win, like a teacher (default: none)")
    add("--digits", type=int, choices=range(10), metavar="N", default=2, help="after the point (default: 2)")

    add = parser.add_argument_group("the figure").add_argument
    add("--plot", metavar="FILE", help="draw loss, dev score and exposure bias: .png, .svg or .pdf (default: none)")
    add("--curves", nargs="+", metavar="NAME", default=["loss"], help="the training metrics to draw (default: loss)")
    add("--smooth", type=_steps, metavar="N", help="average those over N steps; 1 is off (default: 1/25 of the run)")
    add("--width", type=_width, help="column, page, or inches (default: column for one panel, else page)")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # The table is a document, whatever the terminal's encoding.
    parser = _parser()
    try:
        _report(parser.parse_args(argv))
    except (terminal.Mistake, OSError) as mistake:
        parser.exit(2, f"error: {terminal.visible(str(mistake))}\n")


if __name__ == "__main__":
    main()
