"""The --tune modes: which flags each reads, and the adapters, biases, prompts and prefixes that they add."""

import math
from dataclasses import fields
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.masking_utils import eager_mask

from ..distributed import warn
from ..errors import Mistake
from ..flags import TuneArgs, option
from ..model.forward import Network
from ..model.packed_attention import attention
from .lora import ia3, lora
from .projections import Projection, Projections, matrix_of


def prompt_length(args: TuneArgs) -> int:
    """How many positions the mode takes before each prompt."""
    return args.tune_size or DEFAULT_LENGTH if args.tune == "prompt" else 0


def check_flags(given: TuneArgs, tuning: TuneArgs) -> None:
    """Warn about a flag that would have no effect. `tuning` has other flags if the model was tuned before."""
    mode = tuning.tune
    if given.tune not in ("full", mode):
        raise Mistake(f"it was tuned with --tune {mode}. Go on in that mode, or with --tune full")
    if mode == "lora" and given.tune_alpha == 0:
        raise Mistake("--tune-alpha 0 would scale the update to nothing. Give a positive number, or leave it out")

    for field in fields(TuneArgs)[1:]:
        value = getattr(given, field.name)
        if value not in (getattr(type(given), field.name), getattr(tuning, field.name)):
            warn(f"{option(field.name)} has no effect: the model goes on with the tuning that it has")


def tune(net: Network, args: TuneArgs, tokenizer: Any) -> list[str]:
    """Add a mode's weights, and return a description of any layers that it skips.

    They act through hooks, so the model's own modules and their names stay as they were.
    """
    projections = Projections(net.hf)
    match args.tune:
        case "lora":
            net.tuning.extend(lora(projections, args, rank=args.tune_size or 8))
        case "ia3":
            net.tuning.extend(ia3(projections))
        case "prompt":
            add_prompts(net, args, tokenizer)
        case "prefix":
            add_prefixes(net, projections, args)
        case "adapter" | "compacter":
            net.tuning.extend(serial_adapters(projections, args))
        case "parallel-adapter":
            net.tuning.extend(parallel_adapters(projections, args))
        case "bitfit":
            net.tuning.extend(missing_biases(net.hf, projections))
    return projections.gaps()


# --- Adapters, and BitFit's biases ---


class _Adapter(nn.Module):
    """y + scale * network(x), where y leaves the layer `after`, and x is y or else enters `beside`."""

    def __init__(self, network: nn.Module, after: Projection, beside: Projection | None = None, scale: int = 1) -> None:
        super().__init__()
        self.target = after.name
        self.network = network
        self.scale = scale
        self.waiting: list[Tensor] = []
        after.layer.register_forward_hook(self._add)
        if beside is not None:
            beside.layer.register_forward_pre_hook(self._remember)

    def _remember(self, _: nn.Module, x: tuple[Tensor]) -> None:
        self.waiting = [x[0]]

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        x = self.waiting.pop() if self.waiting else y
        return y + self.scale * self.network(x).to(y.dtype)


