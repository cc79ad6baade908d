"""Keeping the prompts that are evaluated apart from those that are trained on, within a run and across runs.

Rows are numbered from 0 through all of a split's files, and a row's replies from 0 too.
"""

import hashlib
import io
import math
import os
import re
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from string import Formatter
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from ..disk import write_bytes
from ..distributed import with_progress
from ..errors import Mistake, blame
from ..flags import DataArgs
from ..types import Row
from .files import read_rows, renames
from .layouts import read_row
from .messages import as_turns, is_learnt

RECORD = "rows.npz"
_CLOSING = re.compile(r"[.?!]+(?=\s|$)|。")
_NO_FLAGS = DataArgs(false_label="keep")


def _nothing() -> np.ndarray:
    return np.zeros(0, np.int64)


@dataclass
class Record:
    """What a run has settled about its rows. It lies in the run's folder and not in a model's, which people publish."""

    held_out: np.ndarray = field(default_factory=_nothing)  # rows of --train that are dev rows
    left_out: np.ndarray = field(default_factory=_nothing)  # and those that answer only prompts that are evaluated
    masked: np.ndarray = field(default_factory=_nothing)  # the row and number of each other reply that does, [n, 2]
    seen: np.ndarray = field(default_factory=_nothing)  # hashes of the prompts that evaluation must do without
    trained: np.ndarray = field(default_factory=_nothing)  # and of those that its model or teacher was trained on

    def write(self, path: Path) -> None:
        np.savez(content := io.BytesIO(), **vars(self))
        write_bytes(path, content.getvalue())


def read_record(path: Path) -> Record | None:
    if not path.exists():
        return None
    with blame(f"{path} is damaged. Restore it", OSError, ValueError, TypeError, EOFError, BadZipFile):
        return Record(**np.load(path))


def trained_before(models: Iterable[str]) -> np.ndarray:
    """The prompts that the runs which saved these models record. RUN/models/step-1/adapter lies deepest."""
    found = [_nothing()]
    for model in (Path(name).resolve() for name in models if name and os.path.isdir(name)):
        for path in (Path(f"{model}.{RECORD}"), *(folder / RECORD for folder in model.parents[:3])):
            if record := read_record(path):
                found.append(record.trained)
                break
    return np.unique(np.concatenate(found))


def hand_on_record(model: str, copy: Path) -> None:
    """For a model that is made from another outside any run. The record lies beside its folder."""
    Path(f"{copy}.{RECORD}").unlink(missing_ok=True)
    if len(trained := trained_before([model])):
        Record(trained=trained).write(Path(f"{copy}.{RECORD}"))


# --- When two prompts are the same ---


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), signed=True)


def hash_of_cells(row: Row) -> int:
    """It doesn't depend on the columns' names or order."""
    return _hash(" ".join(sorted(filter(None, (str(value).strip() for value in row.values() if value is not None)))))


def _prompts(row: Row, args: DataArgs, is_ranked: bool) -> dict[int, int]:
    """The hash of what comes before each reply, by its number, up to case, spacing and closing punctuation."""
    turns: list[Row] = []
    if is_ranked and "query" in row:
        turns = [{"role": "user", "content": str(row["query"])}]
    else:
        with suppress(Mistake):  # Encoding the row will name it, unless a fork has a layout of its own.
            reading = read_row(row, args, needs_answer=False)
            is_text = "text" in reading.standard
            turns = as_turns({"prompt": "".join(reading.answers)} if is_text else reading.standard)
    hashes: dict[int, int] = {}
    replies, so_far, asked = 0, 0, ""
    for turn in [*turns, {"role": "assistant", "content": ""}]:
        if turn["role"] == "assistant":
            plain = _CLOSING.sub("", unicodedata.normalize("NFKC", asked).casefold())
            so_far = _hash(f"{so_far} {' '.join(plain.split())}")
            hashes |= {replies: so_far} if is_learnt(turn) else {}
            replies, asked = replies + 1, str(turn.get("tool_calls", ""))
        asked += " " + turn["content"]
    return hashes if turns else {0: hash_of_cells(row)}


