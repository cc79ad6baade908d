"""From the sources that the flags name to rows of named fields: JSON, CSV, Parquet and the Hub.

JSON and CSV are parsed here and not by `datasets`, which would retype the text: NA to None, and 007 to 7.
"""

import csv
import glob
import gzip
import hashlib
import json
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import datasets

from ..disk import sha256
from ..distributed import warn_once
from ..errors import Mistake, blame
from ..flags import DataArgs
from ..format_strings import parsed_cell, template_fields
from ..types import Cell, Numeral, Row
from .layouts import ANSWER_FIELDS
from .messages import MAX_DEPTH, MAX_JSON_CHARACTERS, MAX_ROW_CHARACTERS, without_repeats

Rows = Iterator[tuple[str, Any]]  # each with its line or row number, for messages

_SUFFIX = re.compile(r"\.(?:(jsonl|ndjson|json|csv|tsv)(\.gz)?|parquet)$", re.IGNORECASE)
_KINDS = ".jsonl, .ndjson, .json, .csv or .tsv, with or without .gz, or .parquet"
_SPLIT_WORDS = {"train": "train(ing)?", "validation": "dev|val|valid|validation", "test": "test(ing)?|eval(uation)?"}
_KNOWN_FIELDS = {*ANSWER_FIELDS, *chain(*ANSWER_FIELDS.values()), "messages", "conversations", "text"}
_KNOWN_FIELDS |= {"query", "document", "pos", "neg"}
_LISTS = {"pos", "neg", "pos_scores", "neg_scores"}  # of ranking
_TOO_LONG = f"is over the limit of {MAX_ROW_CHARACTERS:,} characters a row; split it"


def read_rows(sources: Iterable[str], args: DataArgs, split: str = "train") -> Iterator[tuple[str, Row]]:
    """Each row that isn't blank, with lower-case field names, after its file and line for error messages."""
    new_names = renames(args)
    for source in all_files(sources, split):
        with blame(source, OSError, EOFError, ValueError, csv.Error, zlib.error):
            for where, found in _read_source(source, args, split):
                try:  # `blame` is slow for a million rows.
                    row = _tidy_row(found, new_names)
                except Mistake as mistake:
                    raise Mistake(f"{where}: {mistake}") from None
                if args.parse_cells:
                    row = {name: parsed_cell(value, takes_json=False) for name, value in row.items()}
                if any(value is not None and str(value).strip() for value in row.values()):
                    yield f"{source}, {where}", row


def renames(args: DataArgs) -> dict[str, str]:
    """--columns, from each old name to its new one."""
    new_names: dict[str, str] = {}
    for pair in args.columns:
        new, old = map(str.strip, pair.lower().split("=", 1))
        if new_names.setdefault(old, new) != new:
            raise Mistake(f"--columns {' '.join(args.columns)} renames a field twice; see --template")
    return new_names


def _tidy_row(found: Any, new_names: dict[str, str]) -> Row:
    if not isinstance(found, dict):
        raise Mistake("this is not an object with named fields; see examples/prepare.py")
    row = {name.strip().lower(): value for name, value in found.items()}
    if len(row) < len(found):
        raise Mistake(f"a field stands twice among {list(found)}; rename one")
    if characters(row.values()) > MAX_ROW_CHARACTERS:
        raise Mistake(f"this {_TOO_LONG}")
    moved = [(new, row.pop(old)) for old, new in new_names.items() if old in row]
    if len(dict(moved)) < len(moved):
        raise Mistake("--columns gives two fields one name; join them with --template")
    row |= dict(moved)
    return row | {name: parsed_cell(row[name]) for name in row.keys() & _LISTS}


def characters(values: Iterable[Any], depth: int = 0) -> int:
    """The total length of the text in some values, however they are nested."""
    if depth > MAX_DEPTH:
        raise Mistake(f"this is nested too deep, over {MAX_DEPTH} levels; flatten it")
    total = 0
    for value in values:
        if isinstance(value, str):
            total += len(value)
        elif isinstance(value, dict):
            total += characters(value.values(), depth + 1)
        elif isinstance(value, list):
            total += characters(value, depth + 1)
    return total


# --- Finding the files ---


def all_files(sources: Iterable[str], split: str = "train") -> list[str]:
    """The files that paths, folders and globs stand for. The name or the root folder of a data set stays as it is."""
    return [file for source in sources for file in _find_files(source, split)]


