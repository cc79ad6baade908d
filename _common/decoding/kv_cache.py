"""The KV cache: the keys and values that decoding keeps, and attention over them."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..distributed import device, to_device
from ..model.chunked_logits import Head
from ..model.forward import Network, pad
from ..model.fusion import fused_rope
from ..model.memory import PREFILL_TOKENS, next_power_of_two
from ..model.packed_attention import PackedRows, attention, flash, flash_takes
from ..model.probes import compare
from ..types import Row
from .recurrent_states import States, new_cache


class Cache:
    """A slot for each position of each row. It is allocated once and never moves, as a CUDA graph needs.

    With `use_flash`, each layer that can takes flash attention. `padded` is for a model that can't read packed rows.
    """

    def __init__(self, rows: int, positions: int, use_flash: bool, padded: bool = False) -> None:
        self.rows = rows
        self.positions = positions
        self.use_flash = use_flash
        self.padded = padded
        self.filled = torch.zeros(rows, dtype=torch.long, device=device())  # of each row; 0 for one not in use
        self.states = States(rows)
        self.layers: dict[nn.Module, Slots] = {}

    @property
    def nbytes(self) -> int:
        return sum(held.nbytes for held in [*self.states.tensors, *(slots.tensor for slots in self.layers.values())])

    def slots(self, layer: nn.Module, like: Tensor, takes_flash: bool) -> Slots:
        if layer not in self.layers:
            heads, size = like.shape[-2:]
            if takes_flash:
                tensor = like.new_zeros(2, self.rows, self.positions, heads, size)
            else:  # Ordinary attention is faster where each head's keys lie together.
                tensor = like.new_zeros(2, self.rows, heads, self.positions, size).transpose(2, 3)
            self.layers[layer] = Slots(tensor, takes_flash)
        return self.layers[layer]

    def span(self, length: int) -> int:
        """The positions that a step looks at, if the longest row has `length`. On a GPU each span is a graph."""
        if all(slots.takes_flash for slots in self.layers.values()):  # That kernel finds each row's own length.
            return self.positions
        return min(self.positions, max(256, next_power_of_two(length))) if self.filled.is_cuda else length

    @torch.compiler.set_stance("force_eager")  # One pass among hundreds is not worth compiling.
    def prefill(self, net: Network, rows: list[list[int]], vectors: Tensor | None) -> Tensor:
        """Read the prompts, a few at a time, and give the logits that follow them, [B, V]."""
        self.filled.copy_(to_device([len(row) for row in rows] + [0] * (self.rows - len(rows))))
        size = max(1, PREFILL_TOKENS // max(map(len, rows)))
        read = self._read_padded if self.padded else self._read_packed
        parts = [read(net, rows[first : first + size], first, vectors) for first in range(0, len(rows), size)]
        return Head(net)(torch.cat(parts))

    def _read_packed(self, net: Network, rows: list[list[int]], first: int, vectors: Tensor | None) -> Tensor:
        packed = PackedRows(rows, share=True, use_flash=self.use_flash)
        hidden, *_ = net.run(packed.ids, vectors, position_ids=packed.positions, layout=_Prefill(self, packed, first))
        return hidden[0, packed.indices[packed.starts[1:] - 1]]

    def _read_padded(self, net: Network, rows: list[list[int]], first: int, vectors: Tensor | None) -> Tensor:
        """The padding is on the left, so that each row's states are those after its own last token."""
        ids, mask = pad(rows, left=True)
        layout = _PaddedPrefill(self, PackedRows(rows, share=False, use_flash=self.use_flash), first)
        states = new_cache(net.hf)
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        hidden, *_ = net.run(ids, vectors, attention_mask=mask, position_ids=positions, layout=layout, **states)
        if any(given.attention_layers > len(self.layers) for given in states.values()):
            raise NotImplementedError("it computes attention in a way of its own")
        self.states.store(states, slice(first, first + len(rows)))
        return hidden[:, -1]

    def step(self, net: Network, tokens: Tensor, span: int) -> Tensor:
        """The logits after one more token for each of the first rows."""
        layout = _Step(self, len(tokens), span)
        states = self.states.of_first(len(tokens))
        with fused_rope(net.hf):
            hidden, *_ = net.run(tokens[:, None], position_ids=layout.position[:, None], layout=layout, **states)
        layout.position += layout.position > 0  # A graph's spare rows stay empty.
        return Head(net)(hidden[:, 0])

    def keep(self, rows: list[int], length: int) -> Cache:
        """A cache whose first rows are these, up to `length`: this one, unless it has too few rows or positions."""
        cache = self
        if len(rows) > self.rows or length > self.positions:
            cache = Cache(len(rows), self.positions * (1 + (length > self.positions)), self.use_flash, self.padded)
            length = min(length, self.positions)
        moves = [(old, new) for new, old in enumerate(rows) if old != new or cache is not self]
        if moves:
            old, new = to_device(moves).T
            for layer, slots in self.layers.items():
                cache.slots(layer, *slots).tensor[:, new, :length] = slots.tensor[:, old, :length]
            cache.states.store(self.states.of_first(self.rows), new, old)
            cache.filled[new] = self.filled[old]
        cache.filled[len(rows) :].zero_()
        return cache


