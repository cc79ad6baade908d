"""The train, dev and test examples: which rows go into each, and each rank's share of them."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np

from .. import migrate
from ..distributed import on_rank_zero, rank, say, warn, with_progress, world_size
from ..errors import Mistake, blame
from ..flags import LIMIT_WITHOUT_REFERENCES, UNLIMITED, Args, DataArgs, RunArgs, SamplingLimit
from ..format_strings import formatted_fields
from ..signals import signals
from ..types import Scores
from . import leaks
from .arrow_cache import LEARNT, NumberedRow, Tokenising, examples_file, model_of, read_example
from .batch import Example
from .encode import Encode, Encoder
from .files import all_files, fingerprint_files, name_tests, read_rows, renames, unchanged
from .layouts import MASKED
from .stats import ROWS, noted, refuse_losses, say_lengths, say_summary
from .tasks import Task, task_of

RESUMED = "resumed"  # a file that `Run` puts in `scratch` if it has begun before. It holds the path of its folder.
_SAMPLES = Path(__file__).parents[2] / "examples"
_HUB_SPLITS = {"train": "train", "dev": "validation", "test": "test"}


@dataclass
class Split:
    """Examples in a memory-mapped file, which every rank reads."""

    table: datasets.Dataset
    order: np.ndarray  # which of the table's rows belong to this split
    digest: str
    limit: int = UNLIMITED  # the most tokens to sample for an answer
    longest_limit: int = 0  # A row with a long reference may have twice its length, up to this.
    task: Task = Task()
    picks_best: bool = False
    is_resumed: bool = False  # Its run has begun, so it is too late to refuse the experiment.
    marks: Scores = field(default_factory=dict)  # `trained_on` or `picked_on`, for rows that are no fair test
    added_tokens: list[int] = field(default_factory=list)  # those that its answers have
    teachers_answers: dict[int, list[int]] = field(default_factory=dict)  # by place, if it has no references

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Example:
        example = read_example(self.table, self.order[index])
        example.place, example.kind = index, self.task.kind
        example.limit = min(example.limit, max(self.limit, min(2 * len(example.answer), self.longest_limit)))
        return example

    def column(self, name: str) -> np.ndarray:
        """Each example's `row`, `prompt_tokens` or `answer_tokens`."""
        return self.table.data.column(name).to_numpy()[self.order] if len(self) else np.zeros(0, int)

    def spread(self, count: int) -> list[Example]:
        """At most so many examples, evenly spaced, since a file may be sorted."""
        return [self[index] for index in np.linspace(0, len(self) - 1, min(len(self), count), dtype=int).tolist()]

    def step_share(self, step: int, args: RunArgs) -> list[Example]:
        """This rank's examples of a step, each with its place in the global batch."""
        indices = step_indices(len(self), step, args)
        return [replace(self[index], place=place) for place, index in indices]

    def shares(self, size: int, start: int = 0) -> Iterator[list[Example]]:
        """This rank's part of the split, at most `size` at a time. All ranks get as many lists, if need be empty."""
        stride = size * world_size()
        firsts = range(start, len(self), stride)
        for first in with_progress(firsts, "answering"):
            signals.give_up_together()
            end = min(first + stride, len(self))
            own = range(first + rank(), end, world_size())
            yield [self[index] for index in own]
        signals.give_up_together()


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
    sources = () if args.steps == 0 else args.train or (str(_SAMPLES / sample),)
    if sources and not args.train:
        say(f"No --train: using the bundled sample {sample}, which is model-written and only good for a trial.")
    if not (scratch / RESUMED).exists():
        on_rank_zero(partial(_check_row_flags, args, sources))

    splitter = _Splitter(args, sources, encode, scratch)
    with unchanged([*all_files(sources), *(file for file, _ in splitter.evaluated_files)]):
        train, dev = splitter.train()
        if args.dev:
            dev = splitter.evaluated("dev", args.dev, train)
        tests = {name: splitter.evaluated("test", file, train) for name, file in name_tests(args).items()}
    if not sources:
        dev, tests = None, {"dev": dev} | tests if dev else tests
    elif model := model_of(encode):
        model.learns(train[0], [] if train.is_resumed else train.added_tokens)

    if args.max_answer_length == UNLIMITED:
        limits = [max(split.limit, split.longest_limit) for split in (train, dev, *tests.values()) if split]
        args.max_new_tokens = SamplingLimit(max(limits, default=1))
    return Data(train, replace(dev, picks_best=True) if dev else None, tests)


