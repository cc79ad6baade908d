"""A split's examples are kept in the run's scratch folder, so that a restart need not tokenise again.

NAME-KEY.arrow holds them, and NAME-KEY.json, written last, their summary and a checksum of both. KEY is a hash of
all that shapes them. Where that can't be known, the file is NAME.once-RANDOM.arrow and serves one process.
"""

import hashlib
import inspect
import json
import pickle
import uuid
import weakref
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets

from ..aliases import Row
from ..args import Args, DataArgs
from ..disk import checksum, read_json, sha256, write_json
from ..flags import declared_flags
from .encoding import Encode
from .files import fingerprint_files
from .tokenising import Summary, is_pure, write_examples
from .tokens import Tokens

_LIBRARIES = ("transformers", "tokenizers", "datasets")

_open_tables: weakref.WeakValueDictionary[Path, datasets.Dataset] = weakref.WeakValueDictionary()


def open_table(path: Path) -> datasets.Dataset:
    """Map a file into memory. It isn't removed while the table is in use."""
    table = _open_tables.get(path.absolute())
    if table is None:
        table = datasets.Dataset.from_file(str(path))
        _open_tables[path.absolute()] = table
    return table


def examples_file(
    name: str, sources: Sequence[str], encode: Encode, args: DataArgs, scratch: Path
) -> tuple[Path, Summary]:
    """The file of a split's examples: one that is already there, or else a new one."""
    content = fingerprint_files(sources) if is_pure(encode) else None
    key = content and _key(content, encode, args)
    kind = name if key else f"{name}.once"
    path = scratch / f"{kind}-{key or uuid.uuid4().hex}.arrow"
    summary = _summary_if_whole(path)
    if summary:
        return path, summary

    _open_tables.pop(path.absolute(), None)
    for old in scratch.absolute().glob(f"{kind}-*"):
        if old.with_suffix(".arrow") not in _open_tables:
            old.unlink()
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        summary = write_examples(path, name, sources, encode, args)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    if key and fingerprint_files(sources) == content:  # A file that was edited meanwhile is not what the key says.
        record = {"summary": vars(summary), "checksums": _checksums(path, vars(summary))}
        write_json(path.with_suffix(".json"), record)
    return path, summary


def _checksums(path: Path, summary: Row) -> list[int]:
    return [checksum(path), zlib.crc32(json.dumps(summary).encode())]


def _summary_if_whole(path: Path) -> Summary | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = read_json(path.with_suffix(".json"))
        found = record["summary"]
        if record["checksums"] == _checksums(path, found):
            return Summary(found["digest"], found["kept"], Counter(found["notes"]))
    return None


# --- The key ---


def _key(content: str, encode: Encode, args: DataArgs) -> str | None:
    """None if the encoder holds something whose effect can't be known, such as a function."""
    try:
        parts = [content, _own_code(), args, encode]
        described = json.dumps(parts, default=_describe)
    except (TypeError, ValueError, OSError, AttributeError, pickle.PicklingError):
        return None
    return hashlib.sha256(described.encode()).hexdigest()[:32]


@cache
def _own_code() -> list[str]:
    modules = sorted(Path(__file__).parents[1].rglob("*.py"))
    return [*map(sha256, modules), *map(version, _LIBRARIES)]


def _describe(value: Any) -> Any:
    """An object as JSON: the code of its class, and what it holds."""
    if isinstance(value, DataArgs):
        return _flags(value)
    if isinstance(value, Tokens):
        return [_code(value), _tokens(value)]
    if is_dataclass(value):
        return [_code(value), {member.name: getattr(value, member.name) for member in fields(value)}]
    if is_pure(value):
        return [_code(value), vars(value)]
    raise TypeError(type(value))


def _code(value: Any) -> list[str]:
    hashes = []
    for kind in type(value).__mro__[:-1]:
        hashes += [kind.__qualname__, sha256(inspect.getfile(kind))]
    return hashes


def _flags(args: DataArgs) -> Row:
    """All but those shared flags that may change on a resume, none of which shapes an example."""
    flags = dict(vars(args))
    for name, about in declared_flags(Args).items():
        if about["free"]:
            flags.pop(name, None)
    flags["template_date"] = args.template_date or date.today().isoformat()
    return flags


def _tokens(model: Tokens) -> list[Any]:
    """A tokenizer's pickle has its vocabulary, rules and templates. It is only hashed, and never loaded."""
    tokenizer = hashlib.sha256(pickle.dumps(model.tokenizer)).hexdigest()
    return [model.name, model.seq2seq, model.stop_ids, model.args, tokenizer]
