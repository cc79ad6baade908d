"""The train, dev and test examples: which rows go into each, and each rank's share of them."""

import hashlib
import math
import os
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np

from ..distributed import on_rank_zero, rank, say, warn, with_progress, world_size
from ..errors import Mistake, blame
from ..flags import UNLIMITED, Args, DataArgs, RunArgs
from ..format_strings import formatted_fields
from ..migrate import held_out_before
from .arrow_cache import NumberedRow, examples_file, model_of, read_example
from .batch import Example
from .encode import Encode
from .files import all_files, fingerprint_files, name_tests, read_rows, renames
from .layouts import prompt_parts
from .stats import refuse, say_lengths, say_summary

_SAMPLES = Path(__file__).parents[2] / "examples"
_HUB_SPLITS = {"train": "train", "dev": "validation", "test": "test"}
_MOST_HELD_OUT = 100  # prompts of one file


@dataclass
class Split:
    """Examples in a memory-mapped file, which every rank reads."""

    table: datasets.Dataset
    order: np.ndarray  # which of the table's rows belong to this split
    digest: str
    limit: int = UNLIMITED  # the most tokens to sample for an answer
    trained_on: bool = False  # The user has named its file for training too.

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Example:
        example = read_example(self.table, self.order[index])
        example.place = index
        example.limit = min(example.limit, self.limit)
        return example

    def step_share(self, step: int, args: RunArgs) -> list[Example]:
        """This rank's examples of a step, each with its place in the global batch."""
        indices = step_indices(len(self), step, args)
        return [replace(self[index], place=place) for place, index in indices]

    def shares(self, size: int, start: int = 0) -> Iterator[list[Example]]:
        """This rank's part of the split, at most `size` at a time. All ranks get as many lists, if need be empty."""
        stride = size * world_size()
        firsts = range(start, len(self), stride)
        for first in with_progress(firsts, "answering"):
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


class Data(NamedTuple):
    train: Split  # empty in a run that only evaluates
    dev: Split | None
    tests: dict[str, Split]


def load_data(args: Args, encode: Encode, scratch: Path, sample: str = "instructions.jsonl") -> Data:
    """Every split that the flags name. `sample` is the bundled file that stands in where they name none.

    Unless --max-new-tokens is given, this sets it to the longest sampling limit of a split.
    """
    if (args.test or args.dev) and not args.train and not args.upgraded:
        if args.steps:
            raise Mistake(f"--steps {args.steps} needs --train. Without it, --dev and --test are only evaluated")
        args.steps = 0
    sources = () if args.steps == 0 else args.train or (str(_SAMPLES / sample),)
    if sources and not args.train:
        say(f"No --train: using the bundled sample {sample}, which is model-written and only good for a trial.")
    on_rank_zero(partial(_check_row_flags, args, sources))

    model = model_of(encode)
    for variable in model.template.variables if model else ():
        if model and variable not in str(model.tokenizer.chat_template):
            warn(f"--chat-variables {variable} does nothing for {model.name}, whose chat template doesn't read it")

    splitter = _Splitter(args, sources, encode, scratch)
    tests = {name: splitter.evaluated("test", file) for name, file in name_tests(args).items()}
    dev = splitter.evaluated("dev", args.dev) if args.dev else None
    if not sources:
        train = Split(datasets.Dataset.from_dict({}), np.arange(0), "")
        dev, tests = None, {"dev": dev} | tests if dev else tests
    else:
        train = splitter.train()
        if not args.dev and args.eval_every != 0:
            train, dev = splitter.hold_out(train)
        if model:
            model.learns(train[0])

    data = Data(train, dev or None, {name: split for name, split in tests.items() if split})
    limits = [split.limit for split in (train, dev, *tests.values()) if split]
    args.has_sampling_limit |= args.max_new_tokens == UNLIMITED
    args.max_new_tokens = max(limits, default=1)
    return data


def _check_row_flags(args: Args, train: Sequence[str]) -> None:
    """Refuse a flag that would otherwise do nothing, without a word."""
    for option, template in (("--template", args.template), ("--target", args.target)):
        for name in formatted_fields(template):
            advice = f"Write {{{name}}} alone, and {{{{ or }}}} for a brace in the text"
            refuse(f"{option} gives {{{name}}} a format, but fields go in as they are. {advice}", args)
    if not args.columns or not train:  # The command that trained may be used again to evaluate rows without answers.
        return
    unseen = set(renames(args))
    as_named = args.changed(columns=tuple(f"{old}={old}" for old in unseen))
    for split, sources in (("train", train), ("validation", filter(None, [args.dev])), ("test", args.test)):
        for _, row in read_rows(sources, as_named, split):
            unseen -= row.keys()
            if not unseen:
                return
    refuse(f"--columns: no row has the field {min(unseen)!r}", args)


