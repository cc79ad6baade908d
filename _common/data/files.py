"""From the bytes of a file to rows of named fields."""

from __future__ import annotations

import csv
import glob
import gzip
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import datasets

from ..aliases import Row
from ..args import Args, DataArgs
from ..disk import sha256
from ..errors import Mistake, blame
from ..fields import template_fields
from .layouts import ANSWER_FIELDS

_SUFFIXES = (*(kind + gz for kind in (".jsonl", ".json", ".csv", ".tsv") for gz in ("", ".gz")), ".parquet")


_MAX_ROW_CHARACTERS = 4_000_000


_HEADER_NAMES = {*ANSWER_FIELDS, *chain(*ANSWER_FIELDS.values()), "messages", "text", "query", "document", "pos"}


def find_files(source: str) -> list[str]:
    """The files that a path, folder or glob stands for. Any other name is left for the Hub."""
    if Path(source).is_file():
        return [source]
    found = Path(source).iterdir() if Path(source).is_dir() else glob.glob(source, recursive=True)
    if files := sorted(str(path) for path in found if str(path).lower().endswith(_SUFFIXES)):
        return files
    if Path(source).exists() or source.lower().endswith(_SUFFIXES) or not re.fullmatch(r"\w[\w:.-]*/?[\w:.-]*", source):
        raise Mistake(f"{source}: no such data file. Give a path to files ending in {', '.join(_SUFFIXES)}")
    return [source]


def all_files(sources: Iterable[str]) -> list[str]:
    return list(chain.from_iterable(map(find_files, sources)))


def name_tests(args: DataArgs) -> dict[str, str]:
    """Each file of --test under its name in the results: its stem, or where that is taken, its folder and stem."""
    files = list(dict.fromkeys(all_files(args.test)))
    paths = [os.path.abspath(file) for file in files]
    stems = [Path(re.sub(r"(?i)\.(jsonl?|[ct]sv|parquet)(\.gz)?$", "", path)) for path in paths]
    taken = [stem.name for stem in stems]
    if args.dev and os.path.abspath(args.dev) not in paths:
        taken.append("dev")

    names = []
    for stem in stems:
        if taken.count(stem.name) > 1:
            names.append(f"{stem.parent.name}_{stem.name}")
        else:
            names.append(stem.name)
    if len(set(names)) < len(names):
        raise Mistake(f"--test: two files would share a name in the results, among {names}; rename one")
    return dict(zip(names, files, strict=True))


def fingerprint_files(sources: Iterable[str]) -> str | None:
    """A hash of the files' bytes and kinds, wherever they lie. None if a source is a Hub name."""
    digest = hashlib.sha256()
    for file in all_files(sources):
        if not Path(file).is_file():
            return None
        kind = [suffix for suffix in _SUFFIXES if file.lower().endswith(suffix)]
        with blame(file, OSError):
            digest.update(f"{kind} {sha256(file)}".encode())
    return digest.hexdigest()


def fingerprint_sources(args: Args) -> str | None:
    """A hash of the bytes and result names of --train, --dev and --test. None if any is a Hub name."""
    hashes = {}
    if args.steps != 0:  # Scoring alone reads no --train.
        hashes["--train"] = fingerprint_files(args.train)
    if args.dev:
        hashes["--dev"] = fingerprint_files([args.dev])
    for name, file in name_tests(args).items():
        hashes[f"--test {name}"] = fingerprint_files([file])
    if None in hashes.values():
        return None
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, _MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > _MAX_ROW_CHARACTERS:
            raise Mistake(f"line {number} is over the limit of {_MAX_ROW_CHARACTERS:,} characters a row; split it")
        yield line


def _read_json(file: TextIO) -> Iterator[tuple[str, Any]]:
    parse = partial(json.loads, parse_int=str, parse_float=str, parse_constant=lambda _: None)  # 1.50 stays "1.50"
    start = file.read(4096).lstrip()
    file.seek(0)
    if start.startswith("["):  # one array, whatever the file is called
        yield from ((f"row {n}", row) for n, row in enumerate(parse(file.read()), 1))
        return
    for number, line in enumerate(_lines(file), 1):
        try:
            row = parse(line) if line.strip() else {}
        except json.JSONDecodeError as error:
            advice = "give one object a line, or one array of objects"
            raise Mistake(f"line {number} is not JSON ({error.msg}, column {error.colno}); {advice}") from None
        lengths = {len(x) if isinstance(x, list) else 0 for x in row.values()} if isinstance(row, dict) else {0}
        if number == 1 and len(lengths) == 1 and max(lengths) > 1 and row.keys() & ANSWER_FIELDS:
            raise Mistake("line 1 seems to hold whole columns; give one object for each row")
        yield f"line {number}", row


