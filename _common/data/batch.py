"""A row as token ids, and examples in micro-batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor, float32, float64

from ..distributed import gather, say, to_device
from ..errors import Mistake
from ..flags import UNLIMITED
from ..types import Row, T


@dataclass
class Example:
    prompt: list[int]
    answer: list[int]  # with its stop token, unless it was truncated
    learned: list[int] = field(default_factory=list)  # places in the prompt that carry loss, such as earlier replies
    text: str = ""  # the prompt
    references: list[str] = field(default_factory=list)
    row: Row = field(default_factory=dict)  # the prompt's fields, and those that weight, group or check the answer
    place: int = 0  # in the step's global batch, or in the split being evaluated
    columns: Row = field(default_factory=dict)  # the row's other fields, as the file has them
    index: int = 0  # of the row among its split's sources, counted from 0
    cue: list[int] = field(default_factory=list)  # the generation prompt's last tokens, if a finished turn lacks them
    limit: int = UNLIMITED  # the most tokens to sample for it, which its split decides
    kind: str = ""  # of its split's task, which says how an answer is judged

    def with_answer(self, answer: list[int]) -> Example:
        """The example with another answer, after the whole generation prompt. Only that answer carries loss."""
        if answer and answer is self.answer:  # The row's own answer doesn't follow the whole generation prompt.
            return replace(self, learned=[])
        return replace(self, prompt=self.prompt + self.cue, cue=[], answer=answer, learned=[])


def remove_middle(example: Example, max_length: int) -> None:
    """Truncate a prompt in its middle, so that the task at its start and the generation prompt both stay."""
    head = max_length // 2
    del example.cue[head:]
    extra = len(example.prompt) + len(example.cue) - max_length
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
    before: list[int] = []  # Decoded without the one before it, a stretch would hide a space at its start.
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    for has_loss, places in groupby(range(len(ids)), key=with_loss.__contains__):
        stretch = [ids[place] for place in places]
        piece = repr(decode(before + stretch)[len(decode(before)) :])[1:-1]
        pieces.append(f"⟦{piece}⟧" if has_loss else piece)
        before = stretch
    return "".join(pieces)


def show_example(example: Example, tokenizer: Any) -> None:
    """Print an example as the model sees it. Most mistakes in the data show here."""
    about = "prompt, which the student will answer"
    if example.answer or example.learned:
        about = "example, with the tokens that carry loss in ⟦ ⟧"
    say(f"The first {about}:\n  {marked_text(example, tokenizer)}")


# --- Micro-batches ---


class Batch:
    """Examples for one forward pass, and their N target positions, found from lengths and never from token ids."""

    def __init__(self, examples: Sequence[Example], whole_prompt: bool = False) -> None:
        self.examples = examples or [Example([0], [])]  # A rank with nothing to do must still join every pass.
        self.derived: dict[Any, Any] = {}  # what models have worked out from this batch, for their next passes
        self._given = examples
        self.whole_prompt = whole_prompt
        scored = []
        for row, example in enumerate(examples):
            ids = example.prompt + example.answer
            learned = {*example.learned, *range(len(example.prompt), len(ids))}
            for i in range(1, len(ids)):
                if whole_prompt or i in learned:
                    scored.append((row, i - 1, ids[i], i in learned))
        self._targets = [(row, label) for row, _, label, _ in scored]
        self.answer_tokens = sum(in_answer for *_, in_answer in scored)
        self.row, self.column, self.labels, in_answer = to_device(scored).view(-1, 4).T  # [N] each
        self.in_answer = in_answer.bool()  # all true, unless the prompt's tokens are targets too

    def with_examples(self, change: Callable[[Example], Example]) -> Batch:
        """The batch with each example changed, but the same target tokens, so that both batches' logits line up."""
        batch = Batch([change(example) for example in self._given], self.whole_prompt)
        if batch._targets != self._targets:
            raise Mistake(
                "the two prompts of a row differ in tokens that carry loss, so their logits don't line up. "
                "Put loss on the answers alone"
            )
        return batch

    def with_prompts(self, prompt_of: Callable[[Example], list[int]]) -> Batch:
        """The same answers after other prompts. Earlier replies that carry loss must stay as far from the end."""

        def change(example: Example) -> Example:
            prompt = prompt_of(example)
            shift = len(prompt) - len(example.prompt)
            return replace(example, prompt=prompt, learned=[i + shift for i in example.learned])

        return self.with_examples(change)

    def at_positions(self, number_of: Callable[[Example], float]) -> Tensor:
        """A number for each example, at each of its target positions: [N]."""
        numbers = to_device([number_of(example) for example in self._given], float32)
        return numbers[self.row]

    def along_answers(self, numbers_of: Callable[[Example], Sequence[float]]) -> Tensor:
        """Each example's numbers, one for each of its target positions, end to end: [N]."""
        numbers = [number for example in self._given for number in numbers_of(example)]
        if len(numbers) != len(self._targets):
            raise ValueError(f"{len(numbers)} numbers were given for {len(self._targets)} target positions")
        return to_device(numbers, float32)

    def by_example(self, values: Tensor) -> list[tuple[Example, list[Any]]]:
        """The reverse of `along_answers`: each example with its rows of `values`, on the host."""
        parts: list[list[Any]] = [[] for _ in self._given]
        for (row, _), value in zip(self._targets, values.tolist(), strict=True):
            parts[row].append(value)
        return list(zip(self._given, parts, strict=True))

    def per_answer(self, values: Tensor) -> Tensor:
        """The sum over each example's target positions: [N] -> [B]."""
        return values.new_zeros(len(self._given)).index_add(0, self.row, values)


def length(example: Example) -> int:
    return len(example.prompt) + len(example.answer)


def uniform_numbers(examples: Sequence[Example], key: Sequence[int], count: int) -> Tensor:
    """Random numbers in [0, 1) for sampling, [B, count]. They depend on `key` and the row's place, not its rank.

    An example that appears several times gets different numbers each time.
    """
    repeats: Counter[int] = Counter()
    draws = np.empty((len(examples), count))
    for row, example in enumerate(examples):
        repeat = [0, repeats[example.place]] if repeats[example.place] else []
        draws[row] = np.random.default_rng([example.place, *key, *repeat]).random(count)
        repeats[example.place] += 1
    return to_device(draws, float64)


def split_in_step(items: Sequence[T], size: int | None) -> list[Sequence[T]]:
    """Lists of at most `size` items: as many lists on every rank, since the ranks run their passes together."""
    most = max(1, *gather(len(items)))
    size = size or most
    return [items[start : start + size] for start in range(0, most, size)]


def micro_batches(
    examples: Sequence[Example], size: int, tokens: int, padded: bool, alone_from: int, whole_prompt: bool
) -> list[Batch]:
    """Micro-batches of at most `size` rows and `tokens` tokens, or of one longer row. All ranks get equally many.

    Padding counts if the model can't pack its rows. A row of `alone_from` tokens or more shares a pass with no other.
    """
    parts: list[list[Example]] = []
    used = padding = 0
    for example in sorted(examples, key=length, reverse=True):
        used += length(example)
        if parts and padded:
            padding += length(parts[-1][0]) - length(example)
        is_full = not parts or len(parts[-1]) == size or length(parts[-1][0]) >= alone_from
        if is_full or used + padding > tokens or padding > tokens // 8:  # More padding costs more than another pass.
            parts.append([])
            used, padding = length(example), 0
        parts[-1].append(example)
    count = max(1, *gather(len(parts)))
    parts += [[]] * (count - len(parts))
    return [Batch(part, whole_prompt) for part in parts]
