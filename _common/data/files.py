"""From the sources that the flags name to rows of named fields."""

from __future__ import annotations

import csv
import glob
import gzip
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import datasets

from ..aliases import Row
from ..args import Args, DataArgs
from ..disk import sha256
from ..errors import Mistake, blame
from ..fields import template_fields
from ..ranks import warn
from .formats import MAX_ROW_CHARACTERS, TOO_LONG, read_json, read_table
from .layouts import ANSWER_FIELDS

_TEXT_SUFFIXES = (".jsonl", ".jsonl.gz", ".json", ".json.gz", ".csv", ".csv.gz", ".tsv", ".tsv.gz")
_SUFFIXES = (*_TEXT_SUFFIXES, ".parquet")
_HUB_NAME = r"\w[\w:.-]*/?[\w:.-]*"
_HEADER_NAMES = {*ANSWER_FIELDS, *chain(*ANSWER_FIELDS.values()), "messages", "text", "query", "document", "pos"}
_MAX_DEPTH = 100  # of lists and objects in a row; the code that walks them recurses

# --- Finding the files ---


def find_files(source: str) -> list[str]:
    """The files that a path, folder or glob stands for. Any other name is left for the Hub."""
    path = Path(source)
    with blame(source, OSError):
        if path.is_file():
            return [source]
        found = map(str, path.iterdir()) if path.is_dir() else glob.glob(source, recursive=True)
        files = sorted(name for name in found if name.lower().endswith(_SUFFIXES))
    if files:
        return files
    if path.exists() or source.lower().endswith(_SUFFIXES) or not re.fullmatch(_HUB_NAME, source):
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


# --- Reading them ---


def refuse_in_new_runs(problem: str, args: DataArgs) -> None:
    """For what runs of format 1 passed over: they must still resume, so they only get a warning."""
    if args.row_format != 1:
        raise Mistake(problem)
    warn(f"{problem}. This run goes on as it began")


def _read_hub(source: str, split: str) -> Iterable[Any]:
    """The data set `name[:config][:split]`."""
    name, *parts = source.split(":")
    if len(parts) > 1 or (parts and parts[0].startswith(("train", "valid", "dev", "test"))):
        split = parts.pop()
    with blame("not a file or folder, nor a data set that the Hub could give", Exception):
        return datasets.load_dataset(name, *parts, split=split)


def _read_text(source: str, known: set[str], complain: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
    name = source.lower()
    open_file: Any = gzip.open if name.endswith(".gz") else open
    name = name.removesuffix(".gz")
    try:
        with open_file(source, "rt", encoding="utf-8-sig") as file:
            if name.endswith(".csv"):
                yield from read_table(file, ",;\t|", known)
            elif name.endswith(".tsv"):
                yield from read_table(file, "\t,;|", known)
            else:
                yield from read_json(file, complain)
    except UnicodeDecodeError:
        raise Mistake("this is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8')") from None


def _numbered(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    with blame("can't read a row", Exception):  # A damaged file or an image's missing decoder may raise anything.
        for number, row in enumerate(rows, 1):
            yield f"row {number}", row


def _read_source(source: str, args: DataArgs, split: str) -> Iterator[tuple[str, Any]]:
    if not Path(source).is_file():
        return _numbered(_read_hub(source, split))
    if source.lower().endswith(".parquet"):
        with blame("can't read it as Parquet", Exception):
            return _numbered(datasets.IterableDataset.from_parquet(glob.escape(source)))
    if not source.lower().endswith(_TEXT_SUFFIXES):
        raise Mistake(f"unknown kind of file. Its name must end in one of {', '.join(_SUFFIXES)}")
    known = {*_HEADER_NAMES, *renames(args), *template_fields(args.template), *template_fields(args.target)}
    complain = cache(partial(refuse_in_new_runs, args=args))  # so that each warning comes once
    return _read_text(source, known, complain)


def _characters(values: Iterable[Any], depth: int = 0) -> int:
    """Of all the text in some values, however they are nested."""
    if depth > _MAX_DEPTH:
        raise Mistake(f"this is nested too deep, over {_MAX_DEPTH} levels; flatten it")
    total = 0
    for value in values:
        if isinstance(value, str):
            total += len(value)
        elif isinstance(value, dict):
            total += _characters(value.values(), depth + 1)
        elif isinstance(value, list):
            total += _characters(value, depth + 1)
    return total


def _tidy_row(found: Any) -> Row:
    if not isinstance(found, dict):
        raise Mistake("this is not an object with named fields; see examples/prepare.py")
    row = {name.strip().lower(): value for name, value in found.items()}
    if len(row) < len(found):
        raise Mistake(f"a field stands twice among {list(found)}; rename one")
    if _characters(row.values()) > MAX_ROW_CHARACTERS:
        raise Mistake(f"this {TOO_LONG}")
    return row


def _is_blank(row: Row) -> bool:
    return not any(value is not None and str(value).strip() for value in row.values())


def rows_as_named(sources: Iterable[str], args: DataArgs, split: str) -> Iterator[tuple[str, Row]]:
    """As `read_rows`, but before --columns renames anything."""
    for source in all_files(sources):
        with blame(source, OSError, EOFError, ValueError, csv.Error, zlib.error):
            for where, found in _read_source(source, args, split):
                try:  # `blame` is slow for a million rows.
                    row = _tidy_row(found)
                except Mistake as mistake:
                    raise Mistake(f"{where}: {mistake}") from None
                if not _is_blank(row):
                    yield f"{source}, {where}", row


def renames(args: DataArgs) -> dict[str, str]:
    """--columns, from each old name to its new one."""
    new_names = {}
    for pair in args.columns:
        new, old = pair.lower().split("=", 1)
        new_names[old.strip()] = new.strip()
    return new_names


def _renamed(row: Row, new_names: dict[str, str]) -> Row:
    kept = {name: value for name, value in row.items() if name not in new_names}
    moved = {new: row[old] for old, new in new_names.items() if old in row}
    return kept | moved


def read_rows(sources: Iterable[str], args: DataArgs, split: str = "train") -> Iterator[tuple[str, Row]]:
    """Each row that isn't blank, with lower-case field names, and where it stands."""
    new_names = renames(args)
    for where, row in rows_as_named(sources, args, split):
        if new_names:
            row = _renamed(row, new_names)
        yield where, row
