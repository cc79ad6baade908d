"""What became of the rows: a line or two at every start, and under --check their lengths, examples and overlap."""

import copy
import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import datasets
import numpy as np

from ..aliases import T
from ..args import DataArgs
from ..errors import Mistake
from ..ranks import say, warn
from .encoding import Encode
from .examples import marked_text
from .files import all_files
from .tokenising import Summary, encode_row, limited_rows, prompt_of, read_example, tokenizer_of

_ANSWER_TOKENS = "answer tokens"
_LOST_TO = "answer tokens lost to "
_UNREAD = "unread field "

_MEASURED_ROWS = 5000  # enough for the 99th percentile
_PERCENTILES = (50, 90, 99, 100)
_SHOWN_CHARACTERS = 1200

# --- At every start ---


def say_summary(name: str, sources: Sequence[str], summary: Summary, named: set[str]) -> None:
    """Say what was kept, or refuse a split with nothing. Unread fields that are not yet in `named` are added to it."""
    counts = [f"{summary.kept:,} kept"]
    for note, number in summary.notes.items():
        if not note.startswith((_ANSWER_TOKENS, _UNREAD)):
            counts.append(f"{number:,} {note}")
    if not summary.kept:
        raise Mistake(f"--{name} {' '.join(sources)} has no rows to use: {', '.join(counts)}")

    files = all_files(sources)
    if len(files) > 5:
        files[5:] = ["..."]
    say(f"{name} rows ({' '.join(files)}): {', '.join(counts)}")
    _say_share_kept(name, summary.notes)
    _warn_of_dropped_prompts(name, summary)
    for note in summary.notes:
        if note.startswith(_UNREAD) and note not in named:
            named.add(note)
            warn(f"the field {note.removeprefix(_UNREAD)!r} of --{name} is not read; see --columns and --template")


def _say_share_kept(name: str, notes: Counter[str]) -> None:
    total = notes[_ANSWER_TOKENS]
    kept = notes[f"{_ANSWER_TOKENS} kept"]
    if not total:
        return
    percent = 1000 * kept // total / 10  # rounded down, so that 100% means all
    message = f"{name} keeps {percent:g}% of its answer tokens, {kept:,} of {total:,}"
    if percent >= 90:
        say(message)
        return
    for note, lost in notes.most_common():
        if note.startswith(_LOST_TO) and lost:
            message += f"; {lost:,} are lost to {note.removeprefix(_LOST_TO)}"
    warn(f"{message}. --check gives the budgets that would keep 99% of the rows whole")


def _warn_of_dropped_prompts(name: str, summary: Summary) -> None:
    """Where a model writes the answers, there are no answer tokens to count."""
    dropped = sum(number for note, number in summary.notes.items() if note.startswith("dropped"))
    if not summary.notes[_ANSWER_TOKENS] and dropped > 0.1 * (summary.kept + dropped):
        warn(f"{name} keeps only {summary.kept:,} of its {summary.kept + dropped:,} prompts; see --max-prompt-length")


# --- Under --check ---


def say_lengths(name: str, sources: Sequence[str], encode: Any, args: DataArgs) -> None:
    """Percentiles of the lengths before any cut, and the budgets that they call for."""
    uncut = _without_budgets(encode)
    if uncut is None:
        say(f"{name} lengths before cutting are unknown, since the encoder is no dataclass with `args`")
        return
    sample, rows = _sample(limited_rows(name, sources, args))
    measured = []
    for where, row in sample:
        for example in encode_row(uncut, where, row, name == "train", Counter()):
            prompt = len(example.prompt) + len(example.cue)
            measured.append((prompt, len(example.answer), "text" in example.row))
    if not measured:
        return
    prompts, answers, plain = np.array(measured).T
    method = f"{rows:,} rows"
    if len(sample) < rows:
        method = f"{len(sample):,} of {method}, drawn at random"
    say(f"\n{name} lengths in tokens before cutting ({method})")
    say(f"  {'':8}{'median':>9}{'90%':>9}{'99%':>9}{'longest':>9}")
    if plain.all():
        budget = _say_percentiles("text", prompts + answers)
        say(f"  99% fit in one piece if --max-prompt-length and --max-new-tokens add up to {budget}")
        return
    budgets = f"--max-prompt-length {_say_percentiles('prompt', prompts)}"
    if answers.max() > 1:  # A ranker's answer is one token, whatever the flags.
        budgets += f" --max-new-tokens {_say_percentiles('answer', answers)}"
    say(f"  each keeps 99% whole: {budgets}")


