"""The train, dev and test examples, and each rank's share of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np

from ..args import Args, DataArgs, RunArgs
from ..errors import blame
from ..ranks import gather, on_rank_zero, rank, say, world_size
from .caching import examples_file, open_table
from .describing import say_examples, say_lengths, say_overlap, say_summary
from .encoding import Encode
from .examples import Example
from .files import name_tests
from .tokenising import read_example, rows_within
from .unused import check_row_flags
from .workers import with_progress

_SAMPLES = Path(__file__).parents[2] / "examples"


@dataclass
class Split:
    """Examples in a memory-mapped file, which every rank reads."""

    table: datasets.Dataset
    order: np.ndarray  # which of the table's rows belong to this split
    digest: str

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Example:
        example = read_example(self.table, self.order[index])
        example.place = index
        return example

    def step_share(self, step: int, args: RunArgs) -> list[Example]:
        """This rank's examples of a step, each with its place in the global batch."""
        indices = step_indices(len(self), step, args)
        return [replace(self[index], place=place) for place, index in indices]

    def shares(self, size: int, start: int = 0) -> Iterator[list[Example]]:
        """This rank's part of the split, at most `size` at a time. All ranks get as many lists, if need be empty."""
        stride = size * world_size()
        firsts = range(start, len(self), stride)
        for first in with_progress(firsts, "answering", "batches", len(firsts)):
            end = min(first + stride, len(self))
            own = range(first + rank(), end, world_size())
            yield [self[index] for index in own]


@lru_cache(maxsize=1)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def step_indices(size: int, step: int, args: RunArgs) -> list[tuple[int, int]]:
    """This rank's part of a step, as (place in the global batch, index). Only the seed and the step decide it."""
    steps_per_epoch = math.ceil(size / args.batch_size)
    epoch, batch = divmod(step - 1, steps_per_epoch)
    order = range(size) if args.no_shuffle else _permutation(size, args.seed, epoch)
    first = batch * args.batch_size
    chosen = map(int, order[first : first + args.batch_size])
    return list(enumerate(chosen))[rank() :: world_size()]


def load_split(name: str, sources: Sequence[str], encode: Encode, args: DataArgs, scratch: Path) -> Split:
    """Tokenise rows once, on rank 0. `name` is train, dev or test; only training may drop rows."""
    return _load_split(name, sources, encode, args, scratch, named=set())


def _load_split(
    name: str, sources: Sequence[str], encode: Encode, args: DataArgs, scratch: Path, named: set[str]
) -> Split:
    checking = getattr(args, "check", False)

    def prepare() -> tuple[Path, str]:
        if checking:  # First, since the budgets may leave no row at all.
            say_lengths(name, sources, encode, args)
        path, summary = examples_file(name, sources, encode, args, scratch)
        say_summary(name, sources, summary, named)
        return path, summary.digest

    path, digest = on_rank_zero(prepare)
    with blame("every node must see the same --out folder", FileNotFoundError):
        table = open_table(path)
    gather(None)  # Rank 0 must not remove the file before all have it open.
    if checking:
        say_examples(name, table, encode, count=3 if name == "train" else 1)
    return Split(table, np.arange(len(table)), digest)


def _hold_out(split: Split, limit: float | None) -> tuple[Split, Split | None]:
    """Set aside a twentieth of the different prompts (or queries), at most 100, the same ones for every seed."""
    keys = split.table.data.column("key").to_numpy()
    different = np.unique(keys)
    if len(different) < 10:
        say("Too few rows to hold any out, so there will be no dev scores and no best/. Give --dev for them.")
        return split, None
    count = min(100, math.ceil(len(different) / 20))
    held = np.isin(keys, different[:count])
    say(f"No --dev: {held.sum():,} rows are held out of --train.")

    dev_rows = split.order[held]
    dev_rows = dev_rows[: rows_within(limit, len(dev_rows))]
    train = replace(split, order=split.order[~held])
    dev = replace(split, order=dev_rows)
    return train, dev


class Data(NamedTuple):
    train: Split  # empty with --steps 0
    dev: Split | None
    tests: dict[str, Split]


def load_data(args: Args, encode: Encode, scratch: Path, sample: str) -> Data:
    """Every split that the flags name. `sample` is the bundled file that stands in for --train."""
    sources = {"test": args.test}
    if args.dev:
        sources["validation"] = (args.dev,)
    if args.steps != 0:
        sources["train"] = args.train or (str(_SAMPLES / sample),)
    on_rank_zero(partial(check_row_flags, args, sources))

    load = partial(_load_split, encode=encode, args=args, scratch=scratch, named=set())
    tests = {name: load("test", [file]) for name, file in name_tests(args).items()}
    dev = None
    scored = tests
    if args.dev:
        dev = load("dev", [args.dev])
        scored = {"dev": dev} | tests
    if args.steps == 0:
        nothing = Split(datasets.Dataset.from_dict({}), np.arange(0), "")
        return Data(nothing, None, scored)

    if not args.train:
        say(f"No --train: using the bundled sample {sample}, which is model-written and only good for a trial.")
    train = load("train", sources["train"])
    if args.check:
        say_overlap(train.table, {name: split.table for name, split in scored.items()})
    if dev is None and args.eval_every != 0:
        train, dev = _hold_out(train, args.eval_limit)
    return Data(train, dev, tests)
