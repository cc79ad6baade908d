"""A row as token ids."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from ..aliases import Row
from ..ranks import say


@dataclass
class Example:
    prompt: list[int]
    answer: list[int]  # with its end token, unless it was cut
    learned: list[int] = field(default_factory=list)  # places in the prompt that carry loss, such as earlier replies
    text: str = ""  # the prompt
    references: list[str] = field(default_factory=list)
    row: Row = field(default_factory=dict)  # the prompt's fields, and those that weigh, group or judge the answer
    place: int = 0  # in the step's global batch, or in the split being scored
    columns: Row = field(default_factory=dict)  # the row's other fields, as the file has them
    index: int = 0  # of the row among its split's sources, counted from 0
    cue: list[int] = field(default_factory=list)  # the generation prompt's last tokens, if a finished turn lacks them

    def with_answer(self, answer: list[int]) -> Example:
        """The prompt as sampling sees it, and an answer that alone carries loss."""
        if answer and answer is self.answer:  # The row's own answer was not written after the cue.
            return replace(self, learned=[])
        return replace(self, prompt=self.prompt + self.cue, cue=[], answer=answer, learned=[])


def remove_middle(example: Example, budget: int) -> None:
    """Shorten a prompt where it hurts least, so that the task and the closing words stay."""
    head = budget // 2
    del example.cue[head:]
    extra = len(example.prompt) + len(example.cue) - budget
    if extra <= 0:
        return
    del example.prompt[head : head + extra]
    before = [place for place in example.learned if place < head]
    after = [place - extra for place in example.learned if place > head + extra]
    example.learned = before + after


def marked_text(example: Example, tokenizer: Any) -> str:
    """The example on one line, with the tokens that carry loss in ⟦ ⟧."""
    ids = example.prompt + example.answer
    with_loss = {*example.learned, *range(len(example.prompt), len(ids))}
    pieces = []
    shown = ""
    for has_loss, places in groupby(range(len(ids)), key=with_loss.__contains__):
        # Decoded on its own, a stretch would hide a space at its start.
        so_far = tokenizer.decode(ids[: max(places) + 1], clean_up_tokenization_spaces=False)
        piece = repr(so_far[len(shown) :])[1:-1]
        pieces.append(f"⟦{piece}⟧" if has_loss else piece)
        shown = so_far
    return "".join(pieces)


def show_example(example: Example, tokenizer: Any) -> None:
    """Print an example as the model sees it. Most silent faults show here."""
    about = "prompt, which the student will answer"
    if example.answer or example.learned:
        about = "example, with the tokens that carry loss in ⟦ ⟧"
    say(f"The first {about}:\n  {marked_text(example, tokenizer)}")
