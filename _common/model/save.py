"""A saved model's folder: writing one, telling what one holds, and a hash by which a run knows it again."""

import hashlib
import json
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.utils import cached_file

from ..disk import FORMAT_VERSION, read_json, read_stored, write_json
from ..errors import Mistake, blame
from ..flags import TuneArgs
from ..migrate import names_in_format_1
from ..tuning.peft_format import WEIGHTS, adapter_config, save_adapter
from .forward import Network

TUNING_WEIGHTS = "tuning.safetensors"
_TUNING_FLAGS = "tuning.json"


def save_tuned(net: Network, tuning: TuneArgs, source: str, dtype: torch.dtype, folder: Path) -> None:
    """The model's own weights are written in `dtype`. What a mode keeps apart from them stays in float32."""
    mode = tuning.tune
    if mode == "lora":
        save_adapter(net, source, folder / "adapter")
    if mode in ("lora", "ia3"):
        for update in list[Any](net.tuning):
            update.merge(net.hf.get_submodule(update.target))
    elif _added_weights(net):
        save_file(_added_weights(net), folder / TUNING_WEIGHTS)
        flags = {field.name: getattr(tuning, field.name) for field in fields(TuneArgs)}
        write_json(folder / _TUNING_FLAGS, {"format_version": FORMAT_VERSION, "flags": flags})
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
    for config in _configs_in(hf):
        config.dtype = dtype


def _configs_in(hf: Any) -> list[Any]:
    """The model's config, and those of its parts."""
    return [module.config for module in hf.modules() if isinstance(module, transformers.PreTrainedModel)]


def stored_tuning(name: str) -> TuneArgs | None:
    """That of a folder whose mode's weights could not be merged."""
    path = Path(name, _TUNING_FLAGS)
    if not path.exists():
        return None
    with blame(f"can't read {path}", ValueError, KeyError, TypeError):
        return TuneArgs(**read_stored(path)["flags"])


def load_tuning(net: Network, name: str) -> None:
    """Fill in the weights that `tune` has added, from such a folder."""
    with blame(f"can't read {TUNING_WEIGHTS}", Exception):
        tensors = load_file(Path(name, TUNING_WEIGHTS))
        names = {name: name for name in _added_weights(net)}
        stored = read_stored(Path(name, _TUNING_FLAGS))
        if stored["format_version"] == 1:
            names = names_in_format_1(names, tensors, net.tuning_targets(), stored["flags"]["tune"])
        if tensors.keys() != set(names.values()):
            raise Mistake(f"its tensors are not those that {_TUNING_FLAGS} describes")
        net.load_state_dict({key: tensors[old] for key, old in names.items()}, strict=False)


def base_of(name: str) -> str:
    """Where a model's pretrained weights are, if `name` holds only what was added to them."""
    adapter = adapter_config(name)
    if adapter is not None:
        return base_of(adapter["base_model_name_or_path"])
    if Path(name, _TUNING_FLAGS).exists():
        return str(Path(name, "base"))
    return name


# --- Fingerprints ---

_PIECES = 256
_PIECE_BYTES = 4096


def fingerprint(name: str) -> str:
    """It doesn't depend on where the files are. Those of a Hub name are fetched into the cache, as loading would."""
    digest = hashlib.sha256()
    with blame(f"can't read the weights of {name}", OSError, ValueError, KeyError):
        while adapter := adapter_config(name):
            scale = [adapter.get(key) for key in ("r", "lora_alpha", "use_rslora")]
            digest.update(repr(scale).encode())
            digest.update(_sample(Path(name, WEIGHTS)))
            name = adapter["base_model_name_or_path"]
        if stored_tuning(name):
            digest.update(_sample(Path(name, TUNING_WEIGHTS)))
        for path in _weight_files(base_of(name)):
            digest.update(_sample(path))
        digest.update(_settings(base_of(name)))
    return digest.hexdigest()


def _settings(name: str) -> bytes:
    """The same weights are another model under another config."""
    config = read_json(Path(str(cached_file(name, "config.json"))))
    for key in ("transformers_version", "_name_or_path"):
        config.pop(key, None)
    return json.dumps(config, sort_keys=True).encode()


def _weight_files(name: str) -> list[Path]:
    """The ones that from_pretrained reads."""
    for file in ("model.safetensors", "pytorch_model.bin"):
        whole = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
        if whole:
            return [Path(whole)]
        index = cached_file(name, f"{file}.index.json", _raise_exceptions_for_missing_entries=False)
        if index:
            shards = set(read_json(Path(index))["weight_map"].values())
            return [Path(str(cached_file(name, shard))) for shard in sorted(shards)]
    raise Mistake("it has neither model.safetensors nor pytorch_model.bin")


def _sample(path: Path) -> bytes:
    """A file's size, and evenly spaced pieces of it."""
    size = path.stat().st_size
    pieces = [str(size).encode()]
    with open(path, "rb") as file:
        for number in range(_PIECES):
            file.seek(size * number // _PIECES)
            pieces.append(file.read(_PIECE_BYTES))
    return b"".join(pieces)
