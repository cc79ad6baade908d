"""Reports how many rows were kept, truncated and dropped, refuses data that loses too much, and serves --check."""

import re
from collections.abc import Iterable, Sequence

import datasets
import numpy as np

from ..distributed import say
from ..errors import Mistake
from ..flags import UNLIMITED, DataArgs
from ..format_strings import template_fields
from . import unread
from .arrow_cache import LEARNT, UNSPELT, Summary, read_example
from .batch import Example, marked_text
from .encode import DOUBT, KEPT, LOST_TO_CONTEXT, READ, TOTAL, UNREAD
from .files import renames
from .layouts import REASONING_FIELDS
from .tokenizer import Tokens

ROWS = "rows read"
_SHOWN_CHARACTERS = 1200


def noted(notes: Iterable[str], kind: str) -> list[str]:
    return [note.removeprefix(kind) for note in notes if note.startswith(kind)]


def _percent(part: int, whole: int) -> str:
    return f"{1000 * part // whole / 10:g}%"  # rounded down, so that 100% means all


def say_summary(name: str, listed: str, summary: Summary, rows: int, args: DataArgs) -> None:
    """Say where each column went and what was kept. `rows` is the number that gave an example."""
    notes = summary.notes
    hidden = (TOTAL, ROWS, READ, UNREAD, DOUBT, LEARNT)
    counts = [
        f"{rows:,} kept",
        *(f"{number:,} {note}" for note, number in notes.items() if not note.startswith(hidden)),
    ]
    if not summary.kept:
        raise Mistake(f"--{name} {listed} has no rows to use: {', '.join(counts)}")
    say(f"{name} rows ({listed}): {', '.join(counts)}")
    old_names = {new: old for old, new in renames(args).items()}
    places = [place.split(" → ") for place in noted(notes, READ)] + [[one, "unread"] for one in noted(notes, UNREAD)]
    if places:
        say(f"{name} columns: " + ", ".join(f"{old_names.get(one[0], one[0])} → {one[-1]}" for one in places[:100]))
    if name == "train":
        kept = f"train keeps {_percent(rows, notes[ROWS])} of its rows, {rows:,} of {notes[ROWS]:,}"
        if notes[KEPT] and notes[KEPT] < notes[TOTAL]:
            kept += (
                f", and {_percent(notes[KEPT], notes[TOTAL])} of the answer tokens, {notes[KEPT]:,} of {notes[TOTAL]:,}"
            )
        say(kept)


def refuse_losses(listed: str, summary: Summary, sample: Sequence[Example], model: Tokens, args: DataArgs) -> None:
    """Refuse a split that has lost a part of its task, or over a twentieth of its text."""
    notes = summary.notes
    names = noted(notes, UNREAD)
    uses = {name: notes[f"{READ}{name} → answer"] for name in REASONING_FIELDS}
    for name in names:
        if uses.get(name) and sum(uses.values()) < notes[f"{READ}answer → answer"]:
            old_names = {new: old for old, new in renames(args).items()}
            reasoning, answer = old_names.get(name, name), old_names.get("answer", "answer")
            problem = f"{listed}: `{reasoning}` would be read only in the {uses[name]:,} rows whose `{answer}` is short"
            ways = f"give --columns answer_value={answer}. To read the answers alone, --columns unused={reasoning}"
            raise Mistake(f"{problem}. To put it before every answer, {ways}")
    if names and not args.columns and not template_fields(args.template):
        if texts := [example for example in sample if "text" in example.row]:
            decoded = [model.decode(example.prompt + example.answer).strip() for example in texts]
            for name in unread.beside_texts(names, texts, decoded):
                ways = f"give --columns prompt=text output={name}. To train on the text alone, --columns text=text"
                raise Mistake(f"{listed}: the column {name!r} may hold the answers to `text`. If it does, {ways}")
        elif parts := unread.beside_prompts(names, sample):
            asked = [place.removesuffix(" → prompt") for place in noted(notes, READ) if place.endswith("→ prompt")]
            template = "\\n".join(f"{{{name}}}" for name in [*asked, *parts])
            ways = f"Read it, as in --template '{template}' or --target, or hide it: --columns unused={parts[0]}"
            raise Mistake(
                f"{listed}: the model would not get {', '.join(parts)}, which looks like part of the task. {ways}"
            )
    if notes[LOST_TO_CONTEXT] > notes[TOTAL] / 20 and not model.context <= args.max_prompt_length < UNLIMITED:
        share = f"{notes[LOST_TO_CONTEXT] / notes[TOTAL]:.0%} of the {'answer tokens' if notes[KEPT] else 'rows'}"
        problem = f"{listed}: truncating to the context of {model.context:,} tokens would cost {share}"
        ways = "Take a model with a longer one, give a --max-prompt-length and --max-new-tokens that fit it together"
        raise Mistake(f"{problem}. {ways}, or accept the loss as it is: --max-prompt-length {model.context}")
    if notes[UNSPELT] > summary.kept / 20:
        problem = f"{listed}: the tokenizer of {model.name} can't encode {notes[UNSPELT]:,} of {summary.kept:,} rows"
        raise Mistake(f"{problem}, whose characters become {model.tokenizer.unk_token}. Take a model that has them")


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
