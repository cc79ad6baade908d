"""A tuned model as files, and back."""

import json
import os
import re
from collections import defaultdict
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from ..args import TuneArgs
from ..disk import FORMAT_VERSION, read_stored, write_json
from ..errors import Mistake, blame
from .network import Network
from .tuning import matrix_of, set_matrix


def save_tuned(net: Network, args: TuneArgs, source: str, folder: Path) -> None:
    if args.tune == "lora":
        _save_peft_adapter(net, args, source, folder / "adapter")
    if args.tune in ("lora", "ia3"):
        for module in list[Any](net.tuning):
            module.merge(net.hf.get_submodule(module.target))
    elif own := {key: weight.data for key, weight in net.named_parameters() if not key.startswith("hf.")}:
        save_file(own, folder / "tuning.safetensors")
        flags = {f.name: getattr(args, f.name) for f in fields(TuneArgs)}
        write_json(folder / "tuning.json", {"format_version": FORMAT_VERSION, "flags": flags})
        folder /= "base"  # Out of from_pretrained's sight, which would load it without the tuning and say nothing.
    net.hf.save_pretrained(folder)


def _save_peft_adapter(net: Network, args: TuneArgs, source: str, folder: Path) -> None:
    """PEFT updates a fused layer as a whole, so our updates to its parts are stacked into one of higher rank."""
    parts = defaultdict(list)
    for module in list[Any](net.tuning):
        parts[module.target].append(module)
    rank, tensors = max(sum(len(m.a) for m in modules) for modules in parts.values()), {}
    for target, modules in parts.items():
        a, b = torch.cat([m.a for m in modules]), torch.cat([m.whole_b() for m in modules], 1)
        tensors[f"base_model.model.{target}.lora_A.weight"] = F.pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"base_model.model.{target}.lora_B.weight"] = F.pad(b, (0, rank - len(a)))
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if net.seq2seq else "CAUSAL_LM",
        "base_model_name_or_path": os.path.abspath(source) if Path(source).exists() else source,
        "target_modules": list(parts),
        "r": rank,
        "lora_alpha": rank * modules[0].scale,
        "lora_dropout": args.tune_dropout,
        "fan_in_fan_out": isinstance(net.hf.get_submodule(target), Conv1D),
    }
    write_json(folder / "adapter_config.json", config)


def stored_tuning(name: str) -> TuneArgs | None:
    return TuneArgs(**read_stored(path)["flags"]) if (path := Path(name, "tuning.json")).exists() else None


def base_of(name: str) -> str:
    """Where a model's pretrained weights are, if `name` holds only what was added to them."""
    if (path := Path(name, "adapter_config.json")).exists():
        return base_of(json.loads(path.read_text("utf-8"))["base_model_name_or_path"])
    return str(Path(name, "base")) if Path(name, "tuning.json").exists() else name


def merge_peft_adapter(hf: Any, name: str) -> None:
    if not (path := Path(name, "adapter_config.json")).exists():
        return
    config = json.loads(path.read_text("utf-8"))
    merge_peft_adapter(hf, config["base_model_name_or_path"])
    with blame("can't read the adapter", Exception):
        tensors = load_file(Path(name, "adapter_model.safetensors"))
    odd = [key for key in tensors if not re.search(r"\d\..*\.lora_[AB]\.weight$", key)]
    odd += [key for key in ("rank_pattern", "alpha_pattern", "alora_invocation_tokens") if config.get(key)]
    if (
        config["peft_type"] != "LORA"
        or odd
        or str(config.get("init_lora_weights")) not in ("True", "False", "gaussian")
    ):
        raise Mistake(f"only a plain LoRA inside the layers can be read {odd[:1]}; merge it with peft first")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    for key in (key for key in tensors if key.endswith("lora_A.weight")):
        linear = hf.get_submodule(key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
        update = tensors[key.replace("lora_A", "lora_B")].float() @ tensors[key].float()
        set_matrix(linear, matrix_of(linear) + scale * update)