def _read_table(file: TextIO, separators: str, known: set[str]) -> Iterator[tuple[str, Any]]:
    """CSV or TSV. The header and the separator are those that give the most field names that we know."""
    csv.field_size_limit(_MAX_ROW_CHARACTERS)
    lines = _lines(file)
    top = list(islice(lines, 30))

    def names(place: int, separator: str) -> list[str]:
        return [cell.strip().lower() for cell in next(csv.reader([top[place]], delimiter=separator))]

    guesses = [(place, separator) for place, line in enumerate(top) if line.strip() for separator in separators]
    if not guesses:
        return
    first, separator = max(guesses, key=lambda guess: len(known & set(names(*guess))))
    header = names(first, separator)
    if not known & set(header):
        raise Mistake(f"no header names a field that we know; found {top[first].strip()[:200]!r}. See --columns")
    if len(set(named := list(filter(None, header)))) < len(named):
        raise Mistake(f"the header has a field twice: {header}; rename one")
    spaced = top[first].count(separator + " ") == len(header) - 1 > 0  # typed as `prompt, completion`
    reader = csv.reader(chain(top[first + 1 :], lines), delimiter=separator, strict=True, skipinitialspace=spaced)
    while True:
        where = f"line {first + reader.line_num + 2}"
        with blame(f"{where} has a stray or unclosed quote, or a huge cell", csv.Error):
            cells = next(reader, None)
        if cells is None:
            return
        if not "".join(cells).strip() or [cell.strip().lower() for cell in cells] == header:
            continue
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise Mistake(f"{where} has {len(cells)} cells, the header {len(header)}; quote cells with {separator!r}")
        if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise Mistake(f"{where} opens a quote that swallows the next rows; close it, or save as JSON Lines")
        yield where, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _read_source(source: str, known: set[str], split: str) -> Iterator[tuple[str, Any]]:
    """Text files are read here, because `datasets` would retype them: NA to None, 007 to 7."""
    name = source.lower().removesuffix(".gz")
    if not Path(source).is_file():
        name, *parts = source.split(":")
        if parts and (len(parts) > 1 or parts[-1].startswith(("train", "valid", "dev", "test"))):
            split = parts.pop()
        with blame("not a file or folder, nor a data set that the Hub could give", Exception):
            table = datasets.load_dataset(name, *parts, split=split)
        yield from ((f"row {n}", row) for n, row in enumerate(table, 1))
    elif name.endswith(".parquet"):
        table = datasets.IterableDataset.from_parquet(glob.escape(source))
        yield from ((f"row {n}", row) for n, row in enumerate(table, 1))
    elif name.endswith(_SUFFIXES):
        with (gzip.open if source.lower().endswith(".gz") else open)(source, "rt", encoding="utf-8-sig") as file:
            separators = "\t,;|" if name.endswith(".tsv") else ",;\t|"
            yield from _read_table(file, separators, known) if name.endswith("sv") else _read_json(file)
    else:
        raise Mistake(f"unknown kind of file. Its name must end in one of {', '.join(_SUFFIXES)}")


def _tidy_row(found: Any, renamed: dict[str, str]) -> Row:
    if not isinstance(found, dict):
        raise Mistake("this is not an object with named fields; see examples/prepare.py")
    row = {name.strip().lower(): value for name, value in found.items()}
    if len(row) < len(found):
        raise Mistake(f"a field stands twice among {list(found)}; rename one")
    if sum(len(str(value)) for value in row.values()) > _MAX_ROW_CHARACTERS:
        raise Mistake(f"this is over the limit of {_MAX_ROW_CHARACTERS:,} characters a row; split it")
    kept = {name: value for name, value in row.items() if name not in renamed}
    return kept | {new: row[old] for old, new in renamed.items() if old in row}


def read_rows(sources: Iterable[str], args: DataArgs, split: str = "train") -> Iterator[tuple[str, Row]]:
    """Each row that isn't blank, with lower-case field names, and where it stands."""
    renamed = {old.strip(): new.strip() for new, old in (pair.lower().split("=", 1) for pair in args.columns)}
    known = {*_HEADER_NAMES, *renamed, *template_fields(args.template), *template_fields(args.target)}
    for source in chain.from_iterable(map(find_files, sources)):
        with blame(source, OSError, EOFError, ValueError, RecursionError, csv.Error, zlib.error):
            try:
                for where, found in _read_source(source, known, split):
                    with blame(where):
                        row = _tidy_row(found, renamed)
                    if any(value is not None and str(value).strip() for value in row.values()):
                        yield f"{source}, {where}", row
            except UnicodeDecodeError:
                raise Mistake("this is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8')") from None
