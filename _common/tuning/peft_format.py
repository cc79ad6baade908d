"""A LoRA as the peft library stores it: writing ours, and merging one into its base."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..disk import write_json
from ..errors import Mistake, blame
from ..hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ..model.forward import Network
from ..types import Row
from .projections import matrix_of, set_matrix

_ROOT = "base_model.model."  # Every tensor's name begins with it.
_NESTED = ".base_layer"  # peft wraps a layer once for each stack of experts, and so the earlier stack is further in.


# --- Writing ---


def save_adapter(net: Network, base: str, commit: str | None, folder: Path) -> None:
    """`base` is the model that was tuned: a folder, or a Hub name with its `commit`."""
    parts = defaultdict(list)
    for update in list[Any](net.tuning):
        parts[update.target, update.key].append(update)
    rank = update.b.shape[-1] * max(map(len, parts.values()))
    linears = [target for target, key in parts if key == "weight"]
    stacks = [f"{target}.{key}" for target, key in parts if key != "weight"]

    tensors = {}
    for (target, key), updates in parts.items():
        a, b = _as_one_update(updates, rank)
        if key != "weight":
            keys = _tuned_stacks(net.hf.get_submodule(target), target, stacks)
            target += _NESTED * keys[::-1].index(key)
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)  # [experts × r, in] and [out, r × experts]
        if net.hf.config.model_type == "laguna":  # peft finds these only by the name that they have in a checkpoint.
            target = target.replace(".shared_experts.", ".shared_expert.")
        tensors[f"{_ROOT}{target}.lora_A.weight"] = a.contiguous()
        tensors[f"{_ROOT}{target}.lora_B.weight"] = b.contiguous()

    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if net.seq2seq else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": commit,
        "target_modules": linears,
        "r": rank,
        "lora_alpha": rank * update.scale,
        "lora_dropout": update.dropout.p,
        "fan_in_fan_out": isinstance(net.hf.get_submodule(update.target), Conv1D),
    }
    if stacks:
        config |= {"target_parameters": stacks, "lora_dropout": 0.0}  # With these, peft refuses any dropout.
    write_json(folder / ADAPTER_CONFIG, config)
    save_file(tensors, folder / ADAPTER_WEIGHTS)


def _as_one_update(updates: list[Any], rank: int) -> tuple[Tensor, Tensor]:
    """peft updates a fused matrix as a whole, and all at one rank. So its parts are stacked, and filled with zeros."""
    a = torch.cat([update.a for update in updates], -2)
    b = torch.cat([update.whole_b() for update in updates], -1)
    spare = rank - b.shape[-1]
    return F.pad(a, (0, 0, 0, spare)), F.pad(b, (0, spare))


def _tuned_stacks(layer: nn.Module, name: str, targets: list[str]) -> list[str]:
    """Which of a layer's own weights `target_parameters` names, in the layer's order."""
    endings = tuple(f".{target}" for target in targets)
    return [key for key, _ in layer.named_parameters(recurse=False) if f".{name}.{key}".endswith(endings)]


# --- Reading ---


def merge_adapter(hf: nn.Module, config: Row, weights: Path) -> None:
    """Add an adapter to the weights of its base, `hf`."""
    with blame("can't read the adapter", Exception):
        tensors = load_file(weights)
        _check_plain(config, tensors)
        layers = {_plain_name(path): module for path, module in hf.named_modules()}
        for key in tensors:
            if key.endswith(".lora_A.weight"):
                target = key.removeprefix(_ROOT).removesuffix(".lora_A.weight")
                _merge(layers, target, tensors[key], tensors[key.replace("lora_A", "lora_B")], config)


def _check_plain(config: Row, tensors: dict[str, Tensor]) -> None:
    odd = [key for key in tensors if not re.search(r"\d\..*\.lora_[AB]\.weight$", key)]
    odd += [key for key in ("rank_pattern", "alpha_pattern", "alora_invocation_tokens") if config.get(key)]
    if config["peft_type"] != "LORA":
        odd.append(config["peft_type"])
    if config.get("init_lora_weights", True) not in (True, False, "gaussian"):  # The others change the base too.
        odd.append(config["init_lora_weights"])
    if odd:
        raise Mistake(f"it has {odd[0]}, and we read only a plain LoRA inside the layers; merge it with peft first")


def _plain_name(name: str) -> str:
    """An adapter may have been made for a model with its vision tower, or for its language model alone."""
    return name.replace("language_model.", "").replace(".shared_experts.", ".shared_expert.")


def _merge(layers: dict[str, nn.Module], target: str, a: Tensor, b: Tensor, config: Row) -> None:
    name = target.replace(_NESTED, "")
    layer = layers.get(_plain_name(name))
    if layer is None:
        raise Mistake(f"its base has no layer {name}; merge it with peft first")
    key = "weight"
    if not isinstance(layer, nn.Linear | Conv1D):
        keys = _tuned_stacks(layer, name, config["target_parameters"])
        key = keys[::-1][target.count(_NESTED)]
        a = a.unflatten(0, (-1, config["r"]))
        b = b.unflatten(1, (config["r"], -1)).permute(2, 0, 1)

    divisor = config["r"] ** 0.5 if config.get("use_rslora") else config["r"]
    update = config["lora_alpha"] / divisor * (b.float() @ a.float())
    set_matrix(layer, matrix_of(layer, key) + update, key)
