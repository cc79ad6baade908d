"""The parameter-efficient modes."""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.masking_utils import eager_mask
from transformers.pytorch_utils import Conv1D

from ..args import TuneArgs
from ..errors import Mistake
from .attention import attention
from .network import Network, layers

SIZES = {"lora": 8, "prompt": 16, "prefix": 16, "adapter": 64}


_LINEAR_NAMES = {  # what the model families call each projection
    "q": "q_proj|q|c_attn|query_key_value",
    "k": "k_proj|k|c_attn|query_key_value",
    "v": "v_proj|v|c_attn|query_key_value",
    "o": "o_proj|out_proj|o|attn.c_proj|attention.dense|self_attn.dense",
    "gate": "gate_proj|wi_0",
    "up": "up_proj|c_fc|fc1|dense_h_to_4h|wi|wi_1",
    "down": "down_proj|mlp.c_proj|fc2|dense_4h_to_h|wo",
}


def matrix_of(linear: Any) -> Tensor:
    """A view of the weight as [out, in]. GPT-2 stores it transposed."""
    return linear.weight.data.T if isinstance(linear, Conv1D) else linear.weight.data


def set_matrix(linear: Any, matrix: Tensor) -> None:
    linear.weight.data = (matrix.T if isinstance(linear, Conv1D) else matrix).to(linear.weight.dtype).contiguous()


def _find(hf: Any, place: str, cross_attention: bool = True) -> list[tuple[str, Any, Tensor]]:
    """Every projection of one kind: its name, its layer, and which of the layer's outputs are its own."""
    found = []
    for name, linear in hf.named_modules():
        if not isinstance(linear, nn.Linear | Conv1D) or not re.search(rf"\d\.(.*\.)?({_LINEAR_NAMES[place]})$", name):
            continue
        outputs, (width, inputs) = torch.arange(len(matrix_of(linear))), matrix_of(linear).shape
        if name.endswith(("c_attn", "query_key_value")):  # Q, K and V fused: end to end in GPT-2, by head in GPT-NeoX
            if width != 3 * inputs:
                raise Mistake(f"can't tell queries, keys and values apart in {name}; use --tune full")
            heads = 1 if name.endswith("c_attn") else hf.config.num_attention_heads
            outputs = outputs.view(heads, 3, -1)[:, "qkv".index(place)].flatten()
        if cross_attention or not re.search("EncDecAttention|encoder_attn", name):
            found.append((name, linear, outputs))
    if not found:
        raise Mistake(f"{type(hf).__name__} has no {place!r} projections that we know; use another mode")
    return found


