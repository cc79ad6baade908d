"""Rows are tokenised into an Arrow file, which every rank maps into memory and a restart uses again.

NAME-KEY.arrow holds the examples, and NAME-KEY.json, written last, their summary and checksum. KEY is a hash of
everything that affects the examples. If that can't be known, the file goes into once/ and is not reused.
"""

from __future__ import annotations

import ctypes
import hashlib
import inspect
import json
import os
import pickle
import signal
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass
from datetime import date
from functools import cache
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import torch
from datasets.arrow_writer import ArrowWriter
from torch.utils.data import DataLoader

from ..disk import checksum, read_json, sha256, write_json
from ..distributed import with_progress
from ..errors import Mistake
from ..flags import Args, DataArgs, declared_flags
from ..types import Row
from .batch import Example
from .encode import DOUBT, Encode, Encoder
from .files import characters
from .token_ids import ids_of
from .tokenizer import Tokens

UNSPELT = "with characters that the tokenizer lacks"
LEARNT = "added token in an answer: "

_BATCH_ROWS = 256
_BATCH_CHARACTERS = 2**20
_MOST_WORKERS = 16  # The one process that reads the rows can't feed more.
_PR_SET_PDEATHSIG = 1
# The example is JSON.
_COLUMNS = {"example": "large_string", "prompt_tokens": "int64", "answer_tokens": "int64", "row": "int64"}

NumberedRow = tuple[int, tuple[str, Row]]  # a row's index among its split's sources, where it stands, and the row


@dataclass
class Summary:
    """What is known of a file of examples without reading it."""

    digest: str
    kept: int
    notes: Counter[str]


def examples_file(
    name: str, rows: Callable[[Counter[str]], Iterable[NumberedRow]], content: Any, work: Tokenising, scratch: Path
) -> tuple[Path, Summary]:
    """The file of a split's examples: one that is already there, or else a new one.

    `rows` reads the rows, and may add notes. `content` identifies those rows, and is None if they are unknown.
    """
    key = _key(content, work.encode)
    path = scratch / (f"{name}-{key}.arrow" if key else f"once/{uuid.uuid4().hex}.arrow")
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = read_json(path.with_suffix(".json"))
        if record["checksum"] == checksum(path):
            return path, Summary(record["digest"], record["kept"], Counter(record["notes"]))

    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # A damaged file may still be mapped, and must not change under its reader.
    notes: Counter[str] = Counter()
    summary = _write_examples(path, with_progress(rows(notes), f"tokenising {name}"), work, notes)
    write_json(path.with_suffix(".json"), vars(summary) | {"checksum": checksum(path)})
    return path, summary


def read_example(table: datasets.Dataset, number: int) -> Example:
    cell = table.data.fast_slice(int(number), 1).column("example")[0]
    return Example(**json.loads(cell.as_py()))


def is_pure(encode: Encode) -> bool:
    """Whether only the row and the encoder's fields decide its examples, and a call changes nothing.

    A class says so with `pure = True`. Its subclasses may keep state, so they don't inherit the claim.
    """
    return type(encode) is Encoder or bool(vars(type(encode)).get("pure"))


def model_of(encode: Encode) -> Tokens | None:
    """None for an encoder that has no `model`, such as a function."""
    return getattr(encode, "model", None)


# --- Writing ---


def _as_json(value: Any) -> Any:
    """Parquet has types that JSON lacks. Arrays become lists, bytes hexadecimal, and the rest text."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.hex() if isinstance(value, bytes) else str(value)


to_json = json.JSONEncoder(default=_as_json, separators=(",", ":")).encode


@dataclass
class Tokenising:
    """The work on a batch of rows, in the form of a data set, so that DataLoader's processes can do it."""

    encode: Encode
    training: bool  # Only training may drop a prompt.
    is_resumed: bool  # Any doubts about its rows were settled when the run began.

    def __getitem__(self, batch: list[NumberedRow]) -> Any:
        """The batch's table rows, bytes to hash and notes. A Mistake is returned, since DataLoader would garble it."""
        cells, hashed = [], []
        notes: Counter[str] = Counter()
        model = model_of(self.encode)
        added = set(model.tokenizer.added_tokens_decoder if model and self.training else ())
        for index, (where, row) in batch:
            try:
                examples = list(self.encode(row, self.training, notes))
                _refuse_row(examples, [] if self.is_resumed else notes, model)
            except Mistake as mistake:
                return Mistake(f"{where}: {str(mistake)[:800]}")
            except RecursionError:  # A field may be JSON in a string, which the reader doesn't look into.
                return Mistake(f"{where}: this is nested too deep; flatten it")
            for example in examples:
                sampled = 0 if "text" in example.row else len(example.answer)  # No answer to plain text is sampled.
                prompt = len(example.prompt) + len(example.answer) - sampled
                cells.append((to_json(vars(example) | {"index": index}), prompt, sampled, index))
                ids = [example.prompt, example.cue, example.answer, example.learned]
                hashed.append(to_json([ids, example.references, sorted(example.row.items())]))
                notes[UNSPELT] += _is_unspelt(example, model and model.tokenizer)
                notes.update(f"{LEARNT}{token}" for token in added.intersection(example.answer))
        return cells, "".join(hashed).encode(), notes