def _find_files(source: str, split: str) -> list[str]:
    path = Path(source)
    with blame(source, OSError):
        if path.is_file() or _was_saved_to_disk(source):
            return [source]
        found = map(str, path.iterdir()) if path.is_dir() else glob.glob(source, recursive=True)
        files = sorted(name for name in found if _SUFFIX.search(name) and not name.endswith("dataset_infos.json"))
        is_data_set = Path(source.partition(":")[0]).is_dir() or re.fullmatch(r"\w[\w.-]*/?[\w.-]*(:.+)?", source)
    if files:
        return _files_of_split(source, files, split) if path.is_dir() else files
    if _SUFFIX.search(source) or not is_data_set:
        raise Mistake(f"{source}: no such data file. Give a path to files ending in {_KINDS}")
    return [source]


def _files_of_split(folder: str, files: list[str], split: str) -> list[str]:
    """A downloaded data set has all its splits in one folder. Leave out the files that are named for another."""
    named = {}
    for name, words in _SPLIT_WORDS.items():
        named[name] = {file for file in files if re.search(f"(?<![a-z])({words})(?![a-z])", Path(file).name.lower())}
    others = set().union(*named.values()) - named[split]
    if others.issuperset(files):
        raise Mistake(f"{folder}: its files are all named for other splits than {split}. Give the files, or a glob")
    return [file for file in files if file not in others]


def _was_saved_to_disk(source: str) -> bool:
    return any(Path(source, name).exists() for name in ("dataset_dict.json", "dataset_info.json"))


def name_tests(args: DataArgs) -> dict[str, str]:
    """Each file of --test under its name in the results: its stem, or where that is taken, its folder and stem."""
    files = list(dict.fromkeys(all_files(args.test, "test")))
    paths = [os.path.abspath(file) for file in files]
    stems = [Path(_SUFFIX.sub("", path)) for path in paths]
    taken = Counter(stem.name for stem in stems)
    has_dev = args.dev or (args.train and getattr(args, "eval_every", None) != 0)
    taken.update(["scorecard", *["dev"] * bool(has_dev)])  # The results have these already.
    names = [f"{stem.parent.name}_{stem.name}" if taken[stem.name] > 1 else stem.name for stem in stems]
    if len(set(names)) < len(names):
        raise Mistake(f"--test: two files would share a name in the results, among {names}; rename one")
    return dict(zip(names, files, strict=True))


def fingerprint_files(files: Iterable[str]) -> str | None:
    """A hash of the files' bytes and kinds, wherever they lie. None if one is the name of a data set."""
    digest = hashlib.sha256()
    for file in files:
        if not Path(file).is_file():
            return None
        kind = [found[0] for found in _SUFFIX.finditer(file.lower())]
        with blame(file, OSError):
            digest.update(f"{kind} {sha256(file)}".encode())
    return digest.hexdigest()


@contextmanager
def unchanged(files: list[str]) -> Iterator[None]:
    """Refuse files that are written to meanwhile, since two readings of them would then be of different rows."""

    def stamps() -> list[tuple[int, int]]:
        return [(found.st_mtime_ns, found.st_size) for found in map(os.stat, filter(os.path.isfile, files))]

    before = stamps()
    try:
        yield
    finally:
        if stamps() != before:
            raise Mistake(f"{' or '.join(files[:5])} changed while it was being read. Run this again once it is whole")


def _read_source(source: str, args: DataArgs, split: str) -> Rows:
    if Path(source).is_file():
        yield from _read_file(source, source, args)
        return
    with blame("not a file, nor a data set that a folder or the Hub could give", Exception):
        yield from _read_data_set(source, args, split)


def _read_file(path: str, name: str, args: DataArgs) -> Rows:
    """The suffix of `name` says what kind of file it is."""
    suffix = _SUFFIX.search(name.lower())
    if not suffix:
        raise Mistake(f"unknown kind of file. Its name must end in {_KINDS}")
    kind, is_zipped = suffix.groups()
    if not kind:
        with blame("can't read it as Parquet", Exception):
            yield from _read_arrow(datasets.IterableDataset.from_parquet(glob.escape(path)), args)
        return
    known = {*_KNOWN_FIELDS, *renames(args), *template_fields(args.template), *template_fields(args.target)}
    open_file: Any = gzip.open if is_zipped else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as file:
            if kind in ("csv", "tsv"):
                yield from _read_table(file, ",;\t|" if kind == "csv" else "\t,;|", known)
            else:
                yield from _read_json(file, kind, known)
    except UnicodeDecodeError:
        raise Mistake("this is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8')") from None


# --- Parquet, and data sets ---