def _check_row_flags(args: Args, train: Sequence[str]) -> None:
    """Refuse a flag that would otherwise do nothing, without a word."""
    if args.steps and not args.train and (args.test or args.dev):
        raise Mistake(f"--steps {args.steps} needs --train. Without it, --dev and --test are only evaluated")
    for option, template in (("--template", args.template), ("--target", args.target)):
        for name in formatted_fields(template):
            advice = f"Write {{{name}}} alone, and {{{{ or }}}} for a brace in the text"
            raise Mistake(f"{option} gives {{{name}}} a format, but fields go in as they are. {advice}")
    if not args.columns or not train:  # The command that trained may be used again to evaluate rows without answers.
        return
    unseen = set(renames(args))
    as_named = args.changed(columns=tuple(f"{old}={old}" for old in unseen))
    for split, sources in (("train", train), ("validation", filter(None, [args.dev])), ("test", args.test)):
        for _, row in read_rows(sources, as_named, split):
            unseen -= row.keys()
            if not unseen:
                return
    raise Mistake(f"--columns: no row has the field {min(unseen)!r}")


def load_split(
    name: str,
    sources: Sequence[str],
    encode: Encode,
    args: DataArgs,
    scratch: Path,
    record: leaks.Record | None = None,
    trained: Task | None = None,
) -> Split:
    """Tokenise rows once, on rank 0. `name` is train, dev or test; only training may drop a prompt.

    With a `record`, the sources are those of --train, and this takes the rows that it has for training or for dev.
    """
    split = "train" if record else _HUB_SPLITS[name]
    limit = args.train_limit if name == "train" else args.eval_limit
    work = Tokenising(encode, name == "train", (scratch / RESUMED).exists())
    model = model_of(encode)

    def all_rows(notes: Counter[str]) -> Iterable[NumberedRow]:
        return _chosen(enumerate(read_rows(sources, args, split)), name, record, notes)

    def rows(notes: Counter[str]) -> Iterator[NumberedRow]:
        with unchanged(all_files(sources, split)):
            count = math.ceil(limit * sum(1 for _ in all_rows(Counter()))) if limit and limit < 1 else limit
            yield from islice(all_rows(notes), int(min(count or UNLIMITED, UNLIMITED)))

    def prepare() -> tuple[Path, Split]:
        files = all_files(sources, split)
        content = fingerprint_files(files)
        chosen = record and [rows.tolist() for rows in (record.held_out, record.left_out, record.masked)]
        path, summary = examples_file(name, rows, content and [content, chosen, split, args], work, scratch)
        loaded = Split(datasets.Dataset.from_file(str(path)), np.arange(summary.kept), summary.digest)
        listed = " ".join([*files[:5], "..."] if len(files) > 5 else files)
        sample = loaded.spread(2000)
        if name == "train" or not record:  # Held-out rows are counted there, and are too few to judge a file by.
            say_summary(name, listed, summary, len(np.unique(loaded.column("row"))), args)
            if model and not work.is_resumed:
                refuse_losses(listed, summary, sample, model, args)
        loaded.task = trained if record and trained and trained.kind else task_of(sample, args, trained)
        if record and name == "dev" and 2 * sum(bool(one.answer or one.learned) for one in sample) < len(sample):
            say("Most dev rows have no reference, so their metric is the loss, on any teacher's answers.")
            loaded.task = Task()
        loaded.added_tokens = list(map(int, noted(summary.notes, LEARNT)))
        _limit_sampling(loaded, encode, args, is_learnt=bool(trained or name == "train"))
        if getattr(args, "check", False) and loaded:
            say_lengths(name, loaded.table, model)
            say(f"  A sampled answer may have up to {loaded.limit:,} tokens, or twice its reference's.")
        return path, replace(loaded, table=None, is_resumed=work.is_resumed)

    path, loaded = on_rank_zero(prepare)
    with blame("every node must see the same --out folder", FileNotFoundError):
        return replace(loaded, table=datasets.Dataset.from_file(str(path)))


