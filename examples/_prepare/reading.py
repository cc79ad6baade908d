"""From files to records, and from records to fields of a known type. Each complaint names its place."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Records = Iterator[tuple[str, Any]]  # each with its place, such as "dev.jsonl, line 3"


class InputError(Exception):
    """A mistake of the user's, which ends the run with one message and exit status 2."""


@contextmanager
def at(place: str) -> Iterator[None]:
    """Name the file and the line or record in any complaint about its content."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None
    except RecursionError:
        raise InputError(f"{place}: lists or objects are nested too deeply") from None


# --- Files ---


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; unpack or convert the file first") from None


def read_lines(path: Path) -> list[tuple[str, str]]:
    """(place, line) for each line that isn't blank."""
    lines = _read(path).split("\n")  # splitlines() would also split at U+2028, inside JSON strings.
    found = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            found.append((f"{path}, line {number}", line.strip()))
    return found


def _object(pairs: list[tuple[str, Any]]) -> Row:
    """A JSON object. Of two values for one key, the parser alone would keep the last and say nothing."""
    found: Row = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key!r:.60} is given twice, as {found[key]!r:.60} and {value!r:.60}; keep one")
        found[key] = value
    return found


def read_json(path: Path) -> Any:
    with at(str(path)):
        try:
            return json.loads(_read(path), object_pairs_hook=_object)
        except json.JSONDecodeError as error:  # Its message gives the line.
            raise ValueError(f"broken JSON: {error}") from None


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise ValueError(f"broken JSON at column {error.colno} ({error.msg})") from None


def read_records(path: Path) -> Records:
    """(place, record) for each record of a JSON array or of JSON Lines."""
    lines = read_lines(path)
    if not lines:
        return
    _, first_line = lines[0]
    if first_line.startswith("["):
        for number, record in enumerate(read_json(path), 1):
            yield f"{path}, record {number}", record
        return
    for place, line in lines:
        with at(place):
            record = _parse_line(line)
        yield place, record


def read_labelled(path: Path, labels_path: Path) -> Records:
    """The records of one file, each with a `label` of "0" or "1" from its line in the other."""
    records = list(read_records(path))
    labels = read_lines(labels_path)
    if len(records) != len(labels):
        raise InputError(f"{labels_path} has {len(labels)} labels, but {path} has {len(records)} records")
    for (place, record), (label_place, label) in zip(records, labels, strict=True):
        if label not in ("0", "1"):
            raise InputError(f"{label_place}: expected 0 or 1, found {label!r:.60}")
        if isinstance(record, dict):
            record["label"] = label
        yield place, record


# --- Fields ---


def get(record: Any, field: str, *kinds: type, default: Any = None) -> Any:
    """A field of one of these types, by default a string. Only a field with a default may be absent."""
    kinds = kinds or (str,)
    if type(record) is not dict:
        raise ValueError(f"expected an object with the field {field!r}, found {record!r:.60}")
    value = record.get(field)
    if value is None:
        value = default
    if value is None:
        raise ValueError(f"{field!r} is missing or null; the fields are {list(record)}")
    if type(value) not in kinds:
        wanted = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"{field!r} should be {wanted}, found {value!r:.60}")
    return value


def get_texts(record: Any, field: str, optional: bool = False) -> list[str]:
    """A field that holds a string or a list of strings, as a list."""
    default: list[str] | None = [] if optional else None
    value = get(record, field, str, list, default=default)
    if isinstance(value, str):
        return [value]
    all_strings = all(isinstance(text, str) for text in value)
    if not all_strings or not (value or optional):
        raise ValueError(f"{field!r} should hold one or more strings, found {value!r:.60}")
    return value
