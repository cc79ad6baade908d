"""Turn data sets with a nested layout of their own into the flat JSON Lines rows that the trainers read.

    python examples/prepare.py arc ARC-Easy-Train.jsonl --out data/arc/train.jsonl
    python examples/prepare.py super-ni tasks --splits splits/default --out data/super_ni

docs/prepare.md lists every set, its native layout and the rows that it becomes.
"""

import argparse
import io
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

if __package__ and not TYPE_CHECKING:
    from ._prepare import lengths, reading, sets, writing
    from ._prepare.super_ni import super_ni, tasks_by_split
else:
    sys.path.append(str(Path(__file__).resolve().parent))  # for a program that loads this file by its path
    from _prepare import lengths, reading, sets, writing
    from _prepare.super_ni import super_ni, tasks_by_split

Row = reading.Row
Records = reading.Records
Fits = lengths.Fits

# Each of these, and super_ni, is a subcommand, and may be imported from here.
self_instruct = sets.self_instruct
arc = sets.arc
piqa = sets.piqa
c3 = sets.c3
ccpm = sets.ccpm
math23k = sets.math23k
adgen = sets.adgen
kdconv = sets.kdconv
sogou_log = sets.sogou_log

_Converter = Callable[[Any], Iterable[Row | None]]


def _lines(convert: _Converter, files: dict[Path, Records]) -> writing.Lines:
    for path, records in files.items():
        empty = True
        for place, record in records:
            empty = False
            with reading.at(place):
                for row in convert(record):
                    yield None if row is None else writing.encode(row)
        if empty:
            raise reading.InputError(f"{path} holds no records")


def _label_files(args: argparse.Namespace) -> list[Path]:
    if not args.labels:
        return [path.parent / f"{path.stem}-labels.lst" for path in args.inputs]
    if len(args.labels) != len(args.inputs):
        counts = f"{len(args.labels)} files for {len(args.inputs)} inputs"
        raise reading.InputError(f"--labels names {counts}; give one for each")
    return args.labels


def _prepare_file(args: argparse.Namespace) -> None:
    convert = args.convert
    labels = []
    files = {}
    if convert is piqa:
        labels = _label_files(args)
        for path, labels_path in zip(args.inputs, labels, strict=True):
            files[path] = reading.read_labelled(path, labels_path)
    else:
        for path in args.inputs:
            files[path] = reading.read_records(path)
    if convert is sogou_log:
        fits = lengths.length_check(args.tokenizer, args.max_source_length)
        convert = partial(sogou_log, fits=fits)
    outputs = {args.out: _lines(convert, files)}
    writing.write(outputs, args.inputs + labels, args.overwrite)


def _prepare_super_ni(args: argparse.Namespace) -> None:
    splits = tasks_by_split(args.tasks, args.splits)
    fits = lengths.length_check(args.tokenizer, args.max_source_length)
    outputs = {}
    for split, paths in splits.items():
        outputs[args.out / f"{split}.jsonl"] = super_ni(paths, split, args, fits)
    inputs = list(args.tasks.glob("*.json"))
    inputs += args.splits.glob("*_tasks.txt")
    writing.write(outputs, inputs, args.overwrite)


# --- The command line ---


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, found {text!r}")
    return int(text)


def _add_length_flags(command: argparse.ArgumentParser, limit: int) -> None:
    add = command.add_argument
    add("--max-source-length", type=_count, default=limit, help=f"in tokens of --tokenizer ({limit})")
    add("--tokenizer", help="Hub name or folder; without one, words and marks count as tokens")


def _add_super_ni_flags(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=_prepare_super_ni)
    add = command.add_argument
    add("tasks", type=Path, metavar="TASKS_DIR", help="one JSON file per task")
    add("--splits", type=Path, required=True, help="folder with train_tasks.txt and test_tasks.txt")
    add("--out", type=Path, required=True, metavar="DIR", help="folder to write the splits into")
    add("--task-name", action="store_true", help="begin with the task's name")
    add("--definition", action=argparse.BooleanOptionalAction, default=True, help="show the definition (on)")
    add("--positives", type=_count, default=2, help="positive examples (2)")
    add("--negatives", type=_count, default=0, help="negative examples (0)")
    add("--explanations", action="store_true", help="explain each example")
    add("--mixed", action="store_true", help="instead of the last four, draw one of Tk-Instruct's encodings")
    add("--train-instances", type=_count, default=100, help="per task, to train on (100)")
    add("--eval-instances", type=_count, default=100, help="per task, to score (100)")
    add("--seed", type=int, default=0, help="picks training instances, references and encodings (0)")
    _add_length_flags(command, limit=1024)


def _add_file_flags(command: argparse.ArgumentParser, convert: object) -> None:
    command.set_defaults(run=_prepare_file, convert=convert)
    add = command.add_argument
    add("inputs", type=Path, nargs="+", metavar="INPUT", help="a JSON array or JSON Lines")
    add("--out", type=Path, required=True, metavar="FILE", help="JSON Lines file to write")
    if convert is piqa:
        add("--labels", type=Path, nargs="+", help="one file per input (NAME-labels.lst beside NAME.jsonl)")
    if convert is sogou_log:
        _add_length_flags(command, limit=150)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(metavar="SET", required=True)
    for convert in (super_ni, self_instruct, arc, piqa, c3, ccpm, math23k, adgen, kdconv, sogou_log):
        name = convert.__name__.replace("_", "-")
        about = convert.__doc__
        command = commands.add_parser(name, help=about, description=about)
        if convert is super_ni:
            _add_super_ni_flags(command)
        else:
            _add_file_flags(command, convert)
        command.add_argument("--overwrite", action="store_true", help="replace an output that has different content")
    return parser


def main(argv: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name may not fit the terminal's encoding.
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        args.run(args)
        return
    except reading.InputError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename or args.out}: {error.strerror}"
    parser.exit(2, f"error: {writing.visible(message)}\n")


if __name__ == "__main__":
    main()
