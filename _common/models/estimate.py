"""Will it fit? The peak memory of one GPU, from the weights' shapes and the rows' lengths. It needs no GPU."""

import copy
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ..args import Args
from ..data.splits import Data
from ..flags import option
from ..ranks import say
from .chunks import CHUNK_LOGITS
from .memory import activation_bytes_per_token, cache_bytes_per_token, passing_bytes_per_token, tokens_within
from .weights import compute_dtype

_GIB = 2**30
_USABLE = 0.9  # The rest of a GPU goes to CUDA's context, NCCL and the allocator's gaps.
_COLUMNS = ("weights", "optimizer", "gradients", "activations", "logits", "decoding")

Bytes = Counter[str]  # by column


def _bytes(**columns: float) -> Bytes:
    return Counter({name: int(size) for name, size in columns.items()})


@dataclass
class _Shape:
    """How many weights a model has."""

    model: Any
    frozen: int = 0
    trained: int = 0
    table: int = 0  # in the embedding, or in the head
    gathered: int = 0  # whole at one time under FSDP: two layers, and what lies outside the layers

    def __post_init__(self) -> None:
        blocks: Counter[str] = Counter()
        for key, weight in self.model.all_weights.items():
            if weight.requires_grad:
                self.trained += weight.numel()
            else:
                self.frozen += weight.numel()
            layer = re.match(r"hf\..*?\.\d+\.", key)
            blocks[layer[0] if layer else ""] += weight.numel()
        self.gathered = blocks.pop("", 0) + 2 * max(blocks.values(), default=0)
        config = self.model.config.get_text_config()
        self.vocabulary: int = config.vocab_size
        self.table = self.vocabulary * getattr(config, "hidden_size", 1024)
        self.whole = self.trained > self.frozen