class _LoRA(nn.Module):
    """y + (alpha / r) B A dropout(x)"""

    outputs: Tensor

    def __init__(self, name: str, linear: Any, outputs: Tensor, rank: int, args: TuneArgs) -> None:
        super().__init__()
        self.target, (self.width, inputs) = name, matrix_of(linear).shape
        self.scale, self.dropout = (args.tune_alpha or rank) / rank, nn.Dropout(args.tune_dropout)
        self.a = nn.Parameter(torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.b = nn.Parameter(torch.zeros(len(outputs), rank))
        self.register_buffer("outputs", outputs, persistent=False)
        linear.register_forward_hook(self._add)

    def whole_b(self) -> Tensor:
        return self.b.new_zeros(self.width, len(self.a)).index_copy(0, self.outputs, self.b)

    def _add(self, _: nn.Module, x: tuple[Tensor], y: Tensor) -> Tensor:
        return y + F.linear(F.linear(self.dropout(x[0]), self.a), self.scale * self.whole_b())

    def merge(self, linear: Any) -> None:
        set_matrix(linear, matrix_of(linear) + self.scale * self.whole_b() @ self.a)


class _IA3(nn.Module):
    """A learned factor on each of a layer's `outputs`, or with none given, on each of its inputs."""

    outputs: Tensor | None

    def __init__(self, name: str, linear: Any, outputs: Tensor | None) -> None:
        super().__init__()
        self.target, (self.width, inputs) = name, matrix_of(linear).shape
        self.factors = nn.Parameter(torch.ones(inputs if outputs is None else len(outputs)))
        self.register_buffer("outputs", outputs, persistent=False)
        if outputs is None:
            linear.register_forward_pre_hook(self._scale_input)
        else:
            linear.register_forward_hook(self._scale_output)

    def _scale_input(self, _: nn.Module, x: tuple[Tensor]) -> Tensor:
        return (x[0] * self.factors).to(x[0].dtype)

    def _scale_output(self, _: Any, __: Any, y: Tensor) -> Tensor:
        assert self.outputs is not None
        return (y * self.factors.new_ones(self.width).index_copy(0, self.outputs, self.factors)).to(y.dtype)

    def merge(self, linear: Any) -> None:
        if self.outputs is None:
            return set_matrix(linear, matrix_of(linear) * self.factors)
        set_matrix(linear, self._scale_output(None, None, matrix_of(linear).T).T)
        if linear.bias is not None:
            linear.bias.data = self._scale_output(None, None, linear.bias.data)


class _Adapter(nn.Module):
    """y + scale * up(activation(down(x))), where y leaves the layer `after`, and x is y or else enters `beside`."""

    def __init__(self, network: nn.Module, after: nn.Module, beside: nn.Module | None = None, scale: int = 1) -> None:
        super().__init__()
        self.network, self.scale, self.waiting = network, scale, list[Tensor]()
        after.register_forward_hook(self._add)
        if beside is not None:
            beside.register_forward_pre_hook(self._remember)

    def _remember(self, _: nn.Module, x: tuple[Tensor]) -> None:
        self.waiting = [x[0]]

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        return y + self.scale * self.network(self.waiting.pop() if self.waiting else y).to(y.dtype)


class _KroneckerLinear(nn.Module):
    """Compacter's layer, whose weight is the sum over i of A_i ⊗ u_i v_iᵀ. All layers share the A_i."""

    def __init__(self, inputs: int, outputs: int, shared: nn.Parameter) -> None:
        super().__init__()
        self.shared, n = shared, len(shared)
        self.u, self.v = (  # Xavier-uniform, each vector on its own
            nn.Parameter(torch.empty(n, size).uniform_(-1, 1) * math.sqrt(6 / (size + 1)))
            for size in (inputs // n, outputs // n)
        )
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x @ torch.einsum("nab,ni,no->aibo", self.shared, self.u, self.v).reshape(x.shape[-1], -1) + self.bias


class _Bias(nn.Module):
    """BitFit's new bias, for a layer that has none."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(linear.out_features))
        linear.register_forward_hook(self._add)

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        return y + self.bias.to(y.dtype)


class _Table(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(rows, width))

    def forward(self, _: None) -> Tensor:
        return self.table


def _attend_with_prefix(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """Attention with learned keys and values in front. They are never cached, so checkpointing can't lose them."""
    bias = q.new_zeros(1, 1, 1, k.shape[2]) + sum(x for x in (mask, options.get("position_bias")) if x is not None)
    for prefix in getattr(layer, "tuned_prefix", ()):
        rows = prefix(None).unflatten(1, (2, k.shape[1], -1)).permute(1, 2, 0, 3)  # [2, heads, m, D]
        k, v = (
            torch.cat([new.to(x.dtype).expand(len(x), -1, -1, -1), x], 2) for new, x in zip(rows, (k, v), strict=True)
        )
        bias = F.pad(bias, (rows.shape[2], 0))
    return attention(q, k, v, bias.to(q.dtype), options).contiguous(), None


transformers.AttentionInterface.register("plainkd_prefix", _attend_with_prefix)


transformers.AttentionMaskInterface.register("plainkd_prefix", eager_mask)


def _add_prompts(net: Network, args: TuneArgs, tokenizer: Any) -> None:
    if args.tune_decoder_size and not net.seq2seq:
        raise Mistake("--tune-decoder-size is for encoder-decoders")
    if not (ids := tokenizer.encode(args.tune_init, add_special_tokens=False)):
        raise Mistake("--tune-init has no tokens")
    for side, length in (("input", args.tune_size or SIZES["prompt"]), ("decoder", args.tune_decoder_size)):
        if length:
            start = net.hf.get_input_embeddings()(torch.tensor((ids * length)[:length])).detach().float()
            net.soft_prompts[side] = nn.Parameter(torch.randn_like(start) if args.tune_init == "random" else start)


def _add_prefixes(net: Network, args: TuneArgs) -> None:
    if not net.hf._can_set_attn_implementation():
        raise Mistake(f"{type(net.hf).__name__} computes attention in a way of its own; use another mode")
    net.use_attention("plainkd_prefix")
    length, hidden, width = args.tune_size or SIZES["prefix"], args.tune_bottleneck, net.hf.config.hidden_size
    shared = nn.Sequential(_Table(length, width), nn.Linear(width, hidden), nn.Tanh()) if hidden else None
    for name, _, keys in _find(net.hf, "k", cross_attention=False):
        prefix = nn.Sequential(shared, nn.Linear(hidden, 2 * len(keys))) if shared else _Table(length, 2 * len(keys))
        net.tuning.append(prefix)
        net.hf.get_submodule(name.rpartition(".")[0]).tuned_prefix = (prefix,)  # in a tuple, so not a submodule


def _add_adapters(net: Network, args: TuneArgs) -> None:
    downs = [linear for _, linear, _ in _find(net.hf, "down")]
    width, n = len(matrix_of(downs[0])), args.tune_factors
    if args.tune == "parallel-adapter":
        size = args.tune_size or width // 2
        for (_, up, _), down in zip(_find(net.hf, "up"), downs, strict=True):
            first, second = nn.Linear(width, size), nn.Linear(size, width)
            for weight in (first.bias, second.weight, second.bias):
                nn.init.zeros_(weight)
            net.tuning.append(_Adapter(nn.Sequential(first, nn.ReLU(), second), down, beside=up, scale=4))
        return
    size = args.tune_size or SIZES.get(args.tune) or n * max(1, width // 64 // n)
    if args.tune == "compacter" and (width % n or size % n):
        raise Mistake(f"--tune-factors {n} must divide the model's width, {width}, and --tune-size, {size}")
    shared = nn.Parameter(torch.randn(n, n, n) * 1e-4)
    for after in [linear for _, linear, _ in _find(net.hf, "o", cross_attention=False)] + downs:
        if args.tune == "compacter":
            network = [_KroneckerLinear(width, size, shared), nn.GELU(), _KroneckerLinear(size, width, shared)]
        else:
            network = [first := nn.Linear(width, size), nn.SiLU(), second := nn.Linear(size, width)]
            nn.init.normal_(first.weight, std=0.02)
            for weight in (first.bias, second.weight, second.bias):  # so that the model starts unchanged
                nn.init.zeros_(weight)
        net.tuning.append(_Adapter(nn.Sequential(*network), after))


def tune(net: Network, args: TuneArgs, tokenizer: Any) -> None:
    """Add a mode's weights. They act through hooks, so the model's own modules and their names stay as they were."""
    hf = net.hf
    if args.tune == "lora":
        size = args.tune_size or SIZES["lora"]
        places = dict.fromkeys(args.tune_targets)
        net.tuning.extend(_LoRA(*found, size, args) for place in places for found in _find(hf, place))
    elif args.tune == "ia3":
        net.tuning.extend(_IA3(*found) for place in "kv" for found in _find(hf, place))
        net.tuning.extend(_IA3(name, linear, None) for name, linear, _ in _find(hf, "down"))
    elif args.tune == "bitfit":
        linears = [module for layer in layers(hf) for module in layer.modules() if isinstance(module, nn.Linear)]
        net.tuning.extend(_Bias(linear) for linear in linears if linear.bias is None)
        for name, weight in hf.named_parameters():
            weight.requires_grad |= name.endswith(".bias")
    elif args.tune == "prompt":
        _add_prompts(net, args, tokenizer)
    elif args.tune == "prefix":
        _add_prefixes(net, args)
    elif args.tune != "full":
        _add_adapters(net, args)