def _read_data_set(source: str, args: DataArgs, split: str) -> Rows:
    """`name[:config][:split]`, where the split may be sliced as `datasets` allows: train[:10%]."""
    name, *parts = re.split(r":(?![^\[]*\])", source)
    if _was_saved_to_disk(name):
        if Path(name, "dataset_dict.json").exists():  # Each split has a folder.
            name = os.path.join(name, ":".join(parts) or split)
        yield from _read_arrow(datasets.load_from_disk(name), args)
        return
    config = parts.pop(0) if parts and parts[0] in datasets.get_dataset_config_names(name) else None
    split = parts.pop() if parts else split
    if parts:
        raise Mistake(f"it has no config {parts[0]}")
    files = _data_files(name, config)
    for piece in split.split("+"):
        wanted = piece.partition("[")[0]
        if wanted not in files:
            raise Mistake(f"it has no split {wanted}, only {', '.join(files)}")
        if not all(map(_SUFFIX.search, files[wanted])):
            yield from _read_arrow(datasets.load_dataset(name, config, split=piece), args)
            continue
        read = partial(_read_downloads, files[wanted], args)
        start = stop = None
        if piece != wanted:
            (bounds,) = datasets.ReadInstruction.from_spec(piece).to_absolute({wanted: sum(1 for _ in read())})
            start, stop = bounds.from_, bounds.to
        yield from islice(read(), start, stop)


@cache
def _data_files(name: str, config: str | None) -> dict[str, list[str]]:
    """The addresses of each split's files. Nothing large is fetched yet."""
    files = datasets.load_dataset_builder(name, config).config.data_files
    return {str(split): list(addresses) for split, addresses in files.items()}


def _read_downloads(addresses: list[str], args: DataArgs) -> Rows:
    for address in addresses:
        for where, row in _read_file(datasets.DownloadManager().download(address), address, args):
            yield f"{Path(address).name}, {where}", row


def _read_arrow(table: Any, args: DataArgs) -> Rows:
    """Rows as JSON would have them. A class gets its name, unless --labels gives one or it grades a document."""
    classes = {}
    for name, feature in dict(table.features).items():
        if isinstance(feature, datasets.Image | datasets.Audio | datasets.Video | datasets.Pdf):
            warn_once(f"the column {name!r} is left out, since only text is read")
            table = table.cast_column(name, replace(feature, decode=False)).remove_columns(name)
        elif isinstance(feature, datasets.ClassLabel):
            keeps_index = args.labels or "query" in table.features
            classes[name] = {index: index if keeps_index else word for index, word in enumerate(feature.names)}
    for number, row in enumerate(table, 1):
        row |= {name: words.get(row[name]) for name, words in classes.items()}  # A hidden label is -1.
        yield f"row {number}", {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any object in its column has, and pandas writes NaN for nothing."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return None if isinstance(value, float) and math.isnan(value) else value


# --- JSON ---

_DECODER = json.JSONDecoder(
    parse_int=Numeral,
    parse_float=Numeral,
    parse_constant=lambda _: None,  # NaN is how pandas writes an empty cell.
    object_pairs_hook=without_repeats,
)


def _lines(file: TextIO) -> Iterator[str]:
    longest = 12 * MAX_ROW_CHARACTERS  # JSON may spell a character in twelve.
    for number, line in enumerate(iter(partial(file.readline, longest + 1), ""), 1):
        if len(line) > longest:
            raise Mistake(f"line {number} {_TOO_LONG}")
        yield line


def _decode(text: str, where: str, line: int = 1) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20].strip()
        problem = f"line {line + error.lineno - 1} is not JSON ({error.msg}, near {near!r})"
        raise Mistake(f"{problem}; give one object a line, or one array of objects") from None
    except RecursionError:
        raise Mistake(f"{where} is nested too deep; flatten it") from None
    except Mistake as mistake:
        raise Mistake(f"{where}: {mistake}") from None


def _read_json(file: TextIO, kind: str, known: set[str]) -> Rows:
    """One object a line, or one document that holds the rows, whatever the file is called."""
    start = file.read(MAX_ROW_CHARACTERS).lstrip()
    file.seek(0)
    if start.startswith("[") or (start and kind == "json" and not re.match(r"\{.*\}[ \t]*\n\s*\ufeff?\{", start)):
        text = file.read(MAX_JSON_CHARACTERS + 1)
        if len(text) > MAX_JSON_CHARACTERS:
            raise Mistake(f"one JSON document may have {MAX_JSON_CHARACTERS:,} characters; save it as JSON Lines")
        for number, row in enumerate(_rows_in(_decode(text, "a row"), known), 1):
            yield f"row {number}", row
        return
    for number, line in enumerate(_lines(file), 1):
        line = line.removeprefix("\ufeff")  # where files were joined
        if line.strip():
            yield f"line {number}", _decode(line, f"line {number}", number)


