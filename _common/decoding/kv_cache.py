"""The KV cache: the keys and values that decoding keeps, and attention over them."""

from functools import cached_property

import torch
from torch import Tensor, nn

from ..distributed import device, to_device
from ..model.chunked_logits import Head
from ..model.forward import Network
from ..model.memory import PREFILL_TOKENS
from ..model.packed_attention import FLASH_LIMITS, PackedRows, attention, flash, flash_takes
from ..model.probes import compare
from ..types import Row


class Cache:
    """A slot for each position of each row. It is allocated once and never moves, as a CUDA graph needs."""

    def __init__(self, rows: int, positions: int, use_flash: bool) -> None:
        self.rows = rows
        self.positions = positions
        self.use_flash = use_flash
        self.filled = torch.zeros(rows, dtype=torch.long, device=device())  # of each row; 0 for one not in use
        self._layers: dict[nn.Module, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(slots.nbytes for slots in self._layers.values())

    def slots(self, layer: nn.Module, like: Tensor) -> Tensor:
        """A layer's keys and values, [2, rows, positions, key heads, D]."""
        if layer not in self._layers:
            heads, size = like.shape[-2:]
            if self.use_flash:
                self._layers[layer] = like.new_zeros(2, self.rows, self.positions, heads, size)
            else:  # Ordinary attention is faster where each head's keys lie together.
                self._layers[layer] = like.new_zeros(2, self.rows, heads, self.positions, size).transpose(2, 3)
        return self._layers[layer]

    @torch.compiler.set_stance("force_eager")  # One pass among hundreds is not worth compiling.
    def prefill(self, net: Network, rows: list[list[int]], vectors: Tensor | None) -> Tensor:
        """Read the prompts, a few at a time, and give the logits that follow them, [B, V]."""
        self.filled.copy_(to_device([len(row) for row in rows] + [0] * (self.rows - len(rows))))
        size = max(1, PREFILL_TOKENS // max(map(len, rows)))
        last_states = []
        for first in range(0, len(rows), size):
            packed = PackedRows(rows[first : first + size], share=True, use_flash=net.paths.flash)
            layout = _Prefill(self, packed, first)
            hidden, *_ = net.run(packed.ids, vectors, position_ids=packed.positions, layout=layout)
            last_states.append(hidden[0, packed.indices[packed.starts[1:] - 1]])
        return Head(net)(torch.cat(last_states))

    def step(self, net: Network, tokens: Tensor, length: int) -> Tensor:
        """The logits after one more token for each of the first rows, none of which is over `length` long.

        It doesn't count the tokens as filled, and so may be repeated.
        """
        layout = _Step(self, len(tokens), length)
        hidden, *_ = net.run(tokens[:, None], position_ids=layout.position[:, None], layout=layout)
        return Head(net)(hidden[:, 0])

    def keep(self, rows: list[int], length: int) -> "Cache":
        """A cache whose first rows are these, up to `length`: this one, unless there are too many."""
        cache = self if len(rows) <= self.rows else Cache(len(rows), self.positions, self.use_flash)
        moves = [(old, new) for new, old in enumerate(rows) if old != new or cache is not self]
        if moves:
            old, new = to_device(moves).T
            for layer, slots in self._layers.items():
                cache.slots(layer, slots)[:, new, :length] = slots[:, old, :length]
            cache.filled[new] = self.filled[old]
        cache.filled[len(rows) :].zero_()
        return cache


class _Prefill:
    """The layout of the prompts' pass: packed rows, whose keys and values are stored on the way."""

    def __init__(self, cache: Cache, packed: PackedRows, first_row: int) -> None:
        self._cache = cache
        self._packed = packed
        self._row = to_device([row for row, length in enumerate(packed.lengths, first_row) for _ in range(length)])
        self._position = packed.positions[0, packed.indices]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        new = torch.cat([k.to(v.dtype), v]).transpose(1, 2)  # [2, different tokens, key heads, D]
        self._cache.slots(layer, new)[:, self._row, self._position] = new[:, self._packed.indices]
        return self._packed.attend(layer, q, k, v, options)


class _Step:
    """The layout of a later pass: one token for each row, which attends to that row's slots."""

    def __init__(self, cache: Cache, rows: int, length: int) -> None:
        self._cache = cache
        self._length = length
        self._row = torch.arange(rows, device=device())
        self.position = cache.filled[:rows]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        new = torch.stack([k.to(v.dtype), v]).squeeze(3)  # [2, B, key heads, D]
        slots = self._cache.slots(layer, new)
        slots[:, self._row, self.position] = new
        keys, values = slots[:, : len(q)]
        if self._cache.use_flash:
            return self._attend_to_filled(q, keys, values, options)
        return self._attend_under_mask(q, keys, values, options)

    def _attend_to_filled(self, q: Tensor, keys: Tensor, values: Tensor, options: Row) -> Tensor:
        """The kernel takes each row's length from the device, and reads no slot beyond it."""
        if not flash_takes(q, values, options):
            raise NotImplementedError(FLASH_LIMITS)
        starts, used = self._extents
        longest = (1, self._cache.positions)
        out = flash(q.squeeze(2), keys.flatten(0, 1), values.flatten(0, 1), starts, longest, options, used)
        return out[:, None]

    def _attend_under_mask(self, q: Tensor, keys: Tensor, values: Tensor, options: Row) -> Tensor:
        keys = keys[:, : self._length].transpose(1, 2)
        values = values[:, : self._length].transpose(1, 2)
        age, visible = self._ages
        if options.get("sliding_window"):
            visible = visible & (age < options["sliding_window"])
        rows, heads, _, size = q.shape
        grouped = q.reshape(rows, keys.shape[1], -1, size)  # Heads that share keys pose as several queries.
        out = attention(grouped, keys, values, visible, options)
        return out.transpose(1, 2).reshape(rows, 1, heads, size)

    @cached_property
    def _extents(self) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """Where each row's query and its slots start, and how many of those it has in use."""
        query_starts = torch.arange(len(self._row) + 1, dtype=torch.int32, device=device())
        slot_starts = query_starts * self._cache.positions
        return (query_starts, slot_starts), self.position.int() + 1

    @cached_property
    def _ages(self) -> tuple[Tensor, Tensor]:
        """How many tokens ago each slot was written, [B, 1, 1, length], and whether it has been."""
        age = self.position.view(-1, 1, 1, 1) - torch.arange(self._length, device=device())
        return age, age >= 0


def check_long_rows(dtype: torch.dtype) -> None:
    """Flash attention splits a long row's slots among several blocks, which the probes' few tokens never make it do."""
    numbers = torch.randn(2, 3, 1024, 2, 64, generator=torch.Generator().manual_seed(0)).to(device(), dtype)
    keys, values = numbers
    queries = keys[:, :4, :1]  # Any numbers will do: [3 rows, 4 heads, 1 token, D]
    cache = Cache(3, 1024, use_flash=True)
    cache.filled.copy_(to_device([1000, 300, 5]))
    step = _Step(cache, 3, 1024)
    found = step._attend_to_filled(queries, keys, values, {})
    expected = step._attend_under_mask(queries, keys, values, {})
    compare(found.flatten(0, 2), expected.flatten(0, 2), dtype, "results for long rows")
