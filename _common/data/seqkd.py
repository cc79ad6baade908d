"""Sequence-level KD's rows: the teacher's answers to the training prompts, written once into the run's folder."""

import copy
import json
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..disk import FORMAT_VERSION, append_lines, read_stored, sha256, write_json
from ..distributed import gather, on_rank_zero, rank, say
from ..errors import Mistake
from ..flags import LIMIT_WITHOUT_REFERENCES, UNLIMITED, Args
from ..types import Row
from .batch import Example
from .chat_template import END_THINK
from .encode import DOUBT, READ, UNREAD, Encoder, turns_of
from .layouts import ANSWER_FIELDS
from .messages import without, without_loss
from .splits import Split, load_split
from .tasks import normalise, without_reasoning
from .tokenizer import Tokens

_WOULD_BE_READ = [*ANSWER_FIELDS["prompt"], "prompt", "messages", "conversations", "system", "tools"]
_WOULD_BE_READ += ["input", "context", "history"]

Write = Callable[[Any, Sequence[Example]], list[list[int]]]  # from a model and its prompts to an answer for each


def answered_by(
    teacher: Tokens, student: Tokens, train: Split, write: Write, folder: Path, scratch: Path, args: Args
) -> Split:
    """The training prompts with the teacher's answers. These go through text, so the tokenizers may differ."""
    path = folder / "seqkd.jsonl"
    # The rows written here are in standard form, so the flags that shaped them must not apply a second time.
    plain = args.changed(target="auto", labels=(), system="", columns=(), train_limit=None, max_new_tokens=UNLIMITED)
    plain.template = "chat" if args.template == "chat" else "auto"
    if on_rank_zero(path.exists):
        on_rank_zero(partial(_check, path, len(train)))
    else:
        say(f"The teacher answers {len(train):,} prompts, into {path}.")
        is_short = args.labels and not teacher.may_reason  # Otherwise the references, which go unused, set no limit.
        limit = train.limit if is_short or args.max_answer_length < UNLIMITED else LIMIT_WITHOUT_REFERENCES
        _write_answers(teacher, replace(train, limit=limit, longest_limit=0), write, path, plain, args.labels)
    answered = load_split("train", [str(path)], _LastReply(Encoder(student, plain)), plain, scratch)
    return replace(answered, limit=train.limit, longest_limit=train.longest_limit)


@dataclass
class _LastReply:
    """A conversation's earlier replies are references, not the teacher's, so they carry no loss."""

    encode: Encoder
    pure = True

    def __call__(self, row: Row, training: bool, notes: Counter[str]) -> list[Example]:
        examples = self.encode(row, training, notes)
        for note in [
            note for note in notes if note.startswith((READ, UNREAD, DOUBT))
        ]:  # The original rows were checked.
            del notes[note]
        return [replace(example, learned=[]) for example in examples if example.answer]


def _write_answers(teacher: Tokens, train: Split, write: Write, path: Path, args: Args, labels: Sequence[str]) -> None:
    progress = path.with_name(f"{path.name}.partial")
    teacher = copy.copy(teacher)
    teacher.width = None  # type: ignore[attr-defined]  # It may need tokens that the student lacks, to end its turn.
    encode = Encoder(teacher, args.changed(max_prompt_length=UNLIMITED), needs_answer=False)
    done = on_rank_zero(partial(_count_whole_lines, progress))
    for examples in train.shares(4 * args.eval_batch_size, start=done):  # `write` splits them if they don't fit.
        prompts = [_prompt_for(encode, example) for example in examples]
        answers = write(teacher, prompts)
        lines = {}
        for example, prompt, answer in zip(examples, prompts, answers, strict=True):
            row = _answered_row(example, prompt, answer, teacher, labels)
            lines[example.place] = json.dumps(row, ensure_ascii=False)
        for share in gather(lines):
            lines |= share
        if rank() == 0:
            append_lines(progress, [lines[place] for place in sorted(lines)])
    on_rank_zero(partial(_publish, progress, path))


def _prompt_for(encode: Encoder, example: Example) -> Example:
    row = example.row
    if "messages" in row:  # An empty reply holds the answer's place, in case the turn before it is a reply too.
        row = row | {"messages": [*row["messages"], {"role": "assistant", "content": ""}]}
    (prompt,) = encode(row, False, Counter())
    return replace(prompt, place=example.place, limit=example.limit)


def _answered_row(example: Example, prompt: Example, answer: list[int], teacher: Tokens, labels: Sequence[str]) -> Row:
    unfinished = answer[-1] not in teacher.stop_ids
    row = without(example.row, "value", "is_program")
    reply = {"role": "assistant", "content": teacher.decode(answer)}
    if labels and normalise(without_reasoning(reply["content"])) not in map(normalise, labels):
        row["answer_outside_labels"], reply["content"] = reply["content"], ""  # So the row has no answer to learn.
    elif turns_of(row, teacher):
        is_within_reasoning = unfinished and END_THINK not in teacher.tokenizer.decode(answer)
        if is_within_reasoning and prompt.text.endswith(teacher.template.opened_reasoning):
            reply["content"] = teacher.template.opened_reasoning + reply["content"]
        reply = teacher.template.turn_of(reply["content"])
        if "messages" in row or "reasoning_content" in reply:
            turns = without_loss(turns_of(row, teacher))
            row = {"messages": turns} | without(row, "messages", "prompt", "instruction", "input", "system", "history")

    if "messages" in row:
        row["messages"] = [*row["messages"], reply]
    else:
        row["output"] = reply["content"]
    return row | without(example.columns, *row, *_WOULD_BE_READ) | {"unfinished": unfinished}


def _count_whole_lines(path: Path) -> int:
    with open(path, "a+b") as file:
        file.seek(0)
        lengths = [len(line) for line in file if line.endswith(b"\n")]
        file.truncate(sum(lengths))  # A kill may have truncated the last line.
    return len(lengths)


def _publish(progress: Path, path: Path) -> None:
    """The hash is written first, so that the file is never without it."""
    write_json(path.with_suffix(".json"), {"format_version": FORMAT_VERSION, "sha256": sha256(progress)})
    progress.rename(path)


def _check(path: Path, rows: int) -> None:
    """The file must have the hash that was stored with it, or if none was, a line for each row."""
    record = path.with_suffix(".json")
    with open(path, "rb") as file:
        is_whole = sum(line.endswith(b"\n") for line in file) == rows
    if record.exists():
        is_whole = False
        with suppress(ValueError, LookupError, TypeError):
            is_whole = read_stored(record)["sha256"] == sha256(path)
    if not is_whole:
        advice = "Restore it, or move it away to have the teacher answer again. To train on an edited copy, use sft.py"
        raise Mistake(f"{path} has been truncated or edited since the teacher wrote it. {advice}")
