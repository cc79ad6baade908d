"""The forward passes of decoding, a token at a time. The script's own loop picks the tokens."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.batch import Batch, Example
from ..distributed import to_device
from ..flags import UNLIMITED
from ..model.chunked_logits import Head, Vocabulary
from ..model.forward import Network, pad
from ..signals import signals
from ..types import Row
from .kv_cache import Cache
from .recurrent_states import CACHE_NAMES


class Decoder:
    """Gives each row's next logits; the caller picks the tokens. This one has no cache, and so fits any model."""

    forced_ids: Sequence[int] = ()  # what an encoder-decoder's answers must begin with, such as their language
    rescaled_after = UNLIMITED  # the length past which LongRoPE gives all of a row's positions another scale
    _drops_cheaply = False

    def __init__(
        self, net: Network, examples: Sequence[Example], limits: Sequence[int], vocabulary: Vocabulary
    ) -> None:
        self._net = net
        self._examples = examples
        self._limits = limits  # of each answer's tokens
        self._vocabulary = vocabulary
        self._taken = 0
        contexts = [net.context(example) for example in examples]
        self.history, _ = pad(contexts or [[0]], left=True)  # [B, tokens so far]

    def next_logits(self, tokens: Tensor | None) -> Tensor:
        """[B, V] after the prompts (`tokens` is None) or after one more token for each row, [B]."""
        with self._net.autocast():
            if tokens is None:
                logits = self._prefill()
            else:
                self.history = torch.cat([self.history, tokens[:, None]], 1)
                self._taken += 1
                is_stale = any(len(e.prompt) + self._taken - 1 == self.rescaled_after for e in self._examples)
                logits = self._prefill() if is_stale else self._step(tokens)
        if self._taken < len(self.forced_ids):
            logits = torch.full_like(logits, -math.inf)
            logits[:, self.forced_ids[self._taken]] = 0
        return self._vocabulary.of(logits)

    def call(self, pick: Callable[..., Tensor], logits: Tensor, history: Tensor, uniform: Tensor, *rest: Any) -> Tensor:
        """`pick(logits, history, uniform, *rest)`. On a GPU its kernels are recorded once, and then replayed."""
        return pick(logits, history, uniform, *rest)

    def keep(self, rows: Tensor) -> None:
        """Go on with these rows, in this order. A row may be named more than once."""
        self._keep(rows, rows.tolist())

    def drop_finished(self, running: Tensor) -> Tensor | slice:
        """Drop the rows at their limit, and when it pays those that aren't running. Returns the rest's new order."""
        has_room = [self._taken + 1 < limit for limit in self._limits]
        if all(has_room) and running.is_cuda and self._taken % 16:  # Looking at `running` makes the host wait.
            return slice(None)
        if not any(has_room) or signals.gives_up:
            return slice(0)
        runs = [runs and room for runs, room in zip(running.tolist(), has_room, strict=True)]
        count = sum(runs)
        too_few_ended = running.is_cuda and not self._drops_cheaply and count > len(runs) // 2
        if count == len(runs) or (too_few_ended and all(has_room)):
            return slice(None)

        spare = [row for row in range(count, len(runs)) if runs[row]]  # The last fill the holes, so that few move.
        order = [row if runs[row] else spare.pop(0) for row in range(count)]
        rows = to_device(order)
        if order:
            self._keep(rows, order)
        return rows

    def _keep(self, rows: Tensor, order: list[int]) -> None:
        """`order` is `rows` on the host."""
        self.history = self.history[rows]
        self._examples = [self._examples[row] for row in order]
        self._limits = [self._limits[row] for row in order]

    def _so_far(self) -> list[tuple[Example, list[int]]]:
        """Each row's example, and the tokens that it has been given."""
        if not self._taken:  # The host needn't wait for the device.
            return [(example, []) for example in self._examples]
        return list(zip(self._examples, self.history[:, -self._taken :].tolist(), strict=True))

    def _prefill(self) -> Tensor:
        """Read the rows from their start."""
        examples = [example.with_answer([*answer, 0]) for example, answer in self._so_far()]  # 0 is the token to come.
        hidden = self._net(Batch(examples)).hidden
        last_of_each_row = hidden.view(len(examples), self._taken + 1, -1)[:, -1]
        return Head(self._net)(last_of_each_row)

    def _step(self, tokens: Tensor) -> Tensor:
        return self._prefill()


class OwnCacheDecoder(Decoder):
    """The general path: rows padded on the left, and whatever cache the model makes for itself."""

    def _prefill(self) -> Tensor:
        net = self._net
        vectors, lead = net.soft_prompt()
        ids, self._mask = pad([lead + net.context(e) + answer for e, answer in self._so_far()], left=True)
        self._carried = net.encode(self._examples)  # the inputs that go from pass to pass
        self._takes_positions = "position_ids" in inspect.signature(net.hf.forward).parameters
        return self._run(ids, vectors)

    def _step(self, tokens: Tensor) -> Tensor:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None], None)

    def _run(self, ids: Tensor, vectors: Tensor | None) -> Tensor:
        inputs: Row = {"attention_mask": self._mask, "use_cache": True} | self._carried
        if self._takes_positions:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)
            inputs["position_ids"] = positions[:, -ids.shape[1] :]
        hidden, _, output = self._net.run(ids, vectors, **inputs)
        names = [name for name in CACHE_NAMES if name in output]
        if not names:
            raise NotImplementedError("it returns no cache")
        self._cache = self._carried[names[0]] = output[names[0]]
        return Head(self._net)(hidden[:, -1])

    def _keep(self, rows: Tensor, order: list[int]) -> None:
        prompts_before = list(map(id, self._examples))
        super()._keep(rows, order)
        self._mask = self._mask[rows]
        if not self._net.seq2seq:
            self._cache.reorder_cache(rows)
            return
        self._cache.self_attention_cache.reorder_cache(rows)
        if list(map(id, self._examples)) != prompts_before:  # Beams mostly swap within one prompt.
            self._cache.cross_attention_cache.reorder_cache(rows)
            encoded = self._carried["encoder_outputs"]
            self._carried["encoder_outputs"] = type(encoded)(last_hidden_state=encoded.last_hidden_state[rows])
            self._carried["attention_mask"] = self._carried["attention_mask"][rows]


class SlotDecoder(Decoder):
    """The fast path: a cache of ours, in which each row has a position of its own."""

    _drops_cheaply = True

    def __init__(
        self, net: Network, examples: Sequence[Example], limits: Sequence[int], vocabulary: Vocabulary, cache: Cache
    ) -> None:
        super().__init__(net, examples, limits, vocabulary)
        self._cache = cache
        self._vectors, self._lead = net.soft_prompt()

    @property
    def _length(self) -> int:
        """Of the longest row."""
        longest_prompt = max(len(example.prompt) for example in self._examples)
        return len(self._lead) + longest_prompt + self._taken

    def _make_room(self) -> None:
        if self._length > self._cache.positions:
            self._cache = self._cache.keep(list(range(len(self._examples))), self._length)

    def _prefill(self) -> Tensor:
        self._make_room()
        rows = [self._lead + example.prompt + answer for example, answer in self._so_far()]
        return self._cache.prefill(self._net, rows, self._vectors)

    def _step(self, tokens: Tensor) -> Tensor:
        self._make_room()
        return self._cache.step(self._net, tokens, self._cache.span(self._length))

    def _keep(self, rows: Tensor, order: list[int]) -> None:
        super()._keep(rows, order)
        self._cache = self._cache.keep(order, self._length)