def _refuse_row(examples: list[Example], notes: Iterable[str], model: Tokens | None) -> None:
    for note in notes:
        if note.startswith(DOUBT):
            raise Mistake(note.removeprefix(DOUBT))
    if model and model.embedded_tokens < len(model.tokenizer):
        for token in chain.from_iterable(example.prompt + example.answer for example in examples):
            if model.embedded_tokens <= token < len(model.tokenizer):
                raise Mistake(f"{model.name} has no embedding for the token {model.tokenizer.decode(token)}; remove it")


def _is_unspelt(example: Example, tokenizer: Any) -> bool:
    """Whether words of the row, or brackets in its answer, became the unknown token, as they can with T5."""
    if tokenizer is None or tokenizer.unk_token_id not in example.prompt + example.answer[:-1]:
        return False
    answer = "".join(example.references[:1])
    text = answer + (example.text or str(example.row))
    unknown = {character for character in set(text) if tokenizer.unk_token_id in ids_of(tokenizer, character)}
    letters = sum(character in unknown and character.isalpha() and not character.isascii() for character in text)
    return letters > max(1, len(text) / 50) or not unknown.isdisjoint(set(answer) & set("{}<\\"))


def _batches(rows: Iterable[NumberedRow]) -> Iterator[list[NumberedRow]]:
    batch: list[NumberedRow] = []
    size = 0
    for index, (where, row) in rows:
        batch.append((index, (where, row)))
        size += characters(row.values())
        if len(batch) == _BATCH_ROWS or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _cores() -> int:
    """How many worker processes to use. There are none outside Linux, where it isn't safe to fork."""
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if sys.platform == "linux" else 0


def _start_worker(_: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # It ends with its parent, even a killed one.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The tokenizer's threads don't survive a fork.


def _tokenised(work: Any, batches: Iterator[list[NumberedRow]]) -> Iterator[Any]:
    """Each batch's result, in order. Forked workers needn't import torch, and the encoder needn't be picklable."""
    yield from map(work.__getitem__, islice(batches, 2))  # A short job is done before a worker could start.
    following = list(islice(batches, 1))
    if following and is_pure(work.encode) and _cores() > 1:
        options: Row = {"num_workers": _cores(), "multiprocessing_context": "fork", "collate_fn": lambda result: result}
        options |= {"worker_init_fn": _start_worker, "generator": torch.Generator()}  # Leave torch's global RNG alone.
        yield from DataLoader(work, batch_size=None, sampler=chain(following, batches), **options)
    else:
        yield from map(work.__getitem__, chain(following, batches))


def _write_examples(path: Path, rows: Iterable[NumberedRow], work: Tokenising, notes: Counter[str]) -> Summary:
    features = datasets.Features({column: datasets.Value(kind) for column, kind in _COLUMNS.items()})
    digest = hashlib.sha256()
    with ArrowWriter(path=str(path), features=features) as writer:
        for result in _tokenised(work, _batches(rows)):
            if isinstance(result, Mistake):
                raise result
            cells, hashed, more_notes = result
            notes.update(more_notes)
            digest.update(hashed)
            if cells:
                writer.write_batch(dict(zip(_COLUMNS, map(list, zip(*cells, strict=True)), strict=True)))
        kept, _ = writer.finalize()
    return Summary(digest.hexdigest(), kept, +notes)


# --- The key ---


def _key(content: Any, encode: Encode) -> str | None:
    """None if the encoder holds something whose effect can't be known, such as a function."""
    if content is None or not is_pure(encode):
        return None
    try:
        described = json.dumps([content, _own_code(), encode], default=_describe)
    except (TypeError, ValueError, OSError, AttributeError, pickle.PicklingError):
        return None
    return hashlib.sha256(described.encode()).hexdigest()[:32]


@cache
def _own_code() -> list[str]:
    modules = sorted(Path(__file__).parents[1].rglob("*.py"))
    return [*map(sha256, modules), *map(version, ("transformers", "tokenizers", "datasets"))]


def _describe(value: Any) -> Any:
    """An object as JSON: the code of its class, and what it holds."""
    if isinstance(value, DataArgs):  # The flags that may change on resume have no effect on an example.
        free = {name: None for name, about in declared_flags(Args).items() if about["free"]}
        settled = {"template_date": value.template_date or str(date.today()), "max_new_tokens": value.max_answer_length}
        return asdict(value) | free | settled | {"given": None}
    code = [[kind.__qualname__, sha256(inspect.getfile(kind))] for kind in type(value).__mro__[:-1]]
    if isinstance(value, Tokens):  # The tokenizer's pickle is only hashed, and never loaded.
        tokenizer = hashlib.sha256(pickle.dumps(value.tokenizer)).hexdigest()
        return [code, value.name, value.seq2seq, value.stop_ids, value.context, value.reserved_per_turn, tokenizer]
    if is_dataclass(value) or is_pure(value):
        return [code, vars(value)]
    raise TypeError(type(value))
