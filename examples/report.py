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
from typing import TYPE_CHECKING, NoReturn

if __package__ and not TYPE_CHECKING:
    from ._report import comparability, curves, formats, runs, table
else:
    from _report import comparability, curves, formats, runs, table


def _find_row(methods: runs.Methods, given: str, option: str) -> str:
    """The row that the user means, by its name or by one of its folders."""
    if given in methods:
        return given
    endings = (os.path.abspath(given), f"/{given}")
    found = [name for name, seeds in methods.items() if any(str(run.folder).endswith(endings) for run in seeds)]
    if len(found) != 1:
        raise runs.Mistake(f"{option} {given}: give one of the rows, {', '.join(methods)}")
    return found[0]


def _report(args: argparse.Namespace) -> None:
    found = runs.find_methods(runs.read_runs(args.runs))
    new_names = {_find_row(found, given, "--rename"): name for given, name in args.rename}
    methods, finished = {}, {}
    for name, seeds in found.items():
        name = new_names.get(name, name)
        if name in methods:
            raise runs.Mistake(f"--rename: two rows would be called {name}")
        methods[name] = seeds
        if seeds[0].results:
            finished[name] = [run for run in seeds if run.results]
    if not finished and not args.plot:
        raise runs.Mistake("none of these runs has results yet. --plot draws the curves of unfinished runs")
    comparability.say_differences(methods if args.plot else finished)
    if args.plot:
        curves.save_figure(methods, args)
    if finished:
        # A renamed row still answers to its old name.
        args.reference = [_find_row(finished, new_names.get(row, row), "--reference") for row in args.reference]
        if args.baseline:
            args.baseline = _find_row(finished, new_names.get(args.baseline, args.baseline), "--baseline")
        formats.PRINTERS[args.format](table.make_table(finished, args), finished, args)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {runs.visible(message)}\n")  # argparse's own messages quote the arguments too.


def _width(text: str) -> float:
    if text in curves.WIDTHS:
        return curves.WIDTHS[text]
    if text.replace(".", "", 1).isdecimal() and 2 <= float(text) <= 30:
        return float(text)
    raise argparse.ArgumentTypeError(f"expected column, page, or inches from 2 to 30, found {text!r}")


def _steps(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of steps, found {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's folder")
    add("--metric", nargs="+", default=[], help="metrics in results.json (default: the runs' main one)")
    add("--rename", nargs=2, action="append", default=[], metavar=("ROW", "NAME"), help="rename a row; repeatable")

    add = parser.add_argument_group("the table").add_argument
    add("--format", choices=formats.PRINTERS, default="markdown", help="(default: markdown)")
    add("--splits", nargs="+", metavar="NAME", help="the sets to show (default: the test sets, or with none, dev)")
    add("--by", choices=table.GROUP_FIELDS, help="add a column for each such group (default: none)")
    add("--baseline", metavar="ROW", help="a row or its folder, to test each other row against (default: none)")
    add("--reference", nargs="+", metavar="ROW", default=[], help="rows that can't win, like a teacher (default: none)")
    add("--digits", type=int, choices=range(10), metavar="N", default=2, help="decimal places (default: 2)")

    add = parser.add_argument_group("the figure").add_argument
    add("--plot", metavar="FILE", help="draw loss, dev metric and exposure bias: .png, .svg or .pdf (default: none)")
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
    except (runs.Mistake, OSError) as mistake:
        parser.error(str(mistake))


if __name__ == "__main__":
    main()
