"""A cheap hash of a model's weights and config, by which a resumed run knows that they are the same."""

import hashlib
import json
from pathlib import Path

from transformers.utils import cached_file

from ..disk import read_json
from ..errors import Mistake, blame
from . import peft_format
from .exports import TUNING_WEIGHTS, base_of, stored_tuning

_PIECES = 256
_PIECE_BYTES = 4096


def fingerprint(name: str) -> str:
    """It doesn't depend on where the files are. Those of a Hub name are fetched into the cache, as loading would."""
    digest = hashlib.sha256()
    with blame(f"can't read the weights of {name}", OSError, ValueError, KeyError):
        while adapter := peft_format.adapter_config(name):
            scale = [adapter.get(key) for key in ("r", "lora_alpha", "use_rslora")]
            digest.update(repr(scale).encode())
            digest.update(_sample(Path(name, peft_format.WEIGHTS)))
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
