"""The train, dev and test examples, and each rank's share of them."""

from __future__ import annotations

import hashlib
import json
import math
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
from datasets.arrow_writer import ArrowWriter
from tqdm import tqdm

from ..args import Args, DataArgs, RunArgs
from ..errors import Mistake, blame
from ..ranks import gather, on_rank_zero, rank, say, world_size
from .encoding import Encode
from .examples import Example
from .files import find_files, name_tests, read_rows


@dataclass
class Split:
    """Examples in a memory-mapped file, which every rank reads."""

    table: datasets.Dataset
    order: np.ndarray  # which of the table's rows belong to this split
    digest: str

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Example:
        return Example(**json.loads(self.table[int(self.order[index])]["example"]) | {"place": index})

    def step_share(self, step: int, args: RunArgs) -> list[Example]:
        return [replace(self[index], place=place) for place, index in step_indices(len(self), step, args)]

    def shares(self, size: int, start: int = 0) -> Iterator[list[Example]]:
        """This rank's part of the split, at most `size` at a time. All ranks get as many lists, if need be empty."""
        firsts = range(start, len(self), size * world_size())
        for first in tqdm(firsts, unit="batch", leave=False, delay=5, disable=None if rank() == 0 else True):
            yield [self[i] for i in range(first + rank(), min(first + firsts.step, len(self)), world_size())]


@lru_cache(maxsize=1)
def _permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def step_indices(size: int, step: int, args: RunArgs) -> list[tuple[int, int]]:
    """This rank's part of a step, as (place in the global batch, index). Only the seed and the step decide it."""
    epoch, batch = divmod(step - 1, math.ceil(size / args.batch_size))
    order = range(size) if args.no_shuffle else _permutation(size, args.seed, epoch)
    chosen = map(int, order[batch * args.batch_size : (batch + 1) * args.batch_size])
    return list(enumerate(chosen))[rank() :: world_size()]


def load_split(name: str, sources: Sequence[str], encode: Encode, args: DataArgs, scratch: Path) -> Split:
    """Tokenise rows once, on rank 0. `name` is train, dev or test; only training may drop rows."""
    limit = args.train_limit if name == "train" else args.eval_limit
    read = partial(read_rows, sources, args, "validation" if name == "dev" else name)

    def write() -> tuple[str, str]:
        count = limit and (int(limit) if limit >= 1 else math.ceil(limit * sum(1 for _ in read())))
        path = str(scratch / f"{len(os.listdir(scratch))}.arrow")
        digest, notes, kept = hashlib.sha256(), Counter[str](), 0
        features = datasets.Features({"example": datasets.Value("large_string"), "key": datasets.Value("int64")})
        with ArrowWriter(path=path, features=features, writer_batch_size=1000) as writer:
            for index, (where, row) in enumerate(islice(read(), count or None)):
                with blame(where):
                    examples = encode(row, name == "train", notes)
                for example in examples:
                    prompt = example.row if example.text else [example.row, example.prompt]  # Templates may date it.
                    digest.update(json.dumps([prompt, example.references, example.answer]).encode())
                    key = example.row.get("query") or example.text or str(example.answer)
                    writer.write(
                        {
                            "example": json.dumps(vars(example) | {"index": index}, default=str),
                            "key": zlib.crc32(key.encode()),
                        }
                    )
                    kept += 1
            writer.finalize()
        counts = ", ".join([f"{kept:,} kept", *(f"{number:,} {note}" for note, number in notes.items())])
        if not kept:
            raise Mistake(f"--{name} {' '.join(sources)} has no rows to use: {counts}")
        files = list(chain.from_iterable(map(find_files, sources)))
        say(f"{name} rows ({' '.join(files[:5])}{' ...' * (len(files) > 5)}): {counts}")
        return path, digest.hexdigest()

    path, digest = on_rank_zero(write)
    with blame("every node must see the same --out folder", FileNotFoundError):
        table = datasets.Dataset.from_file(path)
    gather(None)  # Rank 0 must not remove the file before all have it open.
    return Split(table, np.arange(len(table)), digest)


def _hold_out(split: Split, limit: float | None) -> tuple[Split, Split | None]:
    """Set aside a twentieth of the different prompts (or queries), at most 100, the same ones for every seed."""
    keys = split.table.data.column("key").to_numpy()
    different = np.unique(keys)
    if len(different) < 10:
        say("Too few rows to hold any out, so there will be no dev scores and no best/. Give --dev for them.")
        return split, None
    held = np.isin(keys, different[: min(100, math.ceil(len(different) / 20))])
    say(f"No --dev: {held.sum():,} rows are held out of --train.")
    count = limit and (int(limit) if limit >= 1 else math.ceil(limit * held.sum()))
    return replace(split, order=split.order[~held]), replace(split, order=split.order[held][: count or None])


class Data(NamedTuple):
    train: Split  # empty with --steps 0
    dev: Split | None
    tests: dict[str, Split]


def load_data(args: Args, encode: Encode, scratch: Path, sample: str) -> Data:
    """Every split that the flags name. `sample` is the bundled file that stands in for --train."""
    load = partial(load_split, encode=encode, args=args, scratch=scratch)
    tests = {name: load("test", [file]) for name, file in name_tests(args).items()}
    dev = load("dev", [args.dev]) if args.dev else None
    if args.steps == 0:
        nothing = Split(datasets.Dataset.from_dict({}), np.arange(0), "")
        return Data(nothing, None, ({"dev": dev} if dev else {}) | tests)
    if not args.train:
        say(f"No --train: using the bundled sample {sample}, which is model-written and only good for a trial.")
    train = load("train", args.train or [str(Path(__file__).parents[2] / "examples" / sample)])
    if dev is None and args.eval_every != 0:
        train, dev = _hold_out(train, args.eval_limit)
    return Data(train, dev, tests)
