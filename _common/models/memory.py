"""How many bytes a token costs a model, worked out from its config alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..args import Args
from ..ranks import device, world_size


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


def cache_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    sizes = _sizes(config)
    return 2 * sizes.depth * sizes.keys * dtype.itemsize


def passing_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """What a layer needs while it runs, and then frees."""
    sizes = _sizes(config)
    return (6 * sizes.width + 3 * sizes.inner) * dtype.itemsize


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


def tokens_that_fit(models: Sequence[Any]) -> int:
    """A default for --micro-batch-tokens. A CPU gains nothing from more, and a GPU needs many to be kept busy."""
    if device().type != "cuda":
        return 2048
    total = torch.cuda.get_device_properties(device()).total_memory
    return tokens_within(total, world_size(), models, models[0].dtype, models[0].args)


def tokens_within(gpu_bytes: float, gpus: int, models: Sequence[Any], dtype: torch.dtype, args: Args) -> int:
    """The tokens whose activations take a third of a GPU, or what the weights leave of it."""
    resident = 0.0
    for model in models:
        trained, frozen = model._weight_counts
        resident += 18 * trained + dtype.itemsize * frozen  # with gradients, two moments and a 16-bit copy
    if args.parallel == "fsdp":
        resident = 0 if args.cpu_offload else resident / gpus
    room = min(gpu_bytes / 3, 0.8 * gpu_bytes - resident)
    tokens = 16384
    for model in models:
        if model.trained or model.prefix_length:  # The others keep nothing for a backward pass.
            cost = activation_bytes_per_token(model.config, dtype, model.trained, args)
            tokens = min(tokens, int(room / cost))
    return max(256, tokens)
