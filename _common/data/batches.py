"""Examples cut into forward passes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, float32

from ..aliases import T
from ..errors import Mistake
from ..ranks import gather, to_device
from .examples import Example


class Batch:
    """Examples for one forward pass, and the N positions that are scored. These come from lengths, never from ids."""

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
        self.in_answer = in_answer.bool()  # all true, unless the whole prompt is scored too

    def with_examples(self, change: Callable[[Example], Example]) -> "Batch":
        """The batch with each example changed, but the same tokens scored, so that the two's logits line up."""
        batch = Batch([change(example) for example in self._given], self.whole_prompt)
        if batch._targets != self._targets:
            raise Mistake(
                "the two prompts of a row differ in tokens that carry loss, so their logits don't line up. "
                "Put loss on the answers alone"
            )
        return batch

    def with_prompts(self, prompt_of: Callable[[Example], list[int]]) -> "Batch":
        """The same answers after other prompts. Earlier replies that carry loss must stay as far from the end."""

        def change(example: Example) -> Example:
            prompt = prompt_of(example)
            shift = len(prompt) - len(example.prompt)
            return replace(example, prompt=prompt, learned=[i + shift for i in example.learned])

        return self.with_examples(change)

    def at_positions(self, number_of: Callable[[Example], float]) -> Tensor:
        """A number for each example, at each of its scored positions: [N]."""
        numbers = to_device([number_of(example) for example in self._given], float32)
        return numbers[self.row]

    def along_answers(self, numbers_of: Callable[[Example], Sequence[float]]) -> Tensor:
        """Each example's numbers, one for each of its scored positions, end to end: [N]."""
        numbers = [number for example in self._given for number in numbers_of(example)]
        if len(numbers) != len(self._targets):
            raise ValueError(f"{len(numbers)} numbers were given for {len(self._targets)} scored positions")
        return to_device(numbers, float32)

    def by_example(self, values: Tensor) -> list[tuple[Example, list[Any]]]:
        """The reverse of `along_answers`: each example with its rows of `values`, on the host."""
        parts: list[list[Any]] = [[] for _ in self._given]
        for (row, _), value in zip(self._targets, values.tolist(), strict=True):
            parts[row].append(value)
        return list(zip(self._given, parts, strict=True))

    def per_answer(self, values: Tensor) -> Tensor:
        """The sum over each example's scored positions: [N] -> [B]."""
        return values.new_zeros(len(self._given)).index_add(0, self.row, values)


def length(example: Example) -> int:
    return len(example.prompt) + len(example.answer)


def split_in_step(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Lists of at most `size` items: as many lists on every rank, since the ranks run their passes together."""
    most = max(gather(len(items)))
    count = max(1, math.ceil(most / size))
    return [items[i * size : (i + 1) * size] for i in range(count)]


def micro_batches(examples: Sequence[Example], size: int, whole_prompt: bool = False) -> list[Batch]:
    """Of `size` rows each. Sorted by length, which leaves little padding to the models that can't pack their rows."""
    ordered = sorted(examples, key=length, reverse=True)
    return [Batch(part, whole_prompt) for part in split_in_step(ordered, size)]


def token_batches(examples: Sequence[Example], budget: int, padded: bool, whole_prompt: bool = False) -> list[Batch]:
    """Of at most `budget` tokens each, padding included, or else of one row. As many on every rank."""
    parts: list[list[Example]] = []
    tokens = padding = 0
    for example in sorted(examples, key=length, reverse=True):
        tokens += length(example)
        if parts and padded:
            padding += length(parts[-1][0]) - length(example)
        # Past an eighth of the budget, padding costs more than another pass would.
        if not parts or tokens + padding > budget or padding > budget // 8:
            parts.append([])
            tokens, padding = length(example), 0
        parts[-1].append(example)
    count = max(1, *gather(len(parts)))
    parts += [[]] * (count - len(parts))
    return [Batch(part, whole_prompt) for part in parts]
