"""From rows to a file of examples, a batch of rows at a time."""

import hashlib
import json
import math
import struct
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
from datasets.arrow_writer import ArrowWriter

from ..aliases import Row
from ..args import DataArgs
from ..errors import Mistake
from .encoding import Encode, Encoder
from .examples import Example
from .files import read_rows
from .known_words import remembering_words
from .workers import cores, map_in_workers, with_progress

_BATCH_ROWS = 256
_COLUMNS = {
    "example": "large_string",  # as JSON
    "key": "int64",  # Examples with one key stay on one side when rows are held out.
    "tokens": "int64",
}

_Batch = list[tuple[int, tuple[str, Row]]]  # each row with its index and where it stands


@dataclass
class Summary:
    """What is known of a file of examples without reading it."""

    digest: str
    kept: int
    notes: Counter[str]


def is_pure(encode: Encode) -> bool:
    """Whether only the row and the encoder's fields decide its examples, and a call changes nothing.

    A class says so with `pure = True`. Its subclasses may keep state, so they don't inherit the claim.
    """
    return type(encode) is Encoder or bool(vars(type(encode)).get("pure"))


def tokenizer_of(encode: Encode) -> Any:
    """None for an encoder that has no `model`, such as a function."""
    return getattr(getattr(encode, "model", None), "tokenizer", None)


def rows_within(limit: float | None, total: int) -> int:
    """How many of `total` rows --train-limit or --eval-limit allows."""
    if not limit:
        return total
    if limit < 1:
        return math.ceil(limit * total)
    return min(int(limit), total)


def limited_rows(name: str, sources: Sequence[str], args: DataArgs) -> Iterator[tuple[str, Row]]:
    """The rows of the split `name`, which is train, dev or test, up to its limit."""
    limit = args.train_limit if name == "train" else args.eval_limit
    read = partial(read_rows, sources, args, "validation" if name == "dev" else name)
    total = sys.maxsize
    if limit and limit < 1:
        total = sum(1 for _ in read())
    return islice(read(), rows_within(limit, total))


def encode_row(encode: Encode, where: str, row: Row, training: bool, notes: Counter[str]) -> list[Example]:
    try:
        return list(encode(row, training, notes))
    except Mistake as mistake:
        raise Mistake(f"{where}: {str(mistake)[:800]}") from None
    except RecursionError:  # A field may be JSON in a string, which the reader doesn't look into.
        raise Mistake(f"{where}: this is nested too deep; flatten it") from None


def prompt_of(example: Example) -> str:
    """What makes two examples the same question: the query, the prompt, or for plain text all of it."""
    return example.row.get("query") or example.text or str(example.answer)


def _as_json(value: Any) -> Any:
    """Parquet and the Hub have types that JSON lacks. Arrays become lists, bytes hexadecimal, and the rest text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, bytes):
        return value.hex()
    return str(value)


_to_json = json.JSONEncoder(default=_as_json, separators=(",", ":")).encode


def _hashed(example: Example, row_format: int | None) -> bytes:
    """An example's part of the digest, by which a resumed run knows its rows."""
    if row_format == 1:
        prompt = example.row if example.text else [example.row, example.prompt]  # Templates may date it.
        return json.dumps([prompt, example.references, example.answer]).encode()
    lists = (example.prompt, example.cue, example.answer, example.learned)
    numbers = [*map(len, lists), *chain(*lists)]
    texts = _to_json([example.references, sorted(example.row.items())])
    return struct.pack(f"<{len(numbers)}q", *numbers) + texts.encode()


@dataclass
class _Encoded:
    """A batch of rows, ready to be written."""

    cells: list[tuple[str, int, int]] = field(default_factory=list)  # of _COLUMNS, for each example
    hashed: list[bytes] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)


def _encode_batch(batch: _Batch, encode: Encode, training: bool, row_format: int | None) -> _Encoded:
    encoded = _Encoded()
    for index, (where, row) in batch:
        examples = encode_row(encode, where, row, training, encoded.notes)
        for example in examples:
            asked = prompt_of(example if row_format == 1 else examples[0])
            key = zlib.crc32(asked.encode(errors="replace"))
            stored = _to_json(vars(example) | {"index": index})
            encoded.cells.append((stored, key, len(example.prompt) + len(example.answer)))
            encoded.hashed.append(_hashed(example, row_format))
    return encoded


def _batches(rows: Iterator[tuple[str, Row]]) -> Iterator[_Batch]:
    numbered = enumerate(rows)
    while batch := list(islice(numbered, _BATCH_ROWS)):
        yield batch


def write_examples(path: Path, name: str, sources: Sequence[str], encode: Encode, args: DataArgs) -> Summary:
    """Encode a split into an Arrow file. Only a pure encoder is run in other processes."""
    rows = with_progress(limited_rows(name, sources, args), f"tokenising {name}", "rows")
    work = partial(_encode_batch, encode=encode, training=name == "train", row_format=args.row_format)
    workers = cores() if is_pure(encode) else 1
    tokenizer = tokenizer_of(encode) if is_pure(encode) else None
    features = datasets.Features({column: datasets.Value(kind) for column, kind in _COLUMNS.items()})

    digest = hashlib.sha256()
    notes: Counter[str] = Counter()
    with (
        remembering_words(tokenizer),
        ArrowWriter(path=str(path), features=features) as writer,
        closing(map_in_workers(work, _batches(rows), workers)) as results,
    ):
        for encoded in results:
            notes.update(encoded.notes)
            digest.update(b"".join(encoded.hashed))
            if encoded.cells:
                columns = map(list, zip(*encoded.cells, strict=True))
                writer.write_batch(dict(zip(_COLUMNS, columns, strict=True)))
        kept, _ = writer.finalize()
    return Summary(digest.hexdigest(), kept, notes)


def read_example(table: datasets.Dataset, number: int) -> Example:
    cell = table.data.fast_slice(int(number), 1).column("example")[0]
    return Example(**json.loads(cell.as_py()))