def _chosen(rows: Iterable[NumberedRow], name: str, record: leaks.Record | None, notes: Counter[str]) -> Iterator[Any]:
    settled = record or leaks.Record()
    held_out, left_out = set(settled.held_out.tolist()), set(settled.left_out.tolist())
    masked = defaultdict(list)
    for number, reply in settled.masked.tolist():
        masked[number].append(reply)
    for number, (where, row) in rows:
        notes[ROWS] += 1
        if record and name == "dev":
            yield from [(number, (where, row))] * (number in held_out)
        elif number in held_out:
            notes["held out as dev rows"] += 1
        elif number in left_out:
            notes["left out since dev or test has the prompt"] += 1
        elif number in masked:
            notes["with no loss on a reply whose prompt dev or test has"] += 1
            yield number, (where, row | {MASKED: masked[number]})
        else:
            yield number, (where, row)


def _limit_sampling(split: Split, encode: Encode, args: DataArgs, is_learnt: bool) -> None:
    """The most tokens to sample follows from most of the references, so that one long row doesn't set it for all."""
    lengths = split.column("answer_tokens")
    lengths = lengths[lengths > 0]
    model = model_of(encode)
    is_learnt &= getattr(encode, "needs_answer", True)
    is_value = split.task.kind in ("value", "maths") and not split.task.classes
    if args.max_answer_length < UNLIMITED:
        split.limit = args.max_answer_length
    elif not len(lengths) or (is_value and np.median(lengths) <= 12 and not is_learnt):  # Reasoning may come first.
        split.limit = LIMIT_WITHOUT_REFERENCES
    else:
        least = 16 if split.task.classes and split.task.kind == "short" and not (model and model.may_reason) else 256
        split.limit = max(least, min(4 * int(np.percentile(lengths, 75)), 2 * int(lengths.max())))
        split.longest_limit = 2 * int(lengths.max())


