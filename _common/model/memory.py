"""The peak memory of one GPU, from shapes and lengths alone. One formula sets the micro-batch and answers --check."""

import math
import os
import re
import resource
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache

from ..data.splits import Data
from ..distributed import device, say, stop, world_size
from ..errors import Mistake
from ..flags import Args, as_command_line
from .chunked_logits import CHUNK_LOGITS
from .load import compute_dtype


def _first(config: Any, *names: str, default: int) -> int:
    """The model families have several names for each size."""
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, int) and value > 0:
            return value
    return default


class _Sizes(NamedTuple):
    depth: int
    width: int
    queries: int  # numbers in all the heads
    keys: int
    inner: int  # of the feed-forward block, or of all the experts that a token meets


def _sizes(config: Any) -> _Sizes:
    config = config.get_text_config()
    width = _first(config, "hidden_size", default=1024)
    heads = _first(config, "num_attention_heads", default=1)
    key_heads = _first(config, "num_key_value_heads", default=heads)
    head_size = _first(config, "head_dim", "d_kv", default=width // heads)
    names = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "d_ff", "decoder_ffn_dim")
    inner = _first(config, *names, default=4 * width) * _first(config, "num_experts_per_tok", default=1)
    depth = _first(config, "num_hidden_layers", default=1)
    return _Sizes(depth, width, heads * head_size, key_heads * head_size, inner)


def passing_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """What a layer needs while it runs, and then frees."""
    sizes = _sizes(config)
    return (6 * sizes.width + 3 * sizes.inner) * dtype.itemsize


PREFILL_TOKENS = 8192  # in one of the passes that read the prompts for decoding


def decoding_bytes_per_row(config: Any, dtype: torch.dtype, positions: int) -> int:
    """Its KV cache, its recurrent states, and its logits with the copies that sampling makes."""
    sizes = _sizes(config)
    with_keys, with_states = sizes.depth, 0
    config = config.get_text_config()
    with suppress(KeyError, AttributeError):  # A model with a cache of its own has layers that this one doesn't know.
        layers = DynamicCache(config=config).layers
        with_states = sum(hasattr(layer, "conv_states") for layer in layers)
        with_keys = sum(hasattr(layer, "keys") for layer in layers) if with_states else sizes.depth
    depth = _first(config, "linear_key_head_dim", "state_size", "mamba_d_state", "ssm_state_size", default=4)
    states = 2 * with_states * 2 * sizes.width * depth * 4  # Recording a graph takes a copy of them.
    return positions * 2 * with_keys * sizes.keys * dtype.itemsize + states + 32 * config.vocab_size


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def room_for_prompts(longest: int, most: int) -> int:
    """The positions for prompts in a cache that is kept, since the next steps' may be longer."""
    return max(longest, min(next_power_of_two(longest), most))


def keeps_cache(held: float, training: float, total: float) -> bool:
    """Whether the bytes `held` for decoding stay on the GPU between steps, beside the peak of `training`."""
    return held <= 0.02 * total or held + training <= 0.85 * total


