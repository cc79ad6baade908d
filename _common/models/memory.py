"""How many bytes a token costs a model, worked out from its config alone."""

from typing import Any

import torch

from ..ranks import device


def _first(config: Any, *names: str, default: int) -> int:
    """The model families have several names for each size."""
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, int) and value > 0:
            return value
    return default


def cache_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    config = config.get_text_config()
    width = _first(config, "hidden_size", default=1024)
    heads = _first(config, "num_attention_heads", default=1)
    key_heads = _first(config, "num_key_value_heads", default=heads)
    head_size = _first(config, "head_dim", "d_kv", default=width // heads)
    depth = _first(config, "num_hidden_layers", default=1)
    return 2 * depth * key_heads * head_size * dtype.itemsize


def activation_bytes_per_token(config: Any, dtype: torch.dtype, trained: bool, recomputes: bool) -> int:
    """What a forward pass keeps for the backward pass."""
    config = config.get_text_config()
    width = _first(config, "hidden_size", default=1024)
    inner = _first(config, "intermediate_size", "n_inner", "ffn_dim", "d_ff", default=4 * width)
    depth = _first(config, "num_hidden_layers", default=1)
    layer = ((16 if trained else 10) * width + (4 if trained else 3) * inner) * dtype.itemsize
    return depth * width * 4 + layer if recomputes else depth * layer


def tokens_that_fit(model: Any) -> int:
    """A default for --micro-batch-tokens. A CPU gains nothing from more, and a GPU needs many to be kept busy."""
    if device().type != "cuda":
        return 2048
    if not model.trained and not model.prefix_length:  # It keeps nothing for a backward pass.
        return 16384
    room = torch.cuda.get_device_properties(device()).total_memory // 3
    cost = activation_bytes_per_token(model.config, model.dtype, model.trained, model.args.activation_checkpointing)
    return max(256, min(16384, room // cost))
