"""Attention over rows that are laid end to end, so that no padding is computed.

Queries are [B, heads, tokens, D] and results [B, tokens, heads, D], as transformers has them. Keys and values may
have fewer heads. `options` are what the layer passes: `scaling`, `dropout`, `softcap`, `sliding_window`, and the
attention sinks `s_aux`.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from ..distributed import to_device
from ..types import Row

BY_LAYOUT = "plainkd_packed"  # the name by which transformers knows `_attend_by_layout`


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Row) -> Tensor:
    """Ordinary attention, on any device. With no mask it is causal."""
    scale = options.get("scaling") or q.shape[-1] ** -0.5
    dropout = options.get("dropout", 0.0)
    cap, sinks = options.get("softcap"), options.get("s_aux")
    group = q.shape[1] // k.shape[1]
    if group > 1:
        k = k.repeat_interleave(group, 1)
        v = v.repeat_interleave(group, 1)
    if not cap and sinks is None:
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=mask is None, scale=scale)
        return out.transpose(1, 2)

    scores = q @ k.mT * scale
    if cap:
        scores = (scores / cap).tanh() * cap
    if mask is None:
        mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
    scores = (scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask).float()
    weights = scores.softmax(-1)
    if sinks is not None:  # Each head's sink takes its share of the attention, and has no value.
        weights = weights * (scores.logsumexp(-1, keepdim=True) - sinks.view(q.shape[1], -1, 1)).sigmoid()
    return (F.dropout(weights, dropout).to(v.dtype) @ v).transpose(1, 2)


FLASH_LIMITS = "it takes only 16-bit heads of 8, 16, ... 256, with no soft cap or sinks"


def flash_takes(q: Tensor, v: Tensor, options: Row) -> bool:
    size = q.shape[-1]
    usual_heads = size == v.shape[-1] and size in range(8, 257, 8)
    is_plain = not options.get("softcap") and options.get("s_aux") is None
    lacks_backward = size > 192 and options.get("dropout")  # On a 4090 or an L40S, that kernel silently does nothing.
    return usual_heads and v.dtype.itemsize == 2 and is_plain and not lacks_backward


def flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    options: Row,
    keys_used: Tensor | None = None,
) -> Tensor:
    """Causal attention within each row, in one kernel. All three are [tokens, heads, D], and so is the result.

    `starts` and `longest` describe the queries' rows and the keys' rows. torch's `varlen_attn` calls the same
    operator, but doesn't pass dropout on.
    """
    window = options.get("sliding_window")
    out, *_ = torch.ops.aten._flash_attention_forward(
        q.to(v.dtype),
        k.to(v.dtype),
        v,
        *starts,
        *longest,
        dropout_p=options.get("dropout", 0.0),
        is_causal=True,
        return_debug_mask=False,
        scale=options.get("scaling"),
        window_size_left=window - 1 if window else None,
        window_size_right=0 if window else None,
        seqused_k=keys_used,
    )
    return out


def _shared_indices(rows: Sequence[list[int]]) -> list[int]:
    """Number the rows' tokens, giving one number to those that have the same id and the same tokens before them."""
    known: dict[tuple[int, int], int] = {}
    indices = []
    for row in rows:
        index = -1
        for token in row:
            index = known.setdefault((index, token), len(known))
            indices.append(index)
    return indices


def _in_groups(lengths: Sequence[int]) -> list[list[int]]:
    """Without flash attention, short rows share a call, which costs more than their arithmetic."""
    groups: list[list[int]] = []
    for length in lengths:
        if not groups or sum(groups[-1]) + length > 128:
            groups.append([])
        groups[-1].append(length)
    return groups


def _mask(lengths: list[int], window: int | None) -> Tensor | None:
    """What each token of these rows attends to, unless that is everything before it."""
    if len(lengths) == 1 and lengths[0] <= (window or lengths[0]):
        return None
    row = to_device(np.repeat(np.arange(len(lengths)), lengths))
    return (row[:, None] == row).tril().triu(1 - (window or len(row)))


class PackedRows:
    """Rows laid end to end, as a batch of one. Each attends only to itself.

    Rows that begin alike, under one template or soft prompt, may `share` that beginning, and the model reads it once.
    """

    def __init__(self, rows: Sequence[list[int]], share: bool, use_flash: bool) -> None:
        self.lengths = [len(row) for row in rows]
        self._use_flash = use_flash
        self._groups = _in_groups(self.lengths)
        self._masks: dict[int | None, list[Tensor | None]] = {}  # of the groups, by a layer's window
        self.flash_served = False  # any layer so far
        ids = np.fromiter(chain(*rows), np.int64)
        positions = np.concatenate([np.arange(length) for length in self.lengths])
        indices = np.array(_shared_indices(rows)) if share else np.arange(len(ids))
        _, firsts = np.unique(indices, return_index=True)

        self.starts = to_device([0, *accumulate(self.lengths)], torch.int32)
        self.ids = to_device(ids[None, firsts])  # what the model reads, [1, different tokens]
        self.positions = to_device(positions[None, firsts])
        self.indices = to_device(indices)  # where each of the rows' tokens is among those
        self._firsts = to_device(firsts)  # and the way back, to each one's first copy

    def attend(self, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        if len(self._firsts) == len(self.indices):
            return self._attend_within_rows(q, k, v, options)
        out = self._attend_within_rows(self._spread(q), self._spread(k), self._spread(v), options)
        return out.index_select(1, self._firsts)

    def _spread(self, x: Tensor) -> Tensor:
        """Give each row its copy of the shared tokens. Their gradients add up in fp32, and on a CPU in fixed order."""
        tokens = x.transpose(1, 2)
        if x.requires_grad:
            tokens = tokens.float()
        copies = tokens.index_select(1, self.indices)
        return copies.transpose(1, 2).to(x.dtype)

    def _attend_within_rows(self, q: Tensor, k: Tensor, v: Tensor, options: Row) -> Tensor:
        if self._use_flash and flash_takes(q, v, options):
            self.flash_served = True
            q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
            longest = max(self.lengths)
            return flash(q, k, v, (self.starts, self.starts), (longest, longest), options)[None]

        window = options.get("sliding_window")
        if window not in self._masks:
            self._masks[window] = [_mask(lengths, window) for lengths in self._groups]
        parts = (x.split(list(map(sum, self._groups)), 2) for x in (q, k, v))
        return torch.cat(list(map(partial(attention, options=options), *parts, self._masks[window])), 1)


@torch.compiler.disable  # The compiler would specialise on the rows' number and lengths.
def _attend_by_layout(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, _: None, **options: Any) -> Any:
    """What transformers calls for attention on the fast path. `layout` is packed rows, or a decoder's cache."""
    if "sliding_window" not in options and getattr(layer.config, "sliding_window", None):
        raise NotImplementedError("only its mask knows of its window")  # A few tokens would not show that.
    if options.get("s_aux") is not None and torch.is_grad_enabled():  # Packed, they would be trained a row at a time.
        raise NotImplementedError("it has attention sinks")
    out = options["layout"].attend(layer, q, k, v, options)
    return out.contiguous(), None


transformers.AttentionInterface.register(BY_LAYOUT, _attend_by_layout)
