"""The teacher's answers to the training prompts, which are written once and kept in the run's folder."""

from __future__ import annotations

import copy
import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from ..aliases import Row
from ..args import Args
from ..disk import FORMAT_VERSION, read_stored, sha256, write_json
from ..errors import Mistake
from ..ranks import gather, on_rank_zero, rank, say, warn
from .composing import turns_of
from .encoding import Encoder
from .examples import Example
from .splits import Split, load_split
from .template import END_THINK
from .tokens import Tokens
from .turns import without

_WOULD_BE_READ = ("messages", "conversations", "prompt", "completion", "response", "output", "system", "tools")

_warn_once = cache(warn)

Write = Callable[[Any, Sequence[Example]], list[list[int]]]  # from a model and its prompts to an answer for each


def answered_by(
    teacher: Tokens, student: Tokens, train: Split, write: Write, folder: Path, scratch: Path, args: Args
) -> Split:
    """The training prompts with the teacher's answers. These go through text, so the tokenizers may differ."""
    path = folder / "seqkd.jsonl"
    plain = _without_row_flags(args)
    if on_rank_zero(path.exists):
        on_rank_zero(partial(_check, path, len(train)))
    else:
        say(f"The teacher answers {len(train):,} prompts, into {path}.")
        _write_answers(teacher, train, write, path, plain)
    return load_split("train", [str(path)], _LastReply(Encoder(student, plain)), plain, scratch)


def _without_row_flags(args: Args) -> Args:
    """The rows written here are in standard form, so the flags that shaped them must not apply a second time."""
    plain = copy.copy(args)
    plain.template = "chat" if args.template == "chat" else "auto"
    plain.target = "auto"
    plain.labels = plain.columns = ()
    plain.train_limit = None
    return plain


@dataclass
class _LastReply:
    """A conversation's earlier replies are references, not the teacher's, so they carry no loss."""

    encode: Encoder
    pure = True

    def __call__(self, row: Row, training: bool, notes: Counter[str]) -> list[Example]:
        examples = self.encode(row, training, notes)
        return [replace(example, learned=[]) for example in examples if example.answer]


def _write_answers(teacher: Tokens, train: Split, write: Write, path: Path, args: Args) -> None:
    progress = path.with_name(f"{path.name}.partial")
    teacher = copy.copy(teacher)
    teacher.width = None  # type: ignore[attr-defined]  # It may need tokens that the student lacks, to end its turn.
    encode = Encoder(teacher, args, needs_answer=False)
    done = on_rank_zero(partial(_count_whole_lines, progress))
    for examples in train.shares(args.eval_batch_size, start=done):
        prompts = [_prompt_for(encode, example) for example in examples]
        answers = write(teacher, prompts)
        lines = {}
        for example, prompt, answer in zip(examples, prompts, answers, strict=True):
            row = _answered_row(example, prompt, answer, teacher, args)
            lines[example.place] = json.dumps(row, ensure_ascii=False) + "\n"
        for share in gather(lines):
            lines |= share
        if rank() == 0:
            with open(progress, "a", encoding="utf-8") as file:
                file.writelines(lines[place] for place in sorted(lines))
    on_rank_zero(partial(_publish, progress, path))


def _prompt_for(encode: Encoder, example: Example) -> Example:
    row = example.row
    if "messages" in row:  # An empty reply holds the answer's place, in case the turn before it is a reply too.
        row = row | {"messages": [*row["messages"], {"role": "assistant", "content": ""}]}
    notes: Counter[str] = Counter()
    (prompt,) = encode(row, False, notes)
    if notes["with the prompt shortened"]:
        _warn_once("as the teacher reads them, some prompts are over --max-prompt-length and lose their middle")
    return replace(prompt, place=example.place)


def _answered_row(example: Example, prompt: Example, answer: list[int], teacher: Tokens, args: Args) -> Row:
    unfinished = answer[-1] not in teacher.stop_ids
    row = without(example.row, "value")
    reply = {"role": "assistant", "content": teacher.decode(answer)}
    if args.row_format != 1 and turns_of(row, teacher):
        is_within_thought = unfinished and END_THINK not in teacher.tokenizer.decode(answer)
        if is_within_thought and prompt.text.endswith(teacher.template.opened_thought):
            reply["content"] = teacher.template.opened_thought + reply["content"]
        reply = teacher.template.turn_of(reply["content"])
        if "messages" in row or "reasoning_content" in reply:
            turns = [_without_loss(turn) for turn in turns_of(row, teacher)]
            row = {"messages": turns} | without(row, "messages", "instruction", "input", "system", "history")

    if "messages" in row:
        row["messages"] = [*row["messages"], reply]
    else:
        row["output"] = reply["content"]
    return row | without(example.columns, *row, *_WOULD_BE_READ) | {"unfinished": unfinished}


def _without_loss(turn: Row) -> Row:
    return turn | {"loss": False} if turn["role"] == "assistant" else turn


def _count_whole_lines(path: Path) -> int:
    with open(path, "a+b") as file:
        file.seek(0)
        lengths = [len(line) for line in file if line.endswith(b"\n")]
        file.truncate(sum(lengths))  # A kill may have cut the last line short.
    return len(lengths)


def _publish(progress: Path, path: Path) -> None:
    """The hash is written first, so that the file is never without it."""
    with open(progress, "rb") as file:
        os.fsync(file.fileno())
    write_json(path.with_suffix(".json"), {"format_version": FORMAT_VERSION, "sha256": sha256(progress)})
    progress.rename(path)


def _check(path: Path, rows: int) -> None:
    """A run of format 1, or one begun by a fork with its own copy of this, has no hash. There the lines are counted."""
    record = path.with_suffix(".json")
    with open(path, "rb") as file:
        is_whole = sum(line.endswith(b"\n") for line in file) == rows
    if record.exists():
        is_whole = False
        with suppress(ValueError, LookupError, TypeError):
            is_whole = read_stored(record)["sha256"] == sha256(path)
    if not is_whole:
        advice = "Restore it, or move it away to have the teacher answer again. To train on an edited copy, use sft.py"
        raise Mistake(f"{path} has been cut or edited since the teacher wrote it. {advice}")