@dataclass
class Plan:
    """A run on `args.gpus` GPUs."""

    shapes: Sequence[_Shape]
    args: Args
    prompts: np.ndarray  # the lengths of some rows
    answers: np.ndarray
    samples: bool
    pairs: bool
    scores: bool

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.args.dtype == "auto" else compute_dtype(self.args.dtype)

    @property
    def sharded(self) -> bool:
        return self.args.parallel == "fsdp"

    @property
    def share(self) -> float:
        """Of each weight, the part that stays on a GPU."""
        if not self.sharded:
            return 1
        return 0 if self.args.cpu_offload else 1 / self.args.gpus

    @property
    def rows(self) -> int:
        """Of one GPU, in a step."""
        return math.ceil(self.args.batch_size / self.args.gpus) * (1 + self.pairs)

    @property
    def budget(self) -> int:
        total = self.args.gpu_memory * _GIB
        models = [shape.model for shape in self.shapes]
        return self.args.micro_batch_tokens or tokens_within(total, self.args.gpus, models, self.dtype, self.args)

    def _tokens_of(self, rows: int) -> float:
        """In an unusually long draw of so many rows."""
        lengths = self.prompts + self.answers
        return min(rows * lengths.max(), rows * lengths.mean() + 3 * math.sqrt(rows) * lengths.std())

    @property
    def tokens(self) -> float:
        """In the largest pass. The longest rows of a step go together, and one row is never cut."""
        lengths = self.prompts + self.answers
        if self.args.batches_by_tokens:
            most = max(self.budget, lengths.max())
        else:
            rows = self.args.micro_batch_size * (1 + self.pairs)
            most = rows * np.quantile(lengths, 1 - min(1, rows / self.rows) / 4)
        return min(most, self._tokens_of(self.rows))

    def peak(self) -> Bytes:
        """What the GPU holds at its fullest."""
        held = self._resident()
        phases = [self._update()]
        for shape in self.shapes:
            if shape.trained or shape.model.prefix_length:
                phases.append(self._backward_pass(shape))
        training = held + max(phases, key=Counter.total)

        total = self.args.gpu_memory * _GIB
        rows = max(self.rows * self.samples, self.args.eval_batch_size * self.scores)
        if not rows or self.pairs:
            return training
        kept, passing = self._decoding(self.shapes[0], rows, total - held.total())
        if kept.total() <= 0.02 * total or (kept + training).total() <= 0.85 * total:  # as DecoderSupply decides
            training += kept
        return max(training, held + kept + passing, key=Counter.total)

    def _resident(self) -> Bytes:
        held = _bytes()
        for shape in self.shapes:
            frozen_size = 4 if shape.model._fp32 else self.dtype.itemsize
            stored = 4 * shape.trained + frozen_size * shape.frozen
            held += _bytes(weights=stored * self.share, optimizer=8 * shape.trained * self.share)
            if self.sharded:
                held += _bytes(weights=shape.gathered * self.dtype.itemsize)
            elif self.args.gpus > 1:  # DDP's buckets
                held += _bytes(gradients=4 * shape.trained)
        return held

    def _gradients(self, shape: _Shape) -> float:
        """Those that don't lie in DDP's buckets."""
        if self.sharded:
            return 4 * shape.trained * self.share + 4 * shape.gathered * shape.whole
        return 4 * shape.trained

    def _update(self) -> Bytes:
        """The end of a backward pass. Autograd hands over the head's and the embedding's gradients as whole tables."""
        return _bytes(gradients=sum(self._gradients(shape) + 8 * shape.table * shape.whole for shape in self.shapes))

    def _backward_pass(self, shape: _Shape) -> Bytes:
        """The start of one, when all the activations are there."""
        model, size = shape.model, self.dtype.itemsize
        args = self.args
        if not shape.trained and args.batches_by_tokens and self.tokens > self.budget:  # as Model decides
            args = _changed(args, activation_checkpointing=True)
        kept = activation_bytes_per_token(model.config, self.dtype, model.trained, args)
        needed = _bytes(activations=self.tokens * (kept + passing_bytes_per_token(model.config, self.dtype)))
        if size == 2 and not self.sharded:  # autocast's copies
            needed += _bytes(
                weights=size * (shape.table * shape.whole if args.activation_checkpointing else shape.trained)
            )
        if self.tokens < self._tokens_of(self.rows):  # An earlier micro-batch has left its gradients.
            needed += _bytes(gradients=self._gradients(shape))

        scored = self.tokens * self.answers.sum() / (self.prompts + self.answers).sum()
        logits = min(scored * shape.vocabulary, CHUNK_LOGITS["cuda"])
        divergences = len(self.shapes) - 1 + bool(model.prefix_length)
        return needed + _bytes(logits=logits * (16 + 13 * divergences), gradients=4 * shape.table * shape.whole)

    def _decoding(self, shape: _Shape, rows: int, room: float) -> tuple[Bytes, Bytes]:
        """The copy of the model with its cache, and what a pass needs besides."""
        config = shape.model.config
        copied = (shape.trained + shape.frozen * self.sharded) * self.dtype.itemsize
        if self.dtype == torch.float32 and not self.sharded:
            copied = 0
        longest = int(self.prompts.max())
        longest = max(longest, min(1 << (longest - 1).bit_length(), self.args.max_prompt_length))
        row_bytes = (longest + self.args.max_new_tokens) * cache_bytes_per_token(config, self.dtype)
        most = max(1, 0.7 * (room - copied) // row_bytes)
        rows = math.ceil(rows / math.ceil(rows / most))  # in one wave
        prefill = rows * self.prompts.mean() * passing_bytes_per_token(config, self.dtype)
        kept = _bytes(decoding=copied + rows * row_bytes, logits=rows * shape.vocabulary * 32)
        return kept, _bytes(activations=prefill)

    def fits(self) -> bool:
        return self.peak().total() <= _USABLE * self.args.gpu_memory * _GIB

    def but(self, **flags: Any) -> "Plan":
        return replace(self, args=_changed(self.args, **flags))


def _changed(args: Args, **flags: Any) -> Args:
    changed = copy.copy(args)  # `replace` would repeat the flags' warnings.
    vars(changed).update(flags)
    return changed


def make_plan(data: Data, models: Sequence[Any], samples: bool, pairs: bool) -> Plan:
    args = models[0].args
    places = np.linspace(0, len(data.train) - 1, min(len(data.train), 2000), dtype=int)
    examples = [data.train[place] for place in places]
    prompts = np.array([len(example.prompt) for example in examples])
    answers = np.array([args.max_new_tokens if samples else len(example.answer) for example in examples])
    scores = bool(data.dev or data.tests)
    return Plan([_Shape(model) for model in models], args, prompts, answers, samples, pairs, scores)


def _advice(plan: Plan) -> str:
    """The first change that makes it fit. None of these changes the result, and the early ones cost least time."""
    if plan.fits():
        return "It should fit as it is."
    smaller: list[dict[str, Any]] = [{"micro_batch_tokens": n} for n in (8192, 4096, 2048, 1024) if n < plan.tokens]
    if plan.pairs:
        smaller = [{"micro_batch_size": n} for n in (4, 2, 1) if n < plan.args.micro_batch_size]
    fsdp, recompute = {"parallel": "fsdp"}, {"activation_checkpointing": True}
    ways: list[dict[str, Any]] = [{}, fsdp, recompute, fsdp | recompute, fsdp | recompute | {"cpu_offload": True}]
    for way in ways:
        for change in (way, *(way | cut for cut in smaller)):
            changed = plan.but(**change)
            if changed.fits():
                size = changed.peak().total() / _GIB
                return f"It won't fit as it is. With {_as_flags(change, plan.args)} it takes {size:.1f} GiB."
    return "It won't fit. Use more --gpus or --tune lora, or lower --max-prompt-length and --max-new-tokens."


def _as_flags(change: dict[str, Any], args: Args) -> str:
    words = []
    for name, value in change.items():
        if value != getattr(args, name):
            words.append(option(name) if value is True else f"{option(name)} {value}")
    return " ".join(words)


def estimate_memory(data: Data, *models: Any, samples: bool = False, pairs: bool = False) -> None:
    """Under --check, print a GPU's peak under DDP and FSDP, and which flag to change. The trained model comes first.

    `samples` says that training steps sample their answers, and `pairs` that the batch flags count pairs of examples.
    """
    if not data.train:
        return
    plan = make_plan(data, models, samples, pairs)
    args = plan.args
    dtype = str(plan.dtype).removeprefix("torch.")
    say(f"\nEstimated peak in GiB on each of --gpus {args.gpus} with --gpu-memory {args.gpu_memory:g}, in {dtype}")
    say(" " * 6 + "".join(f"{name:>12}" for name in (*_COLUMNS, "total")))
    for parallel in ("ddp", "fsdp"):
        peak = plan.but(parallel=parallel).peak()
        sizes = [*(peak[name] for name in _COLUMNS), peak.total()]
        say(f"  {parallel:4}" + "".join(f"{size / _GIB:12.1f}" for size in sizes))
    worst = ", if every answer reaches --max-new-tokens" if samples else ""
    say(f"  A pass has up to {plan.tokens:,.0f} tokens{worst}. {1 - _USABLE:.0%} of a GPU should stay free.")
    say(f"  {_advice(plan)}\n")
