"""Examples cut into forward passes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from ..aliases import T
from ..ranks import device, gather
from .examples import Example


class Batch:
    """Examples for one forward pass, and the N positions that are scored. These come from lengths, never from ids."""

    def __init__(self, examples: Sequence[Example], whole_prompt: bool = False) -> None:
        self.examples = examples or [Example([0], [])]  # A rank with nothing to do must still join every pass.
        scored = []
        for row, example in enumerate(self.examples):
            ids, learned = example.prompt + example.answer, set(example.learned)
            learned.update(range(len(example.prompt), len(ids)))
            scored += [(row, i - 1, ids[i], i in learned) for i in range(1, len(ids)) if whole_prompt or i in learned]
        table = torch.tensor(scored, dtype=torch.long, device=device()).view(-1, 4)
        self.row, self.column, self.labels = table[:, 0], table[:, 1], table[:, 2]  # [N] each
        self.in_answer = table[:, 3].bool()  # all true, unless the whole prompt is scored too
        self.answer_tokens = sum(position[3] for position in scored)


def split_in_step(items: Sequence[T], size: int) -> list[Sequence[T]]:
    """Lists of at most `size` items: as many lists on every rank, since the ranks run their passes together."""
    count = max(1, math.ceil(max(gather(len(items))) / size))
    return [items[i * size : (i + 1) * size] for i in range(count)]


def micro_batches(examples: Sequence[Example], size: int, whole_prompt: bool = False) -> list[Batch]:
    """Sorted by length, which leaves little padding to the models that can't pack their rows."""
    ordered = sorted(examples, key=lambda example: -len(example.prompt) - len(example.answer))
    return [Batch(part, whole_prompt) for part in split_in_step(ordered, size)]
