"""Where a model keeps its queries, keys, values and feed-forward matrices, whatever it calls them."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import Mistake
from ..model.forward import layers

_NAMES = {
    "q": "q_proj|q|c_attn|query_key_value|qkv_proj|Wqkv|q_b_proj",
    "k": "k_proj|k|c_attn|query_key_value|qkv_proj|Wqkv|kv_b_proj",
    "v": "v_proj|v|c_attn|query_key_value|qkv_proj|Wqkv|kv_b_proj",
    "o": "o_proj|out_proj|o|attn.c_proj|attention.dense|self_attn.dense|o_b_proj",
    "gate": "gate_proj|wi_0|gate_up_proj|input_linear|w1",
    "up": "up_proj|c_fc|fc1|dense_h_to_4h|wi|wi_1|gate_up_proj|input_linear|w3|fc_in",
    "down": "down_proj|mlp.c_proj|fc2|dense_4h_to_h|wo|output_linear|w2|fc_out",
}
_STACKS = {"gate": ["gate_up_proj"], "up": ["gate_up_proj", "up_proj"], "down": ["down_proj"]}  # of routed experts
_QKV_END_TO_END = ("phi3", "phi4_multimodal", "ergo", "mpt", "dbrx")  # Others order a matrix of that name otherwise.

# Sparse attention's indexer takes no gradient, and Mamba's kernel reads its matrix without calling the layer.
_OUT_OF_REACH = r"\.indexer\.|(mamba|mixer)\.out_proj$"


def in_tower(name: str) -> bool:
    """Whether a module or weight of this name is there for images or sound."""
    return bool(re.search("vision|visual|image|audio|multi_modal", name))


def is_transposed(layer: nn.Module) -> bool:
    """GPT-2 and some mixtures of experts store a matrix as [in, out]."""
    return isinstance(layer, Conv1D) or getattr(layer, "is_transposed", False)


def matrix_of(layer: nn.Module, key: str = "weight") -> Tensor:
    """A view of a weight as [out, in], or for routed experts, [experts, out, in]."""
    weight = getattr(layer, key).data
    return weight.mT if is_transposed(layer) else weight


def set_matrix(layer: nn.Module, matrix: Tensor, key: str = "weight") -> None:
    weight = getattr(layer, key)
    if is_transposed(layer):
        matrix = matrix.mT
    weight.data = matrix.to(weight.dtype).contiguous()


class Projection(NamedTuple):
    name: str  # of the layer
    layer: Any
    outputs: Tensor  # Those that are its own, since one matrix may hold several projections.
    key: str = "weight"  # the matrix's name within the layer


class Projections:
    """Finds them in one model, and remembers where it found none."""

    def __init__(self, hf: Any) -> None:
        self._hf = hf
        self._config = hf.config.get_text_config()
        self._modules = {}
        for name, module in hf.named_modules():
            if not (in_tower(name) or re.search(_OUT_OF_REACH, name)):
                self._modules[name] = module
        self._skipped: dict[str, list[str]] = {}  # the places that are missing, under the layers that lack them

    def find(self, place: str, cross_attention: bool = True, experts: bool = False) -> list[Projection]:
        """Every projection of one kind, in the model's order. `experts` are those stacked in one tensor."""
        found = list(self._linears(place))
        if experts:
            found += self._stacks(place)
        if not cross_attention:
            found = [one for one in found if not re.search("EncDecAttention|encoder_attn", one.name)]
        if not found:
            raise Mistake(
                f"{type(self._hf).__name__} has no {place!r} projections that we know; "
                "use another mode, or for lora, other --tune-targets"
            )
        self._note_gaps(place, found)
        return found

    def blocks(self) -> list[nn.Module]:
        """The language model's layers."""
        reachable = set(self._modules.values())
        return [block for block in layers(self._hf) if block in reachable]

    def gaps(self) -> list[str]:
        """The layers that `find` has skipped, described for a warning."""
        return [f"skips {' '.join(places)} in {where}" for where, places in self._skipped.items()]

    def _linears(self, place: str) -> Iterator[Projection]:
        for name, layer in self._modules.items():
            if not isinstance(layer, nn.Linear | Conv1D) or not re.search(rf"\d\.(.*\.)?({_NAMES[place]})$", name):
                continue
            if name.endswith(("qkv_proj", "Wqkv")) and self._hf.config.model_type not in _QKV_END_TO_END:
                continue
            yield Projection(name, layer, self._outputs(place, name, layer))

    def _stacks(self, place: str) -> Iterator[Projection]:
        for name, layer in self._modules.items():
            if not hasattr(layer, "is_transposed"):  # Only transformers' standard experts tell their layout.
                continue
            for key in _STACKS.get(place, []):
                if hasattr(layer, key):
                    yield Projection(name, layer, self._outputs(place, key, layer, key), key)

    def _outputs(self, place: str, name: str, layer: nn.Module, key: str = "weight") -> Tensor:
        """A fused matrix's outputs come in groups, and each group holds a part of every projection, in turn."""
        width, inputs = matrix_of(layer, key).shape[-2:]
        if name.endswith(("gate_up_proj", "input_linear")):
            size = width // 2 if getattr(layer, "is_concatenated", True) else 1
            parts = {"gate": size, "up": size}
        elif name.endswith("kv_b_proj"):
            parts = {"k": self._config.qk_nope_head_dim, "v": self._config.v_head_dim}
        elif name.endswith(("c_attn", "qkv_proj", "Wqkv", "query_key_value")):
            parts = self._attention_parts(name, width, inputs)
        else:
            parts = {place: width}

        group = sum(parts.values())
        if min(parts.values()) < 1 or width % group:
            raise Mistake(f"can't tell the projections in {name} apart; use --tune full")
        pieces = torch.arange(width).view(-1, group).split(list(parts.values()), dim=1)
        return pieces[list(parts).index(place)].flatten()

    def _attention_parts(self, name: str, width: int, inputs: int) -> dict[str, int]:
        heads = self._config.num_attention_heads
        head_size = getattr(self._config, "head_dim", None) or inputs // heads
        queries = heads * head_size
        keys = (width - queries) // 2
        if not name.endswith("query_key_value"):  # One group: all queries, all keys, all values.
            return {"q": queries, "k": keys, "v": keys}
        if keys != queries and self._config.model_type != "falcon":
            raise Mistake(f"can't tell queries, keys and values apart in {name}; use --tune full")
        return {"q": head_size * queries // keys, "k": head_size, "v": head_size}  # A group for each key head.

    def _note_gaps(self, place: str, found: list[Projection]) -> None:
        reached = {projection.layer for projection in found}
        blocks = [block for block in self.blocks() if any(block.children())]
        numbers = [str(number) for number, block in enumerate(blocks) if reached.isdisjoint(block.modules())]
        if numbers:
            where = f"{len(numbers)} of its {len(blocks)} layers, which have none that we know: {', '.join(numbers)}"
            self._skipped.setdefault(where, []).append(place)

        experts = [module for name, module in self._modules.items() if name.endswith(".experts")]
        if place in ("up", "down") and any(reached.isdisjoint(module.modules()) for module in experts):
            self._skipped.setdefault("the routed experts", []).append(place)