def _rows_in(document: Any, known: set[str]) -> list[Any]:
    """An array; an object around one, such as {"data": [...]}; what pandas' to_json() writes; or a single row."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if values and all(isinstance(cells, dict) and all(map(str.isdecimal, cells)) for cells in values):
        return [{name: cells.get(index) for name, cells in document.items()} for index in values[0]]
    tables = [name for name, value in document.items() if isinstance(value, list) and value and type(value[0]) is dict]
    if len(tables) == 1 and known.isdisjoint(map(str.lower, document)):
        return document[tables[0]]
    if len(tables) > 1 and known.isdisjoint(map(str.lower, tables)):
        raise Mistake(f"it holds several lists of rows, {tables}; give a file for each, or see examples/prepare.py")
    if not tables and len(values) > 1 and all(isinstance(value, list) for value in values):
        raise Mistake("it seems to hold whole columns; give one object for each row")
    return [document]


# --- CSV and TSV ---


def _names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip().lower() for cell in cells]


def _can_be_header(names: list[str], below: list[str], separator: str) -> bool:
    """A title may have a word that we know, but not a name for each of the next row's cells."""
    if set(names) < set(_names(re.split("[,;\t|]", next(filter(str.strip, below), "")))):
        return False
    with suppress(csv.Error):
        cells = next((cells for cells in csv.reader(below, delimiter=separator) if "".join(cells).strip()), [])
        filled = [place for place, cell in enumerate(cells) if cell.strip()]
        return max(filled, default=0) < len(names) and sum(map(bool, names)) >= min(2, len(filled))
    return True


def _find_header(top: list[str], separators: str, known: set[str]) -> tuple[int, str, list[str]]:
    """The place of the first line that can be the header, the separator that gives most known names, and the names."""
    candidates = []
    for place, line in enumerate(top):
        splits = {separator: _names(next(csv.reader([line], delimiter=separator), [])) for separator in separators}
        separator = max(splits, key=lambda separator: len(known.intersection(splits[separator])))
        if known.intersection(splits[separator]):
            candidates.append((place, separator, splits[separator]))
    if not candidates:
        first = next(filter(None, map(str.strip, top)))
        raise Mistake(f"no header names a field that we know; found {first[:200]!r}. See --columns")
    fitting = (line for line in candidates if _can_be_header(line[2], top[line[0] + 1 :], line[1]))
    best = _, _, header = next(fitting, candidates[0])
    named = list(filter(None, header))
    if len(set(named)) < len(named):
        raise Mistake(f"the header has a field twice: {header}; rename one")
    return best


def _quotes_are_text(lines: Iterable[str]) -> bool:
    """Many programs write TSV with no quoting. That shows where a quote that begins a cell doesn't end it."""
    with suppress(csv.Error):
        rows = csv.reader(lines, delimiter="\t", strict=True)
        return any("\t" in cell and "\n" in cell for cells in rows for cell in cells)
    return True


def _read_table(file: TextIO, separators: str, known: set[str]) -> Rows:
    """CSV or TSV, by whichever of `separators` fits. `known` are the names that show which line is the header."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = list(islice(_lines(file), 30))
    if not "".join(top).strip():
        if any(map(str.strip, _lines(file))):
            raise Mistake("the header must be among the first 30 lines, and they are empty")
        return
    place, separator, header = _find_header(top, separators, known)

    def body() -> Iterator[str]:
        file.seek(0)
        return islice(_lines(file), place + 1, None)

    spaced = top[place].count(separator + " ") == len(header) - 1 > 0  # typed as `prompt, completion`
    quote = None if separator == "\t" and _quotes_are_text(body()) else '"'
    reader = csv.reader(body(), delimiter=separator, quotechar=quote, strict=True, skipinitialspace=spaced)
    while True:
        where = f"line {place + reader.line_num + 2}"
        with blame(f"{where} has a stray or unclosed quote, or a huge cell", csv.Error):
            cells = next(reader, None)
        if cells is None:
            return
        if not "".join(cells).strip() or _names(cells) == header:
            continue
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            problem = f"{where} has {len(cells)} cells, the header {len(header)}, and starts {cells[0][:40]!r}"
            raise Mistake(f"{problem}; quote cells with {separator!r}")
        row = {name: Cell(cell) for name, cell in zip(header, cells, strict=False) if name}
        for name in known.intersection(row):
            if re.match(r"\['[^']*'\s+'", row[name]):  # as numpy prints a list, which it may also shorten
                raise Mistake(f"{where}: can't tell whether {name!r} holds lists or text; save it as JSON Lines")
        yield where, row
