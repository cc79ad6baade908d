"""A saved model's folder: writing one, and telling what one holds."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ..args import TuneArgs
from ..disk import FORMAT_VERSION, read_stored, write_json
from ..errors import Mistake, blame
from .network import Network
from .peft_format import adapter_config, save_adapter
from .pretrained import configs_in
from .tuning import Tuning

TUNING_WEIGHTS = "tuning.safetensors"
_TUNING_FLAGS = "tuning.json"


def save_tuned(net: Network, tuning: Tuning, source: str, dtype: torch.dtype, folder: Path) -> None:
    """The model's own weights are written in `dtype`. What a mode keeps apart from them stays in float32."""
    mode = tuning.flags.tune
    if mode == "lora":
        save_adapter(net, source, folder / "adapter")
    if mode in ("lora", "ia3"):
        for update in list[Any](net.tuning):
            update.merge(net.hf.get_submodule(update.target))
    elif _added_weights(net):
        save_file(_added_weights(net), folder / TUNING_WEIGHTS)
        flags = {field.name: getattr(tuning.flags, field.name) for field in fields(TuneArgs)}
        version = 1 if tuning.format_1 else FORMAT_VERSION
        write_json(folder / _TUNING_FLAGS, {"format_version": version, "flags": flags})
        folder /= "base"  # Out of from_pretrained's sight, which would load it without the tuning and say nothing.
    _cast(net.hf, dtype)
    net.hf.save_pretrained(folder)


def _added_weights(net: Network) -> dict[str, torch.Tensor]:
    return {key: weight.data for key, weight in net.named_parameters() if not key.startswith("hf.")}


def _cast(hf: Any, dtype: torch.dtype) -> None:
    """A model names the weights that need float32, such as a router's bias, and more of them for float16."""
    kept = list(hf._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        kept += hf._keep_in_fp32_modules or ()
    for key, weight in hf.named_parameters():
        if not any(re.search(pattern, key) for pattern in kept):
            weight.data = weight.data.to(dtype)
    for config in configs_in(hf):
        config.dtype = dtype


def stored_tuning(name: str) -> Tuning | None:
    """That of a folder whose mode's weights could not be merged."""
    path = Path(name, _TUNING_FLAGS)
    if not path.exists():
        return None
    with blame(f"can't read {path}", ValueError, KeyError, TypeError):
        stored = read_stored(path)
        return Tuning(TuneArgs(**stored["flags"]), format_1=stored["format_version"] == 1)


def load_tuning(net: Network, name: str) -> None:
    """Fill in the weights that `tune` has added, from such a folder."""
    with blame(f"can't read {TUNING_WEIGHTS}", Exception):
        tensors = load_file(Path(name, TUNING_WEIGHTS))
        if tensors.keys() != _added_weights(net).keys():
            raise Mistake(f"its tensors are not those that {_TUNING_FLAGS} describes")
        net.load_state_dict(tensors, strict=False)


def base_of(name: str) -> str:
    """Where a model's pretrained weights are, if `name` holds only what was added to them."""
    adapter = adapter_config(name)
    if adapter is not None:
        return base_of(adapter["base_model_name_or_path"])
    if Path(name, _TUNING_FLAGS).exists():
        return str(Path(name, "base"))
    return name