def _say_percentiles(title: str, lengths: np.ndarray) -> int:
    """Returns the 99th."""
    found = np.percentile(lengths, _PERCENTILES, method="inverted_cdf")
    cells = [f"{int(length):>9,}" for length in found]
    say(f"  {title:8}{''.join(cells)}")
    return int(found[_PERCENTILES.index(99)])


def _without_budgets(encode: Any) -> Encode | None:
    if not is_dataclass(encode) or not isinstance(getattr(encode, "args", None), DataArgs):
        return None
    encoder: Any = encode
    args = copy.copy(encoder.args)  # `replace` would repeat the flags' warnings.
    args.max_prompt_length = args.max_new_tokens = 10**9
    return replace(encoder, args=args)


def _sample(rows: Iterable[T]) -> tuple[list[T], int]:
    """Some rows, each as likely as any other, and the number of all."""
    rng = random.Random(0)
    reservoir: list[T] = []
    count = 0
    for count, row in enumerate(rows, 1):
        slot = rng.randrange(count)
        if count <= _MEASURED_ROWS:
            reservoir.append(row)
        elif slot < _MEASURED_ROWS:
            reservoir[slot] = row
    return reservoir, count


def say_examples(name: str, table: datasets.Dataset, encode: Any, count: int) -> None:
    """The tokens in a split, and up to `count` of its examples: the longest, the first and the middle one."""
    lengths = table.data.column("tokens").to_numpy()
    say(f"{name} has {lengths.sum():,} tokens in {len(lengths):,} examples, prompts included")
    tokenizer = tokenizer_of(encode)
    if tokenizer is None:
        return
    chosen = {int(lengths.argmax()): "the longest"}
    chosen.setdefault(0, "the first")
    chosen.setdefault(len(lengths) // 2, "the middle one")
    for number, title in list(chosen.items())[:count]:
        example = read_example(table, number)
        text = _shortened(marked_text(example, tokenizer))
        say(f"  {title} (row {example.index + 1:,}, {lengths[number]:,} tokens, loss in ⟦ ⟧):\n    {text}")


def _shortened(text: str) -> str:
    """Without the middle of each long stretch, so that every mark stays."""
    half = _SHOWN_CHARACTERS // 2
    stretch = rf"([^⟦⟧]{{{half}}})([^⟦⟧]{{100,}})([^⟦⟧]{{{half}}})"
    return re.sub(stretch, lambda found: f"{found[1]} [… {len(found[2]):,} characters …] {found[3]}", text)


def say_overlap(train: datasets.Dataset, scored: Mapping[str, datasets.Dataset]) -> None:
    """How many of each scored split's different prompts are among the training rows'."""
    keys, firsts = np.unique(train.data.column("key").to_numpy(), return_index=True)
    for name, table in scored.items():
        own_keys, own_firsts = np.unique(table.data.column("key").to_numpy(), return_index=True)
        _, in_train, in_own = np.intersect1d(keys, own_keys, return_indices=True)
        shared = []
        for theirs, ours in zip(firsts[in_train], own_firsts[in_own], strict=True):
            example = read_example(table, ours)
            if prompt_of(example) == prompt_of(read_example(train, theirs)):  # A key is short, and may be shared.
                shared.append(example.index)
        message = f"{len(shared):,} of the {len(own_keys):,} different prompts of {name} are also in --train"
        if shared:
            warn(f"{message}, first in its row {min(shared) + 1:,}")
        else:
            say(message)