class KroneckerLinear(nn.Module):
    """Compacter's layer, whose weight is the sum over i of A_i ⊗ u_i v_iᵀ. All layers share the A_i."""

    def __init__(self, inputs: int, outputs: int, shared: nn.Parameter) -> None:
        super().__init__()
        self.shared = shared
        count = len(shared)
        self.u = _xavier_vectors(count, inputs // count)
        self.v = _xavier_vectors(count, outputs // count)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.einsum("nab,ni,no->aibo", self.shared, self.u, self.v)
        return x @ weight.reshape(x.shape[-1], -1) + self.bias


def _xavier_vectors(count: int, size: int) -> nn.Parameter:
    bound = math.sqrt(6 / (size + 1))
    return nn.Parameter(torch.empty(count, size).uniform_(-1, 1) * bound)


class _Bias(nn.Module):
    """BitFit's new bias, for a layer that has none."""

    def __init__(self, name: str, linear: nn.Linear) -> None:
        super().__init__()
        self.target = name
        self.bias = nn.Parameter(torch.zeros(linear.out_features))
        linear.register_forward_hook(self._add)

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        return y + self.bias.to(y.dtype)


def _bottleneck(width: int, size: int, activation: nn.Module) -> nn.Sequential:
    """Its output is zero at first, so that the model starts unchanged."""
    first = nn.Linear(width, size)
    second = nn.Linear(size, width)
    for weight in (first.bias, second.weight, second.bias):
        nn.init.zeros_(weight)
    return nn.Sequential(first, activation, second)


def parallel_adapters(projections: Projections, args: TuneArgs) -> list[nn.Module]:
    ups = projections.find("up")
    downs = projections.find("down")
    if len(ups) != len(downs):
        raise Mistake("can't tell where its feed-forward blocks begin and end; use another mode")
    added: list[nn.Module] = []
    for up, down in zip(ups, downs, strict=True):
        width = len(matrix_of(down.layer))
        network = _bottleneck(width, args.tune_size or width // 2, nn.ReLU())
        added.append(_Adapter(network, down, beside=up, scale=4))
    return added


def serial_adapters(projections: Projections, args: TuneArgs) -> list[nn.Module]:
    """Houlsby's, or in the same places Compacter's."""
    places = projections.find("o", cross_attention=False) + projections.find("down")
    width = len(matrix_of(places[-1].layer))
    factors = args.tune_factors
    shared = nn.Parameter(torch.randn(factors, factors, factors) * 1e-4)
    added: list[nn.Module] = []
    for after in places:
        if args.tune == "compacter":
            network = _compacter(width, args.tune_size, shared)
        else:
            network = _bottleneck(width, args.tune_size or 64, nn.SiLU())
            nn.init.normal_(network.get_parameter("0.weight"), std=0.02)
        added.append(_Adapter(network, after))
    return added


def _compacter(width: int, size: int | None, shared: nn.Parameter) -> nn.Sequential:
    factors = len(shared)
    size = size or factors * max(1, width // 64 // factors)
    if width % factors or size % factors:
        raise Mistake(f"--tune-factors {factors} must divide the model's width, {width}, and --tune-size, {size}")
    down = KroneckerLinear(width, size, shared)
    up = KroneckerLinear(size, width, shared)
    return nn.Sequential(down, nn.GELU(), up)


def missing_biases(hf: nn.Module, projections: Projections) -> list[nn.Module]:
    names = {module: name for name, module in hf.named_modules()}
    added: list[nn.Module] = []
    for block in projections.blocks():
        for module in block.modules():
            if isinstance(module, nn.Linear) and module.bias is None:
                added.append(_Bias(names[module], module))
    return added


# --- Learned vectors before a row: at its embeddings, or at every layer's keys and values ---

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
    def __init__(self, rows: int, width: int, deviation: float = 1.0) -> None:
        super().__init__()
        self.table = nn.Parameter(deviation * torch.randn(rows, width))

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
            prefix = _Table(length, size, deviation=0.02)  # Large keys and values would drown the row's own.
        net.tuning.append(prefix)
        layer = net.hf.get_submodule(key.name.rpartition(".")[0])
        layer.tuned_prefix = (prefix,)  # In a tuple, so that it doesn't become a submodule.


def _attend_with_prefix(layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """Attention with learned keys and values in front. They stay out of the KV cache, which checkpointing drops."""
    _, heads, positions, _ = k.shape
    bias = q.new_zeros(1, 1, 1, positions)
    for term in (mask, options.get("position_bias")):
        if term is not None:
            bias = bias + term
    for prefix in getattr(layer, "tuned_prefix", ()):
        table = prefix(None).unflatten(1, (2, heads, -1))
        keys, values = table.permute(1, 2, 0, 3)  # [heads, m, D] each
        k = torch.cat([keys.to(k.dtype).expand(len(k), -1, -1, -1), k], 2)
        v = torch.cat([values.to(v.dtype).expand(len(v), -1, -1, -1), v], 2)
        bias = F.pad(bias, (len(table), 0))
    return attention(q, k, v, bias.to(q.dtype), options).contiguous(), None


transformers.AttentionInterface.register("plainkd_prefix", _attend_with_prefix)
transformers.AttentionMaskInterface.register("plainkd_prefix", eager_mask)