class Hashes(NamedTuple):
    """Of some files' rows."""

    files: np.ndarray  # the number of each row's file
    cells: np.ndarray  # of each row's cells
    prompts: np.ndarray  # of what the model reads before each row's last reply
    groups: np.ndarray  # the same under no flags, which depends on the file alone
    replies: np.ndarray  # the row, the number and the prompt's hash of every reply that carries loss, [n, 3]

    def among(self, hashes: np.ndarray) -> np.ndarray:
        """For each row, whether it is one of those, or asks what one of those does."""
        return np.isin(self.prompts, hashes) | np.isin(self.cells, hashes)

    def of_rows(self, rows: np.ndarray, masked: np.ndarray | None = None) -> np.ndarray:
        """Everything by which these rows would be known again, but for their `masked` replies."""
        wanted = np.isin(self.replies[:, 0], rows)
        if masked is not None and len(masked):
            wanted &= ~np.isin(self.replies[:, :2] @ [2**20, 1], masked @ [2**20, 1])
        return np.union1d(self.replies[wanted, 2], self.cells[rows])


def hash_rows(files: Sequence[str], split: str, args: DataArgs, is_ranked: bool) -> Hashes:
    """The words around a format string's fields, and --system, are the same for all rows, so they don't count."""
    names = [name for _, name, _, _ in Formatter().parse(args.template) if name]
    flags = _NO_FLAGS.changed(template=" ".join(f"{{{name}}}" for name in names) or "auto")
    old_names = {new: old for old, new in renames(args).items()}
    rows, replies = array("q"), array("q")
    for number, file in enumerate(files):
        for _, row in with_progress(read_rows([file], args, split), "reading rows"):
            prompts = ungrouped = _prompts(row, flags, is_ranked)
            if (names or old_names) and not is_ranked:
                ungrouped = _prompts({old_names.get(name, name): cell for name, cell in row.items()}, _NO_FLAGS, False)
            for reply, prompt in prompts.items():
                replies.extend([len(rows) // 4, reply, prompt])
            rows.extend([number, hash_of_cells(row), prompts[max(prompts)], ungrouped[max(ungrouped)]])
    return Hashes(*np.array(rows, np.int64).reshape(-1, 4).T, np.array(replies, np.int64).reshape(-1, 3))  # type: ignore[call-arg]


# --- Which rows are held out, and which replies are left out ---


def first_of_a_twentieth(groups: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """A twentieth of the groups, and at most 100, in the order of their first rows' hashes."""
    different, firsts = np.unique(groups, return_index=True)
    count = min(100, math.ceil(len(different) / 20)) if len(different) >= 10 else 0
    return different[cells[firsts].argsort()[:count]]


def _held_out(train: Hashes) -> np.ndarray:
    """Of each file, the rows of a few prompts. Other rows that the flags make ask the same can't be trained on."""
    held = np.zeros(len(train.files), bool)
    for file in np.unique(train.files):
        cells, prompts, groups = (column[train.files == file] for column in train[1:4])
        if len(np.unique(prompts)) < 10:
            continue
        groups = groups if len(np.unique(groups)) >= 10 else cells
        chosen = first_of_a_twentieth(groups, cells)
        while len(chosen) > 1 and np.isin(prompts, prompts[np.isin(groups, chosen)]).mean() > 1 / 3:
            chosen = chosen[:-1]
        held[train.files == file] = np.isin(groups, chosen)
    return held


def settle(train: Hashes, evaluated: np.ndarray, holds_out: bool) -> Record:
    """No reply to a prompt that is `evaluated` or held out carries loss, and a row loses no other reply."""
    held_out = np.flatnonzero(_held_out(train) & ~train.among(evaluated)) if holds_out else _nothing()
    rows, _, prompts = train.replies.T
    leaks = np.isin(prompts, np.union1d(evaluated, train.of_rows(held_out)))
    is_kept = np.isin(rows, rows[~leaks])
    return Record(held_out, np.setdiff1d(rows[~is_kept], held_out), train.replies[leaks & is_kept, :2])
