"""JSON, JSON Lines, CSV and TSV, a row at a time. Each reader yields where a row stands, and the row.

They are read here because `datasets` would retype the text: NA to None, 007 to 7.
"""

import csv
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count, islice
from typing import Any, TextIO

from ..aliases import Numeral, Row
from ..errors import Mistake, blame
from .layouts import ANSWER_FIELDS

MAX_ROW_CHARACTERS = 4_000_000
TOO_LONG = f"is over the limit of {MAX_ROW_CHARACTERS:,} characters a row; split it"

_BLOCK = 2**16  # characters that are read at once from an array
_SPACES = re.compile(r"[ \t\r\n]*")


def _lines(file: TextIO) -> Iterator[str]:
    read_line = partial(file.readline, MAX_ROW_CHARACTERS + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise Mistake(f"line {number} {TOO_LONG}")
        yield line


# --- JSON ---


def _not_json(line: int, cause: str, text: str, place: int) -> Mistake:
    near = text[max(0, place - 20) : place + 20].strip()
    return Mistake(f"line {line} is not JSON ({cause}, near {near!r}); give one object a line, or one array of objects")


def _object(pairs: list[tuple[str, Any]], complain: Callable[[str], None]) -> Row:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if value != found[key]:
                complain(f"the key {key[:80]!r} is given twice in one object, and only the last would be read")
    return found


def read_json(file: TextIO, complain: Callable[[str], None]) -> Iterator[tuple[str, Any]]:
    """One array, or one object a line, whatever the file is called. `complain` is told of a key given twice."""
    decoder = json.JSONDecoder(
        parse_int=Numeral,
        parse_float=Numeral,
        parse_constant=lambda _: None,  # NaN is how pandas writes an empty cell.
        object_pairs_hook=partial(_object, complain=complain),
    )
    start = file.read(4096).lstrip()
    file.seek(0)
    if start.startswith("["):
        return _read_array(_Window(file), decoder)
    return _read_lines(file, decoder)


def _read_lines(file: TextIO, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(_lines(file), 1):
        line = line.removeprefix("\ufeff")  # where files were joined
        if not line.strip():
            continue
        try:
            row = decoder.decode(line)
        except json.JSONDecodeError as error:
            raise _not_json(number, error.msg, line, error.pos) from None
        except RecursionError:
            raise Mistake(f"line {number} is nested too deep; flatten it") from None
        except Mistake as mistake:
            raise Mistake(f"line {number}: {mistake}") from None
        if number == 1 and _holds_columns(row):
            raise Mistake("line 1 seems to hold whole columns; give one object for each row")
        yield f"line {number}", row


def _holds_columns(row: Any) -> bool:
    """Whether a prompt's field and all the others are lists of one length."""
    if not isinstance(row, dict) or not row.keys() & ANSWER_FIELDS:
        return False
    if not all(isinstance(value, list) for value in row.values()):
        return False
    lengths = set(map(len, row.values()))
    return len(lengths) == 1 and max(lengths) > 1


class _Window:
    """The part of a file that is being parsed, so that an array need not fit into memory."""

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.text = ""
        self.place = 0  # in the text
        self.lines_before = 0

    def extend(self) -> bool:
        """Drop what has been parsed, and at least double the rest. False at the file's end."""
        more = self.file.read(max(_BLOCK, len(self.text) - self.place))
        if more:
            self.lines_before += self.text.count("\n", 0, self.place)
            self.text = self.text[self.place :] + more
            self.place = 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is no space, or nothing at the file's end."""
        while True:
            self.place = _SPACES.match(self.text, self.place).end()  # type: ignore[union-attr]
            if self.place < len(self.text) or not self.extend():
                return self.text[self.place : self.place + 1]

    def take(self, mark: str) -> bool:
        """Pass over the mark, if it comes next."""
        comes_next = self.peek() == mark
        self.place += comes_next
        return comes_next

    def value(self, decoder: json.JSONDecoder) -> Any:
        self.peek()
        while True:
            try:
                value, self.place = decoder.raw_decode(self.text, self.place)
                return value
            except json.JSONDecodeError as error:  # The value is broken, or only goes on past the window.
                if len(self.text) - self.place > 6 * MAX_ROW_CHARACTERS:  # A character may be written as \u4eca.
                    raise self.not_json(f"{error.msg}, or the row {TOO_LONG}", error.pos) from None
                if not self.extend():
                    raise self.not_json(error.msg, error.pos) from None

    def not_json(self, cause: str, place: int) -> Mistake:
        line = self.lines_before + self.text.count("\n", 0, place) + 1
        return _not_json(line, cause, self.text, place)


def _read_array(window: _Window, decoder: json.JSONDecoder) -> Iterator[tuple[str, Any]]:
    window.take("[")
    for number in count(1):
        if window.take("]"):
            break
        try:
            if number > 1 and not window.take(","):
                raise window.not_json("Expecting ',' or ']'", window.place)
            row = window.value(decoder)
        except RecursionError:
            raise Mistake(f"row {number} is nested too deep; flatten it") from None
        except Mistake as mistake:
            raise Mistake(f"row {number}: {mistake}") from None
        yield f"row {number}", row
    if window.peek():
        raise window.not_json("more follows the array's end", window.place)


# --- CSV and TSV ---


def _names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").strip().lower() for cell in cells]


def _find_header(top: list[str], separators: str, known: set[str]) -> tuple[int, str, list[str]]:
    """The line and the separator that give the most field names that we know, and those names."""
    most, best = -1, (0, "", [""])
    for place, line in enumerate(top):
        if not line.strip():
            continue
        for separator in separators:
            header = _names(next(csv.reader([line], delimiter=separator)))
            recognised = len(known.intersection(header))
            if recognised > most:
                most, best = recognised, (place, separator, header)

    place, _, header = best
    if not most:
        raise Mistake(f"no header names a field that we know; found {top[place].strip()[:200]!r}. See --columns")
    named = list(filter(None, header))
    if len(set(named)) < len(named):
        raise Mistake(f"the header has a field twice: {header}; rename one")
    return best


def _check_cells(cells: list[str], header: list[str], separator: str, where: str) -> None:
    surplus = "".join(cells[len(header) :]).strip()
    if len(cells) < len(header) or surplus:
        problem = f"{where} has {len(cells)} cells, the header {len(header)}, and starts {cells[0][:40]!r}"
        raise Mistake(f"{problem}; quote cells with {separator!r}")
    if separator == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        raise Mistake(f"{where} opens a quote that swallows the next rows; close it, or save as JSON Lines")


def read_table(file: TextIO, separators: str, known: set[str]) -> Iterator[tuple[str, Any]]:
    """CSV or TSV, by whichever of `separators` fits. `known` are the names that show which line is the header."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _lines(file)
    top = list(islice(lines, 30))
    if not "".join(top).strip():
        if any(map(str.strip, lines)):
            raise Mistake("the header must be among the first 30 lines, and they are empty")
        return
    place, separator, header = _find_header(top, separators, known)
    spaced = top[place].count(separator + " ") == len(header) - 1 > 0  # typed as `prompt, completion`
    body = chain(top[place + 1 :], lines)
    reader = csv.reader(body, delimiter=separator, strict=True, skipinitialspace=spaced)

    while True:
        where = f"line {place + reader.line_num + 2}"
        with blame(f"{where} has a stray or unclosed quote, or a huge cell", csv.Error):
            cells = next(reader, None)
        if cells is None:
            return
        if not "".join(cells).strip() or _names(cells) == header:
            continue
        _check_cells(cells, header, separator, where)
        row = dict(zip(header, cells, strict=False))
        row.pop("", None)  # a column with no name, such as pandas' index
        yield where, row
