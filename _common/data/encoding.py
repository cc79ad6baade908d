"""From a row to its examples, within the budgets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from ..aliases import Row
from ..args import DataArgs
from ..errors import Mistake
from . import format_1
from .composing import Composed, compose, ends_once, turns_of
from .examples import Example, remove_middle
from .layouts import Reading, read_row, unread_fields
from .spelling import framed, ids_of
from .tokens import Tokens
from .turns import is_empty, with_numbers, without

Encode = Callable[[Row, bool, Counter[str]], list[Example]]


@dataclass
class Encoder:
    """Turns a row into the ids that the model will meet in use. An example's `row` is itself a row that it reads."""

    model: Tokens
    args: DataArgs
    needs_answer: bool = True  # to train on a row
    needs_prompt: bool = False  # refuse rows of plain text

    def __call__(self, row: Row, training: bool, notes: Counter[str]) -> list[Example]:
        """The row's examples: one, or none if it is dropped, or the pieces of a long text. `notes` counts the cuts."""
        if self.args.row_format == 1:
            return format_1.encode(self, row, training, notes)
        reading = read_row(row, self.args, training and self.needs_answer)
        finished = str(row.get("unfinished")).lower() != "true"
        if "text" in reading.standard:
            examples = self._pieces(reading, training, finished, notes)
        else:
            examples = self._answered(reading, training, finished, notes)

        columns = with_numbers(without(row, *reading.read))
        for name in unread_fields(reading, columns, self.args):
            notes[f"unread field {name}"] += 1
        for example in examples:
            example.columns = columns
        return examples

    def _answered(self, reading: Reading, training: bool, finished: bool, notes: Counter[str]) -> list[Example]:
        composed = compose(reading, self.model, finished)
        example = composed.example
        if training and self.needs_answer and not example.answer and not example.learned:
            notes["dropped for an empty answer"] += 1
            return []
        total = _tokens_with_loss(example)

        budget = self.args.max_prompt_length
        if self._fits(example):
            pass
        elif not training or self.model.seq2seq:
            notes["with the prompt shortened"] += 1
            remove_middle(example, budget)
        elif shorter := self._first_turns(composed):
            notes["cut at a turn"] += 1
            composed = shorter
            example = shorter.example
        else:
            notes[f"dropped for a prompt over --max-prompt-length {budget}"] += 1
            self._count(notes, training, total, 0, 0)
            return []
        in_reach = _tokens_with_loss(example)

        if len(example.answer) > self.args.max_new_tokens:
            notes["with the answer cut"] += 1
            del example.answer[self.args.max_new_tokens :]
        if not example.answer and not example.references:
            notes["with no answer"] += 1
        notes.update(composed.notes)
        self._count(notes, training, max(total, in_reach), in_reach, _tokens_with_loss(example))
        return [example]

    def _fits(self, example: Example) -> bool:
        return len(example.prompt) + len(example.cue) <= self.args.max_prompt_length

    def _first_turns(self, whole: Composed) -> Composed | None:
        """A conversation as far as its last reply whose prompt fits, which becomes the answer."""
        standard = whole.example.row
        turns = turns_of(standard, self.model)
        others = without(standard, "messages", "instruction", "input", "system", "history", "value")
        for number, places in reversed(whole.replies.items()):
            reply = turns[number]
            if places.start > self.args.max_prompt_length or is_empty(reply):
                continue
            reading = Reading({"messages": turns[:number]} | others, [reply["content"]], reply)
            composed = compose(reading, self.model)
            if self._fits(composed.example):
                return composed
        return None

    def _count(self, notes: Counter[str], training: bool, total: int, in_reach: int, kept: int) -> None:
        """Of a row's `total` answer tokens, `in_reach` have a prompt that fits."""
        if not training or not self.needs_answer:
            return
        notes["answer tokens"] += total
        notes["answer tokens kept"] += kept
        if in_reach < total:
            notes["answer tokens lost to --max-prompt-length"] += total - in_reach
        if kept < in_reach:
            notes["answer tokens lost to --max-new-tokens"] += in_reach - kept

    def _pieces(self, reading: Reading, training: bool, finished: bool, notes: Counter[str]) -> list[Example]:
        """Plain text, in pieces as long as both budgets together. Each token but the first is an answer in one."""
        if self.needs_prompt:
            raise Mistake("a row of plain `text` has no prompt to answer; try --columns prompt=text")
        model = self.model
        text, has_end = ends_once(model, "".join(reading.answers))
        ids = framed(ids_of(model.tokenizer, text), model.start_ids, [])
        if finished and not has_end:
            ids.append(model.tokenizer.eos_token_id)
        is_empty_text = not reading.answers or len(ids) < 2
        if is_empty_text and training:
            notes["dropped for an empty answer"] += 1
            return []
        if is_empty_text:
            notes["with no answer"] += 1
            return [Example([model.tokenizer.eos_token_id], [], row=reading.standard)]

        size = self.args.max_prompt_length + self.args.max_new_tokens
        pieces: list[Example] = []
        first = 1
        while first < len(ids):
            prompt = [ids[first - 1]]
            if pieces and len(model.start_ids) + 1 < size:
                prompt = model.start_ids + prompt
            answer = ids[first : first + size - len(prompt)]
            pieces.append(Example(prompt, answer, row=reading.standard))
            first += len(answer)
        if len(pieces) > 1:
            notes["long texts split into pieces"] += 1
        self._count(notes, training, len(ids) - 1, len(ids) - 1, len(ids) - 1)
        return pieces


def _tokens_with_loss(example: Example) -> int:
    return len(example.learned) + len(example.answer)