class Slots(NamedTuple):
    tensor: Tensor  # a layer's keys and values, [2, rows, positions, key heads, D]
    takes_flash: bool


class _Prefill:
    """The layout of the prompts' pass: packed rows, whose keys and values are stored on the way."""

    def __init__(self, cache: Cache, packed: PackedRows, first_row: int) -> None:
        self._cache = cache
        self._packed = packed
        self._row = to_device([row for row, length in enumerate(packed.lengths, first_row) for _ in range(length)])
        self._position = packed.positions[0, packed.indices]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        new = torch.cat([k.to(v.dtype), v]).transpose(1, 2)  # [2, different tokens, key heads, D]
        slots = self._cache.slots(layer, new, self._cache.use_flash and flash_takes(q, v, options))
        slots.tensor[:, self._row, self._position] = new[:, self._packed.indices]
        return self._packed.attend(layer, q, k, v, options)


class _PaddedPrefill(_Prefill):
    """The same for rows that are padded on the left. Attention alone sees them packed."""

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each token that is no padding."""
        lengths = self._packed.lengths
        places = [(row, column) for row, length in enumerate(lengths) for column in range(-length, 0)]
        return to_device(places).T.unbind()  # type: ignore[return-value]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        packed = [x.transpose(1, 2)[self._places].transpose(0, 1)[None] for x in (q, k, v)]
        out = super().attend(layer, packed[0], packed[1], packed[2], options)[0]
        return out.new_zeros(len(q), q.shape[2], *out.shape[1:]).index_put_(self._places, out)


class _Step:
    """The layout of a later pass: one token for each row, which attends to that row's slots."""

    def __init__(self, cache: Cache, rows: int, span: int) -> None:
        self._cache = cache
        self._span = span
        self._row = torch.arange(rows, device=device())
        self.position = cache.filled[:rows]

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        slots, takes_flash = self._cache.layers[layer]
        slots[:, self._row, self.position] = torch.stack([k.to(v.dtype), v]).squeeze(3)
        keys, values = slots[:, : len(q)]
        return (self._attend_to_filled if takes_flash else self._attend_under_mask)(q, keys, values, options)

    def _attend_to_filled(self, q: Tensor, keys: Tensor, values: Tensor, options: Row) -> Tensor:
        """The kernel takes each row's length from the device, and reads no slot beyond it."""
        starts, used = self._extents
        longest = (1, self._cache.positions)
        out = flash(q.squeeze(2), keys.flatten(0, 1), values.flatten(0, 1), starts, longest, options, used)
        return out[:, None]

    def _attend_under_mask(self, q: Tensor, keys: Tensor, values: Tensor, options: Row) -> Tensor:
        keys = keys[:, : self._span].transpose(1, 2)
        values = values[:, : self._span].transpose(1, 2)
        age, visible = self._ages
        if options.get("sliding_window"):
            visible = visible & (age < options["sliding_window"])
        rows, heads, _, size = q.shape
        grouped = q.to(keys.dtype).reshape(
            rows, keys.shape[1], -1, size
        )  # Heads that share keys pose as several queries.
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
        """How many tokens ago each slot was written, [B, 1, 1, span], and whether it has been."""
        age = self.position.view(-1, 1, 1, 1) - torch.arange(self._span, device=device())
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