def rows_per_wave(config: Any, dtype: torch.dtype, positions: int, rows: int, free: float) -> int:
    """How many of `rows` decode at once in `free` bytes: an even share, in as few waves as there is room for."""
    room = 0.9 * free - PREFILL_TOKENS * passing_bytes_per_token(config, dtype)
    most = max(1, room // decoding_bytes_per_row(config, dtype, positions))
    return math.ceil(rows / math.ceil(rows / most))


def scores_bytes(config: Any, tokens: float, layers: int) -> float:
    """Attention that adds a bias, as T5's and BLOOM's does, holds a score for every two tokens of a row."""
    config = config.get_text_config()
    has_bias = hasattr(config, "relative_attention_num_buckets") or getattr(config, "alibi", False)
    has_bias |= config.model_type in ("bloom", "mpt")
    return has_bias * (3 + 2 * layers) * _first(config, "num_attention_heads", default=1) * tokens**2 * 4


def activation_bytes_per_token(config: Any, dtype: torch.dtype, trained: bool, args: Args) -> int:
    """What a forward pass keeps for the backward pass. A frozen matrix doesn't need its input kept."""
    sizes = _sizes(config)
    config = config.get_text_config()
    whole = trained and args.tune == "full"
    attention = 2 * (sizes.queries + sizes.keys)
    if hasattr(config, "rms_norm_eps") or getattr(config, "is_gated_act", False):  # as Llama, with a gate
        normed = 2 * sizes.width
        if config.model_type.startswith(("qwen3", "gemma3", "olmo2")):
            normed += sizes.queries + sizes.keys
        in_float32 = normed
        numbers = attention + 3 * sizes.inner
        if whole:
            numbers += normed + 2 * sizes.width + sizes.inner
        if whole and args.parallel == "ddp":  # Autocast makes a copy of the input for each matrix.
            numbers += 5 * sizes.width
    else:  # as GPT-2
        in_float32 = 2 * sizes.width if trained else 0
        numbers = attention + 2 * sizes.width + sizes.inner
        if whole:
            numbers += sizes.width + sizes.inner
    if trained and not whole:
        numbers += sizes.width
    layer = 4 * in_float32 + numbers * dtype.itemsize
    if args.activation_checkpointing:
        return sizes.depth * sizes.width * (4 if whole else dtype.itemsize) + layer
    return sizes.depth * layer


# --- The peak of a run ---

_GIB = 2**30
_USABLE = 0.9  # The rest of a GPU goes to CUDA's context, NCCL and the allocator's gaps.
_COLUMNS = ("weights", "optimizer", "gradients", "activations", "logits", "generation")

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
    samples: bool = False
    teacher_samples: bool = False
    pairs: bool = False
    scores: bool = False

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
        """--micro-batch-tokens, or else the most that would fit, however long the rows are."""
        if self.args.micro_batch_tokens:
            return self.args.micro_batch_tokens
        room = _USABLE * self.args.gpu_memory * _GIB
        fitting = (2**power for power in range(14, 8, -1) if self._training(2**power, worst=True).total() <= room)
        return next(fitting, 256)

    def _training(self, tokens: float, worst: bool = False) -> Bytes:
        """The peak of a step whose largest pass has `tokens`. At `worst` all carry loss, and it isn't the first."""
        phases = [self._update()]
        phases += [self._backward_pass(s, tokens, worst) for s in self.shapes if s.trained or s.model.prefix_length]
        return self._resident() + max(phases, key=Counter.total)

    def _tokens_of(self, rows: int) -> float:
        """In an unusually long draw of so many rows."""
        lengths = self.prompts + self.answers
        usual = min(rows * lengths.max(), rows * lengths.mean() + 3 * math.sqrt(rows) * lengths.std())
        return max(usual, lengths.max())

    @property
    def tokens(self) -> float:
        """In the largest pass. The longest rows of a step go together, and one row is never split."""
        lengths = self.prompts + self.answers
        if self.args.batches_by_tokens:
            most = max(self.budget, lengths.max())
        else:
            rows = (self.args.micro_batch_size or 8) * (1 + self.pairs)
            most = max(lengths.max(), rows * np.quantile(lengths, 1 - min(1, rows / self.rows) / 4))
        return min(most, self._tokens_of(self.rows))

    def peak(self) -> Bytes:
        """What the GPU holds at its fullest."""
        held = self._resident()
        training = self._training(self.tokens)

        total = self.args.gpu_memory * _GIB
        rows = max(self.rows * self.samples, self.args.eval_batch_size * self.scores)
        if not rows or self.pairs:
            return training
        room = _USABLE * total - held.total()
        kept, passing = self._decoding(self.shapes[0], rows, room)
        if keeps_cache(kept.total(), training.total(), total):
            training += kept
        phases = [training, held + kept + passing]
        if self.teacher_samples:
            kept, passing = self._decoding(self.shapes[1], rows, room)
            phases.append(held + kept + passing)
        return max(phases, key=Counter.total)

    def _resident(self) -> Bytes:
        held = _bytes()
        for shape in self.shapes:
            frozen_size = 4 if shape.model.fp32 else self.dtype.itemsize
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

    def _backward_pass(self, shape: _Shape, tokens: float, worst: bool) -> Bytes:
        """The start of one, when all the activations are there."""
        model, size = shape.model, self.dtype.itemsize
        args = self.args
        if not worst and args.batches_by_tokens and tokens > self.budget:  # as Model decides
            args = args.changed(activation_checkpointing=True)
        kept = activation_bytes_per_token(model.config, self.dtype, model.trained, args)
        needed = _bytes(activations=tokens * (kept + passing_bytes_per_token(model.config, self.dtype)))
        layers = 1 if args.activation_checkpointing else _sizes(model.config).depth
        needed += _bytes(activations=scores_bytes(model.config, (self.prompts + self.answers).max(), layers))
        if size == 2 and not self.sharded:  # autocast's copies
            needed += _bytes(
                weights=size * (shape.table * shape.whole if args.activation_checkpointing else shape.trained)
            )
        if worst or tokens < self._tokens_of(self.rows):  # An earlier micro-batch has left its gradients.
            needed += _bytes(gradients=self._gradients(shape))

        scored = tokens if worst else tokens * self.answers.sum() / (self.prompts + self.answers).sum()
        logits = min(scored * shape.vocabulary, CHUNK_LOGITS["cuda"])
        divergences = len(self.shapes) - 1 + bool(model.prefix_length)
        return needed + _bytes(logits=logits * (16 + 13 * divergences), gradients=4 * shape.table * shape.whole)

    def _decoding(self, shape: _Shape, rows: int, room: float) -> tuple[Bytes, Bytes]:
        """The copy of the model with its cache, and what a pass needs besides."""
        config = shape.model.config
        copied = (shape.trained + shape.frozen * self.sharded) * self.dtype.itemsize
        if self.dtype == torch.float32 and not self.sharded:
            copied = 0
        positions = room_for_prompts(int(self.prompts.max()), self.args.max_prompt_length) + self.args.max_new_tokens
        rows = rows_per_wave(config, self.dtype, positions, rows, room - copied)
        prefill = min(rows * self.prompts.mean(), PREFILL_TOKENS) * passing_bytes_per_token(config, self.dtype)
        kept = _bytes(generation=copied + rows * decoding_bytes_per_row(config, self.dtype, positions))
        return kept, _bytes(activations=prefill)

    def fits(self) -> bool:
        return self.peak().total() <= _USABLE * self.args.gpu_memory * _GIB

    def but(self, **flags: Any) -> "Plan":
        return replace(self, args=self.args.changed(**flags))


def tokens_that_fit(models: Sequence[Any]) -> int:
    """The default of --micro-batch-tokens. A CPU gains nothing from more, and a GPU needs many to be kept busy."""
    if device().type != "cuda":
        return 2048
    gib = torch.cuda.get_device_properties(device()).total_memory / _GIB
    name = {torch.float32: "fp32"}.get(models[0].dtype, "bf16")
    args = models[0].args.changed(gpus=world_size(), gpu_memory=gib, dtype=name)
    return Plan([_Shape(model) for model in models], args, np.ones(1), np.ones(1)).budget


def _advice(plan: Plan) -> str:
    """The first change that makes it fit. None of these changes the result, and the early ones cost least time."""
    if plan.fits():
        return "It should fit as it is."
    smaller: list[dict[str, Any]] = [{"micro_batch_tokens": n} for n in (8192, 4096, 2048, 1024) if n < plan.tokens]
    if plan.pairs:
        smaller = [{"micro_batch_size": n} for n in (4, 2, 1) if n < (plan.args.micro_batch_size or 8)]
    fsdp, recompute = {"parallel": "fsdp"}, {"activation_checkpointing": True}
    ways: list[dict[str, Any]] = [{}, fsdp, recompute, fsdp | recompute, fsdp | recompute | {"cpu_offload": True}]
    for way in ways:
        for change in (way, *(way | cut for cut in smaller)):
            changed = plan.but(**change)
            if changed.fits():
                size = changed.peak().total() / _GIB
                flags = as_command_line(changed.args, [key for key in change if change[key] != getattr(plan.args, key)])
                return f"It won't fit as it is. With {flags} it takes {size:.1f} GiB."
    return (
        "It won't fit. A model that generates must fit whole on each GPU, even under FSDP. "
        "Otherwise use more --gpus or --tune lora, or lower --max-prompt-length and --max-new-tokens."
    )


def estimate_memory(
    data: Data, *models: Any, samples: bool = False, teacher_samples: bool = False, pairs: bool = False
) -> None:
    """Refuse a row that can't fit. Under --check, print a GPU's peak under DDP and FSDP, and which flag to change.

    The trained model comes first. `samples` says that it samples its answers, `teacher_samples` that the second model
    samples too, and `pairs` that the batch flags count pairs of examples.
    """
    args = models[0].args
    if not args.check:
        _refuse_a_row_that_cannot_fit(data, models)
    if not data.train or not args.check:
        return
    samples = samples or teacher_samples
    longest = int((data.train.column("prompt_tokens") + data.train.column("answer_tokens")).argmax())
    examples = [*data.train.spread(2000), data.train[longest]]
    prompts = np.array([len(example.prompt) for example in examples])
    answers = np.array([models[0].sampling_limit(example) if samples else len(example.answer) for example in examples])
    scores = bool(data.dev or data.tests)
    plan = Plan([_Shape(model) for model in models], args, prompts, answers, samples, teacher_samples, pairs, scores)
    dtype = str(plan.dtype).removeprefix("torch.")
    say(f"\nEstimated peak in GiB on each of --gpus {args.gpus} with --gpu-memory {args.gpu_memory:g}, in {dtype}")
    say(" " * 6 + "".join(f"{name:>12}" for name in (*_COLUMNS, "total")))
    for parallel in ("ddp", "fsdp"):
        peak = plan.but(parallel=parallel).peak()
        sizes = [*(peak[name] for name in _COLUMNS), peak.total()]
        say(f"  {parallel:4}" + "".join(f"{size / _GIB:12.1f}" for size in sizes))
    worst = ", if every answer reaches the sampling limit" if samples else ""
    say(f"  A micro-batch has up to {plan.tokens:,.0f} tokens{worst}. {1 - _USABLE:.0%} of a GPU should stay free.")
    say(f"  {_advice(plan)}\n")
    if not plan.fits():
        stop("the run would not fit, by --check's estimate.", status=1)


def _refuse_a_row_that_cannot_fit(data: Data, models: Sequence[Any]) -> None:
    """Even alone in its pass, with activation checkpointing. Otherwise the run would fail when it got to that row."""
    if device().type == "cuda":
        memory = torch.cuda.get_device_properties(device()).total_memory
    else:
        caps = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        memory = min(cap for cap in (*caps, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) if cap > 0)
    for name, split in {"train": data.train, "dev": data.dev, **data.tests}.items():
        if not split or split.is_resumed:
            continue
        lengths = split.column("prompt_tokens") + split.column("answer_tokens")
        for model in models:
            args = model.args.changed(activation_checkpointing=True)
            linear = activation_bytes_per_token(model.config, model.dtype, model.trained, args)
            needed = lengths.max() * linear + scores_bytes(model.config, float(lengths.max()), layers=1)
            if needed > _USABLE * memory:
                row = f"row {split.column('row')[lengths.argmax()] + 1:,} of {name} has {lengths.max():,} tokens"
                problem = f"which take {needed / _GIB:,.0f} GiB in {model.name}, and there are {memory / _GIB:,.0f}"
                raise Mistake(f"{row}, {problem}. Shorten it, or give --max-prompt-length and --max-new-tokens")
