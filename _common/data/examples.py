"""A row as token ids."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import pairwise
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

    def with_answer(self, answer: list[int]) -> Example:
        return replace(self, answer=answer, learned=[])


def show_example(example: Example, tokenizer: Any) -> None:
    """Print an example as the model sees it. Most silent faults show here."""
    ids, learned = example.prompt + example.answer, set(example.learned)
    marks = [False, *(i >= len(example.prompt) or i in learned for i in range(len(ids))), False]
    edges = [0, *(i for i in range(len(ids) + 1) if marks[i] != marks[i + 1]), len(ids)]
    pieces = [repr(tokenizer.decode(ids[start:end]))[1:-1] for start, end in pairwise(edges)]
    text = "".join(f"⟦{piece}⟧" if i % 2 else piece for i, piece in enumerate(pieces))
    about = "example, with the tokens that carry loss in ⟦ ⟧" if any(marks) else "prompt, which the student will answer"
    say(f"The first {about}:\n  {text}")
