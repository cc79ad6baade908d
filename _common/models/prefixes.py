"""The modes that put learned vectors before a row: at its embeddings, or at every layer's keys and values."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.masking_utils import eager_mask

from ..args import TuneArgs
from ..errors import Mistake
from .attention import attention
from .network import Network
from .projections import Projections

DEFAULT_LENGTH = 16


def add_prompts(net: Network, args: TuneArgs, tokenizer: Any) -> None:
    if args.tune_decoder_size and not net.seq2seq:
        raise Mistake("--tune-decoder-size is for encoder-decoders")
    ids = tokenizer.encode(args.tune_init, add_special_tokens=False)
    if not ids:
        raise Mistake("--tune-init has no tokens")

    lengths = {"input": args.tune_size or DEFAULT_LENGTH, "decoder": args.tune_decoder_size}
    for side, length in lengths.items():
        if not length:
            continue
        repeated = torch.tensor(ids).repeat(length)[:length]
        vectors = net.hf.get_input_embeddings()(repeated).detach().float()
        if args.tune_init == "random":
            vectors = torch.randn_like(vectors)
        net.soft_prompts[side] = nn.Parameter(vectors)


class _Table(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, width))

    def forward(self, _: None) -> Tensor:
        return self.table


def add_prefixes(net: Network, projections: Projections, args: TuneArgs) -> None:
    keys = projections.find("k", cross_attention=False)
    is_latent = any(key.name.endswith("kv_b_proj") for key in keys)
    if is_latent or not net.hf._can_set_attn_implementation():
        raise Mistake(f"{type(net.hf).__name__} computes attention in a way of its own; use another mode")
    net.use_attention("plainkd_prefix")

    length = args.tune_size or DEFAULT_LENGTH
    hidden = args.tune_bottleneck
    if hidden:
        width = net.hf.config.get_text_config().hidden_size
        shared = nn.Sequential(_Table(length, width), nn.Linear(width, hidden), nn.Tanh())
    for key in keys:
        size = 2 * len(key.outputs)
        if hidden:
            prefix: nn.Module = nn.Sequential(shared, nn.Linear(hidden, size))
        else:
            prefix = _Table(length, size)
        net.tuning.append(prefix)
        layer = net.hf.get_submodule(key.name.rpartition(".")[0])
        layer.tuned_prefix = (prefix,)  # In a tuple, so that it doesn't become a submodule.


def _attend_with_prefix(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """Attention with learned keys and values in front. They are never cached, so checkpointing can't lose them."""
    _, heads, positions, _ = k.shape
    bias = q.new_zeros(1, 1, 1, positions)
    for term in (mask, options.get("position_bias")):
        if term is not None:
            bias = bias + term
    for prefix in getattr(layer, "tuned_prefix", ()):
        table = prefix(None).unflatten(1, (2, heads, -1))
        keys, values = table.permute(1, 2, 0, 3)  # [heads, m, D] each
        k = _in_front(keys, k)
        v = _in_front(values, v)
        bias = F.pad(bias, (len(table), 0))
    return attention(q, k, v, bias.to(q.dtype), options).contiguous(), None


def _in_front(learned: Tensor, rows: Tensor) -> Tensor:
    learned = learned.to(rows.dtype).expand(len(rows), -1, -1, -1)
    return torch.cat([learned, rows], 2)


transformers.AttentionInterface.register("plainkd_prefix", _attend_with_prefix)
transformers.AttentionMaskInterface.register("plainkd_prefix", eager_mask)
