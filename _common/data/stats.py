"""Reports how many rows were kept, truncated and dropped, refuses data that loses too much, and serves --check."""

import re
from collections.abc import Sequence

import datasets
import numpy as np

from ..distributed import say, warn
from ..errors import Mistake
from ..flags import UNLIMITED, DataArgs
from .arrow_cache import UNSPELT, Summary, read_example
from .batch import marked_text
from .encode import KEPT, LOST_TO_CONTEXT, TOTAL, UNREAD
from .tokenizer import Tokens

_SHOWN_CHARACTERS = 1200


def refuse(problem: str, args: DataArgs) -> None:
    """Only warn if an earlier release began the run, since it has trained in this way already and must resume."""
    if not args.upgraded:
        raise Mistake(problem)
    warn(problem)


def say_summary(name: str, files: Sequence[str], summary: Summary, model: Tokens | None, args: DataArgs) -> None:
    """Say what was kept. Refuse a split that has lost a part of its task, or over a twentieth of its text."""
    notes = summary.notes
    listed = " ".join([*files[:5], "..."] if len(files) > 5 else files)
    counts = [f"{summary.kept:,} kept"]
    counts += [f"{number:,} {note}" for note, number in notes.items() if not note.startswith((TOTAL, UNREAD))]
    say(f"{name} rows ({listed}): {', '.join(counts)}")
    if notes[KEPT]:
        percent = 1000 * notes[KEPT] // notes[TOTAL] / 10  # rounded down, so that 100% means all
        say(f"{name} keeps {percent:g}% of its answer tokens, {notes[KEPT]:,} of {notes[TOTAL]:,}")

    for field in [note.removeprefix(UNREAD) for note in notes if note.startswith(UNREAD)]:
        ways = f"Name it in --template or --target, hide it with --columns unused_{field}={field}, or remove it"
        refuse(f"{listed}: the field {field!r} holds a part of the task, and the model would not get it. {ways}", args)
    if model and notes[LOST_TO_CONTEXT] > notes[TOTAL] / 20 and not model.context <= args.max_prompt_length < UNLIMITED:
        share = f"{notes[LOST_TO_CONTEXT] / notes[TOTAL]:.0%} of the {'answer tokens' if notes[KEPT] else 'rows'}"
        problem = f"{listed}: truncating to the context of {model.context:,} tokens would cost {share}"
        ways = "Take a model with a longer one, give a --max-prompt-length and --max-new-tokens that fit it together"
        refuse(f"{problem}. {ways}, or accept the loss as it is: --max-prompt-length {model.context}", args)
    if model and notes[UNSPELT] > summary.kept / 20:
        problem = f"{listed}: the tokenizer of {model.name} can't encode {notes[UNSPELT]:,} of {summary.kept:,} rows"
        refuse(f"{problem}, whose characters become {model.tokenizer.unk_token}. Take a model that has them", args)
    if not summary.kept:
        raise Mistake(f"--{name} {listed} has no rows to use: {', '.join(counts)}")


def say_lengths(name: str, table: datasets.Dataset, model: Tokens | None) -> None:
    """Percentiles of the lengths, and the longest example. Of the training rows, the first and the middle one too."""
    prompts, answers = (table.data.column(f"{part}_tokens").to_numpy() for part in ("prompt", "answer"))
    lengths = prompts + answers
    say(f"{name} has {lengths.sum():,} tokens in {len(lengths):,} examples, prompts included")
    say(f"  {'':8}{'median':>9}{'90%':>9}{'99%':>9}{'longest':>9}")
    for title, counts in ({"prompt": prompts, "answer": answers} if answers.any() else {"tokens": lengths}).items():
        percentiles = np.percentile(counts, (50, 90, 99, 100), method="inverted_cdf")
        say(f"  {title:8}" + "".join(f"{int(length):>9,}" for length in percentiles))
    chosen = {int(lengths.argmax()): "the longest"}
    if name == "train":
        chosen = {len(lengths) // 2: "the middle one", 0: "the first"} | chosen
    for number, title in chosen.items():
        example = read_example(table, number)
        text = _shortened(marked_text(example, model.tokenizer)) if model else example.text
        say(f"  {title} (row {example.index + 1:,}, {lengths[number]:,} tokens, loss in ⟦ ⟧):\n    {text}")


def _shortened(text: str) -> str:
    """Leave out the middle of each long passage, but keep every ⟦ and ⟧."""
    half = _SHOWN_CHARACTERS // 2
    stretch = rf"([^⟦⟧]{{{half}}})([^⟦⟧]{{100,}})([^⟦⟧]{{{half}}})"
    return re.sub(stretch, lambda found: f"{found[1]} [… {len(found[2]):,} characters …] {found[3]}", text)