class _Splitter:
    """Which rows are trained on and which are evaluated. It reads the files, and never the tokens made of them."""

    def __init__(self, args: Args, train: Sequence[str], encode: Encode, scratch: Path) -> None:
        self._args, self._train, self._scratch = args, train, scratch
        self._load = partial(load_split, encode=encode, args=args, scratch=scratch)
        self._hashes = cache(partial(leaks.hash_rows, args=args, is_ranked=not isinstance(encode, Encoder)))
        self._record = leaks.Record()
        self.evaluated_files = [(file, "test") for file in all_files(args.test, "test")]
        self.evaluated_files += [(file, "validation") for file in all_files(filter(None, [args.dev]), "validation")]

    def _is_trained_on(self, file: str) -> bool:
        """Whether --train names this very file, which is then on purpose. A folder or glob may hold it by accident."""
        return Path(file).is_file() and os.path.realpath(file) in map(os.path.realpath, self._train)

    def _settle(self) -> leaks.Record:
        args, record = self._args, leaks.Record()
        if self._train:
            others = [
                self._hashes((file,), split) for file, split in self.evaluated_files if not self._is_trained_on(file)
            ]
            evaluated = np.concatenate([record.seen, *(file.of_rows(np.arange(len(file.cells))) for file in others)])
            record = leaks.settle(self._training_hashes(), evaluated, not args.dev and args.eval_every != 0)
        record.seen = leaks.trained_before(args.model_names)
        return record

    def _training_hashes(self) -> leaks.Hashes:
        return self._hashes(tuple(all_files(self._train)), "train")

    def train(self) -> tuple[Split, Split | None]:
        """And any held-out rows. A run that has begun goes by its record, and a new one's goes to `scratch`."""
        record = None
        if (self._scratch / RESUMED).exists():
            out = Path((self._scratch / RESUMED).read_text())
            record = on_rank_zero(partial(leaks.read_record, out / leaks.RECORD))
            load_all = partial(self._load, "train", self._train)
            record = record or migrate.record_of(out, self._args, self._train, load_all)
        self._record = record = record or on_rank_zero(self._settle)
        if not self._train:  # The run may still save its model again.
            on_rank_zero(partial(replace(record, trained=record.seen).write, self._scratch / leaks.RECORD))
            return Split(datasets.Dataset.from_dict({}), np.arange(0), ""), None
        train = self._load("train", self._train, record=record)

        def complete() -> np.ndarray:
            if not len(record.trained):
                own = self._training_hashes().of_rows(np.unique(train.column("row")), record.masked)
                record.trained = np.union1d(own, record.seen)
                record.seen = record.trained if train.is_resumed else record.seen  # It settled its rows by other rules.
            record.write(self._scratch / leaks.RECORD)
            return record.seen

        record.seen = on_rank_zero(complete)
        if self._args.dev or self._args.eval_every == 0:
            return train, None
        if not len(record.held_out):
            say("No rows can be held out, so there are no dev metrics, and --test is evaluated with final/.")
            return train, None
        dev = self._load("dev", self._train, record=record, trained=train.task)
        return train, self._unseen("dev", dev, self._training_hashes)

    def evaluated(self, name: str, source: str, train: Split) -> Split:
        files = tuple(all_files([source], _HUB_SPLITS[name]))
        split = self._load(name, [source], trained=train.task if train.task.kind else None)
        if train.task.kind and split.task.kind in ("value", "maths"):  # It will reason for as long as it was taught to.
            split.limit = max(split.limit, train.limit)
        hashes = partial(self._hashes, files, _HUB_SPLITS[name])
        if any(map(self._is_trained_on, files)):
            warn(f"--{name} {source} is also in --train, so its metrics are of rows that were trained on")
            split.marks["trained_on"] = 1
        if name == "test" and self._args.dev and self._train:
            dev = partial(self._hashes, tuple(all_files([self._args.dev], "validation")), "validation")
            if (share := on_rank_zero(lambda: float(hashes().among(dev().prompts).mean()))) > 0.05:
                warn(f"--dev has {share:.0%} of the prompts of --test {source}, so best/ is picked on the test")
                split.marks["picked_on"] = share
        return self._unseen(name, split, hashes)

    def _unseen(self, name: str, split: Split, hashes: Callable[[], leaks.Hashes]) -> Split:
        """Without the rows that one of the models was trained on before. If that is all, they are marked instead."""
        if split.task.kind == "maths" and not find_spec("math_verify"):
            raise Mistake(f"the answers of {name} have LaTeX, whose judge is a package: pip install math-verify")
        if split.task.kind:
            say(f"{name} has {split.task}, so its metric is {split.task.metric}.")
        if not split or not len(self._record.seen) or "trained_on" in split.marks:
            return split
        is_seen = on_rank_zero(lambda: hashes().among(self._record.seen)[split.column("row")])
        if is_seen.any() and not split.task.kind and not self._train:  # The user wants a prediction for every row.
            say(f"A model here was trained on {is_seen.sum():,} of these rows, so any metrics are marked trained_on.")
            return replace(split, marks=split.marks | {"trained_on": 1})
        if is_seen.all():
            warn(f"a model here was trained on every {name} row, so those metrics are marked trained_on")
            return replace(split, marks=split.marks | {"trained_on": 1})
        if is_seen.any():
            say(f"{name} leaves out {is_seen.sum():,} of {len(split):,} rows, since a model here was trained on them.")
        return replace(split, order=split.order[~is_seen])