def load_split(
    name: str,
    sources: Sequence[str],
    encode: Encode,
    args: DataArgs,
    scratch: Path,
    choose: Callable[[Counter[str]], np.ndarray] | None = None,
    chosen_by: Any = (),
    split: str = "",
) -> Split:
    """Tokenise rows once, on rank 0. `name` is train, dev or test; only training may drop a prompt.

    `choose` gives a mask of the rows to use, and `chosen_by` is whatever else it depends on, for the cache's key.
    `split` is the one to read from a data set, if that isn't `name`.
    """
    split = _HUB_SPLITS[split or name]
    limit = args.train_limit if name == "train" else args.eval_limit

    def all_rows(notes: Counter[str]) -> Iterable[NumberedRow]:
        numbered = enumerate(read_rows(sources, args, split))
        return compress(numbered, choose(notes)) if choose else numbered

    def rows(notes: Counter[str]) -> Iterable[NumberedRow]:
        if limit and limit < 1:
            return islice(all_rows(notes), math.ceil(limit * sum(1 for _ in all_rows(Counter()))))
        return islice(all_rows(notes), int(min(limit or UNLIMITED, UNLIMITED)))

    def prepare() -> tuple[Path, str]:
        files = all_files(sources, split)
        content = fingerprint_files(files)
        key = None if content is None or chosen_by is None else [content, chosen_by, split, args]
        path, summary = examples_file(name, rows, key, encode, scratch)
        is_chosen = choose and name != "train"  # Held-out rows may be none, and are too few to refuse a file by.
        if summary.kept or not is_chosen:
            say_summary(name, files, summary, None if is_chosen else model_of(encode), args)
        return path, summary.digest

    path, digest = on_rank_zero(prepare)
    with blame("every node must see the same --out folder", FileNotFoundError):
        table = datasets.Dataset.from_file(str(path))
    loaded = Split(table, np.arange(len(table)), digest, _sampling_limit(table, args))
    if getattr(args, "check", False) and loaded:
        say_lengths(name, table, model_of(encode))
        say(f"  A sampled answer may have up to {loaded.limit:,} tokens.")
    return loaded


def _sampling_limit(table: datasets.Dataset, args: DataArgs) -> int:
    """The most tokens to sample: twice the 99th percentile of this split's reference lengths, in every script."""
    if args.max_new_tokens < UNLIMITED and not args.has_sampling_limit:
        return args.max_new_tokens
    lengths = table.data.column("answer_tokens").to_numpy()
    usual = int(np.percentile(lengths[lengths > 0], 99, method="inverted_cdf")) if lengths.any() else 0
    has_value = usual and ("value" in read_example(table, 0).row or getattr(args, "answer", None) not in (None, "text"))
    if not usual or (has_value and usual <= 12):  # A bare value says nothing of the reasoning before it.
        return 2048
    return max(256, 2 * usual)


def _hashes_so_far(texts: Iterable[str]) -> list[int]:
    """The hash of the first text, of the first two, and so on."""
    digest = hashlib.blake2b(digest_size=8)
    hashes = []
    for text in texts:
        digest.update(text.encode(errors="replace"))
        hashes.append(int.from_bytes(digest.digest(), signed=True))
    return hashes


class _Hashes(NamedTuple):
    """Hashes of a file's rows."""

    prompts: np.ndarray  # of each row, before its last reply
    values: np.ndarray  # of each row's fields
    answered: np.ndarray  # of the prompt before every reply in the file
    rows: np.ndarray  # the row that each of those is in


class _Splitter:
    """Which rows are trained on and which are evaluated. It reads the files, and never the tokens made of them."""

    def __init__(self, args: Args, train: Sequence[str], encode: Encode, scratch: Path) -> None:
        self._args = args
        self._train = train
        self._load = partial(load_split, encode=encode, args=args, scratch=scratch)
        self._train_files = all_files(train)
        self._evaluated = [(file, "test") for file in all_files(args.test, "test")]
        self._evaluated += [(file, "validation") for file in all_files(filter(None, [args.dev]), "validation")]

    def _is_trained_on(self, file: str) -> bool:
        """Whether --train names this very file, which is then on purpose. A folder or glob may hold it by accident."""
        return Path(file).is_file() and os.path.realpath(file) in map(os.path.realpath, self._train)

    def _hashes(self, file: str, split: str) -> _Hashes:
        prompts, values, answered, rows = (array("q") for _ in range(4))
        for number, (_, row) in enumerate(with_progress(read_rows([file], self._args, split), "reading rows")):
            so_far = _hashes_so_far(prompt_parts(row, self._args))
            prompts.append(so_far[-1])
            texts = [str(value).strip() for value in row.values() if value is not None]
            values.extend(_hashes_so_far([" ".join(sorted(filter(None, texts)))]))
            answered.extend(so_far)
            rows.extend([number] * len(so_far))
        return _Hashes(*(np.array(column, np.int64) for column in (prompts, values, answered, rows)))

    @cached_property
    def _train_hashes(self) -> list[_Hashes]:
        return [self._hashes(file, "train") for file in self._train_files]

    def _answers_any(self, prompts: Sequence[int]) -> np.ndarray:
        """For each training row, whether it answers one of these prompts, in its last turn or an earlier one."""
        answering = [(file, file.rows[np.isin(file.answered, prompts)]) for file in self._train_hashes]
        return np.concatenate([np.isin(np.arange(len(file.prompts)), rows) for file, rows in answering])

    @cached_property
    def _is_evaluated(self) -> np.ndarray:
        others = [self._hashes(file, split) for file, split in self._evaluated if not self._is_trained_on(file)]
        return self._answers_any([prompt for file in others for prompt in file.prompts.tolist()])

    @cached_property
    def _held_prompts(self) -> list[int]:
        """A twentieth of each file's different prompts: those whose first rows have the lowest hashes."""
        held: list[int] = []
        for file in self._train_hashes if not self._args.dev and self._args.eval_every != 0 else ():
            prompts, firsts = np.unique(file.prompts, return_index=True)
            count = min(_MOST_HELD_OUT, math.ceil(len(prompts) / 20)) if len(prompts) >= 10 else 0
            held += prompts[file.values[firsts].argsort()[:count]].tolist()
        return held

    def _held_out(self) -> np.ndarray:
        prompts = np.concatenate([file.prompts for file in self._train_hashes])
        return np.isin(prompts, self._held_prompts) & ~self._is_evaluated

    def _trainable(self, notes: Counter[str]) -> np.ndarray:
        held = self._held_out()
        trainable = ~self._is_evaluated & ~self._answers_any(self._held_prompts)
        notes["held out as dev rows"] += int(held.sum())
        notes["left out since --dev or --test has the prompt"] += int(self._is_evaluated.sum())
        notes["left out for answering a held-out prompt"] += int((~trainable & ~held & ~self._is_evaluated).sum())
        return trainable

    def _load_from_train(self, name: str, choose: Callable[[Counter[str]], np.ndarray]) -> Split:
        others = on_rank_zero(lambda: fingerprint_files(file for file, _ in self._evaluated))
        same = [self._is_trained_on(file) for file, _ in self._evaluated]
        chosen_by = others and [others, same, bool(self._args.dev)]
        return self._load(name, self._train, choose=choose, chosen_by=chosen_by, split="train")

    def train(self) -> Split:
        if self._args.upgraded or (not self._evaluated and self._args.eval_every == 0):
            return self._load("train", self._train)
        return self._load_from_train("train", self._trainable)

    def hold_out(self, train: Split) -> tuple[Split, Split]:
        if self._args.upgraded:
            examples = (train[index] for index in range(len(train)))
            held, is_certain = on_rank_zero(lambda: held_out_before(examples, self._args.upgraded))
            limit = self._args.eval_limit or UNLIMITED
            count = math.ceil(limit * held.sum()) if limit < 1 else int(min(limit, UNLIMITED))
            dev = replace(train, order=train.order[held & is_certain][:count])
            train = replace(train, order=train.order[~held])
        else:
            dev = self._load_from_train("dev", lambda _: self._held_out())
        if not dev:
            say("No rows can be held out, so there are no dev metrics, and --test is evaluated with final/.")
        return train, dev

    def evaluated(self, name: str, source: str) -> Split:
        if any(map(self._is_trained_on, all_files([source], _HUB_SPLITS[name]))):
            warn(f"--{name} {source} is also in --train, so its metrics are of rows that were trained on")
            return replace(self._load(name, [source]), trained_on=True)
        if not self._args.upgraded or not self._train:
            return self._load(name, [source])

        def unseen(notes: Counter[str]) -> np.ndarray:
            """An earlier release trained on every prompt of --train, so the evaluation must do without them."""
            files = [self._hashes(file, _HUB_SPLITS[name]) for file in all_files([source], _HUB_SPLITS[name])]
            trained = np.concatenate([file.answered for file in self._train_hashes])
            seen = np.isin(np.concatenate([file.prompts for file in files]), trained)
            if seen.all():
                warn(f"--{name} {source} is not evaluated, since the run has trained on all its prompts")
            notes["left out since the run has trained on the prompt"] += int(seen.sum())
            return ~seen

        return self._load(name, [source], choose=unseen, chosen_by=None)
