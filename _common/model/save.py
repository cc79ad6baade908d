"""A model's files: finding them in a folder or on the Hub, saving them with new weights, and a hash of them."""

import copy
import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.utils import cached_file

from ..data.tokenizer import Tokens, at_commit
from ..disk import FORMAT_VERSION, read_json, read_stored, write_json
from ..errors import Mistake, blame
from ..flags import UNLIMITED, TuneArgs
from ..migrate import names_in_format_1
from ..tuning import peft_format
from ..types import Row
from .forward import Network

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TUNING_WEIGHTS = "tuning.safetensors"
_TUNING_FLAGS = "tuning.json"
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tokenizer.model", "spiece.model")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


# --- Finding them. `commits` has the commit of each Hub name, so that a run reads one state of a repository ---


def find_file(name: str, file: str, commits: Row) -> Path | None:
    """A Hub model's file is fetched into the cache. The first file that is found pins the commit."""
    source, revision = at_commit(name, commits)
    found = cached_file(source, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    if found and not Path(source).exists():
        commits.setdefault(name, Path(found).parent.name)
    return Path(found) if found else None


def _need_file(name: str, file: str, commits: Row) -> Path:
    found = find_file(name, file, commits)
    if found is None:
        raise Mistake(f"can't find {file} in {name}")
    return found


def _adapter_config(name: str, commits: Row) -> Row | None:
    """A Hub repository that has whole weights beside an adapter is read as the whole model."""
    path = find_file(name, peft_format.CONFIG, commits)
    if path is None or (name in commits and any(find_file(name, file, commits) for file in _WEIGHT_FILES)):
        return None
    return read_json(path)


def lineage(name: str, commits: Row) -> list[str]:
    """`name`, and if that holds only what was added to a model, that model, and so on down to pretrained weights."""
    adapter = _adapter_config(name, commits)
    if adapter is None:
        return [name, str(Path(name, "base"))] if stored_tuning(name) else [name]
    base = adapter["base_model_name_or_path"]
    if adapter.get("revision") and not Path(base).exists():
        base += "@" + adapter["revision"]
    return [name, *lineage(base, commits)]


def base_of(name: str, commits: Row | None = None) -> str:
    """Where a model's pretrained weights and its config are."""
    return lineage(name, {} if commits is None else commits)[-1]


def adapters_in(name: str, commits: Row) -> list[tuple[Row, Path]]:
    """The config and the weights' file of each peft adapter that lies over the base, from the top."""
    configs = {source: _adapter_config(source, commits) for source in lineage(name, commits)}
    return [(config, _need_file(source, peft_format.WEIGHTS, commits)) for source, config in configs.items() if config]


def stored_tuning(name: str) -> TuneArgs | None:
    """The flags of a folder whose --tune mode has weights that can't be merged."""
    path = Path(name, _TUNING_FLAGS)
    if not path.exists():
        return None
    with blame(f"can't read {path}", ValueError, KeyError, TypeError):
        return TuneArgs(**read_stored(path)["flags"])


def tuning_of(name: str, args: TuneArgs, trained: bool) -> TuneArgs:
    """The flags of the tuning that a model has: a stored one's, or else the command's."""
    return stored_tuning(name) or (args if trained else TuneArgs())


def load_tuning(net: Network, name: str) -> None:
    """Fill in the weights that `tune` has added, from such a folder."""
    with blame(f"can't read {_TUNING_WEIGHTS}", Exception):
        tensors = load_file(Path(name, _TUNING_WEIGHTS))
        names = {name: name for name in _added_weights(net)}
        stored = read_stored(Path(name, _TUNING_FLAGS))
        if stored["format_version"] == 1:
            names = names_in_format_1(names, tensors, net.tuning_targets(), stored["flags"]["tune"])
        if tensors.keys() != set(names.values()):
            raise Mistake(f"its tensors are not those that {_TUNING_FLAGS} describes")
        net.load_state_dict({key: tensors[old] for key, old in names.items()}, strict=False)


def _added_weights(net: Network) -> dict[str, torch.Tensor]:
    return {key: weight.data for key, weight in net.named_parameters() if not key.startswith("hf.")}


# --- Saving. The source's own files are carried over, since other tools misread those that transformers 5 writes ---


def save_network(net: Network, model: Tokens, folder: Path) -> None:
    """`net` is a copy in float32, which may be changed. Tuning weights that can't be merged are saved in float32."""
    commits = model.args.commits
    tuning = tuning_of(model.name, model.args, model.trained)
    whole = folder
    if tuning.tune == "lora":
        base, commit = at_commit(model.name, commits)
        peft_format.save_adapter(net, base if commit else os.path.abspath(base), commit, folder / "adapter")
        save_tokenizer(model, folder / "adapter")
    if tuning.tune in ("lora", "ia3"):
        for update in list[Any](net.tuning):
            update.merge(net.hf.get_submodule(update.target))
    elif _added_weights(net):
        flags = {field.name: getattr(tuning, field.name) for field in fields(TuneArgs)}
        write_json(folder / _TUNING_FLAGS, {"format_version": FORMAT_VERSION, "flags": flags})
        save_file(_added_weights(net), folder / _TUNING_WEIGHTS)
        whole = folder / "base"  # Out of from_pretrained's sight, which would silently load it without the tuning.

    dtype = torch.bfloat16 if net.stored_dtype == net.dtype == torch.bfloat16 else torch.float32
    dtype = DTYPES.get(model.args.save_dtype, dtype)
    _cast(net.hf, dtype)
    generation = _greedy_settings(net, model)
    save_model(net.hf, base_of(model.name, commits), commits, dtype, whole)
    write_json(whole / "generation_config.json", generation)
    save_tokenizer(model, folder)
    follow_umask(folder)


def _cast(hf: Any, dtype: torch.dtype) -> None:
    """A model names the weights that need float32, such as a router's bias, and more of them for float16."""
    kept = list(hf._keep_in_fp32_modules_strict or ())
    if dtype == torch.float16:
        kept += hf._keep_in_fp32_modules or ()
    for key, weight in hf.named_parameters():
        if not any(re.search(pattern, key) for pattern in kept):
            weight.data = weight.data.to(dtype)


def _greedy_settings(net: Network, model: Tokens) -> Row:
    """So that generate() writes what we evaluate. The source's sampling, beams and minimum length are left behind."""
    settings = {key: getattr(net.hf.generation_config, key) for key in ("bos_token_id", "pad_token_id")}
    settings["eos_token_id"] = model.stop_ids
    if net.seq2seq:
        settings["decoder_start_token_id"] = net.start_token
    if len(model.forced_ids) == 1:
        settings["forced_bos_token_id"] = model.forced_ids[0]
    if 1 < model.args.max_new_tokens < UNLIMITED:  # It is 1 in a run that has no rows.
        settings["max_new_tokens"] = min(model.args.max_new_tokens, model.context)
    settings["ends_replies_with_eos"] = model.ends_with_eos or None
    settings["repetition_penalty"] = getattr(model.args, "repetition_penalty", 1.0)
    return {key: value for key, value in settings.items() if value is not None}


def save_model(hf: Any, source: str, commits: Row, dtype: torch.dtype, folder: Path) -> None:
    """The weights of `hf`, which are in `dtype`, with the source's config, generation settings and processor."""
    hf.generation_config = transformers.GenerationConfig()  # transformers refuses to save some that it loads.
    hf.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    _carry_over(source, ["generation_config.json", *PROCESSOR_FILES], commits, folder)

    config = read_json(_need_file(source, "config.json", commits)) | {"architectures": [type(hf).__name__]}
    if "torch_dtype" not in config:
        config.setdefault("dtype", None)
    _describe_weights(config, dtype, has_mtp=any("mtp" in key for key in hf.state_dict()))
    write_json(folder / "config.json", config)


def _describe_weights(config: Row, dtype: torch.dtype, has_mtp: bool) -> None:
    """Make a config, and those within it, say what was saved. Few classes load a multi-token-prediction head."""
    for key, value in list(config.items()):
        if key in ("quantization_config", "transformers_weights"):
            del config[key]
        elif key in ("dtype", "torch_dtype"):
            config[key] = str(dtype).removeprefix("torch.")
        elif isinstance(value, dict):
            _describe_weights(value, dtype, has_mtp)
        elif value and not has_mtp and re.fullmatch(r"use_mtp|mtp_num_\w*layers|num_(mtp|nextn)_\w+", key):
            config[key] = type(value)()  # 0, or false


def save_tokenizer(model: Tokens, folder: Path) -> None:
    """The files that the tokenizer was read from, with the chat template that the model has learnt."""
    tokenizer, commits = copy.copy(model.tokenizer), model.args.commits
    tokenizer.chat_template = model.learnt_template
    tokenizer.save_pretrained(folder)  # for the template, any code of its own, and files that the source lacks
    files = [*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values()]
    if model.learnt_template == model.tokenizer.chat_template and not model.borrows_template:
        files.append("chat_template.json")  # a processor's
    _carry_over(model.tokenizer_source, files, commits, folder)

    found = find_file(model.tokenizer_source, "tokenizer_config.json", commits)
    config = read_json(found) if found else {}
    if config.get("chat_template") != model.learnt_template:
        config.pop("chat_template", None)
    # The tokenizer's class may be named only in its own model's config.json, which is not the one in this folder.
    if model.args.tokenizer or not (folder / "config.json").exists():
        config["tokenizer_class"] = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
    write_json(folder / "tokenizer_config.json", config)


def _carry_over(source: str, files: list[str], commits: Row, folder: Path) -> None:
    for file in files:
        if found := find_file(source, file, commits):
            shutil.copyfile(found, folder / file)


def follow_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read. Some file systems have no modes to change."""
    for path in folder.rglob("*.safetensors"):
        with suppress(OSError):
            shutil.copymode(folder / "tokenizer_config.json", path)


# --- Fingerprints, by which a resumed run checks that its models haven't changed ---

_PIECES = 256
_PIECE_BYTES = 4096


def fingerprint(name: str, commits: Row) -> str:
    """A hash of a model's weights and config, which doesn't depend on where the files are."""
    digest = hashlib.sha256()
    with blame(f"can't read the weights of {name}", OSError, ValueError, KeyError):
        for adapter, weights in adapters_in(name, commits):
            digest.update(repr([adapter.get(key) for key in ("r", "lora_alpha", "use_rslora")]).encode())
            digest.update(_sample(weights))
        if stored_tuning(name):
            digest.update(_sample(Path(name, _TUNING_WEIGHTS)))
        base = base_of(name, commits)
        config = read_json(_need_file(base, "config.json", commits))
        for path in _weight_files(base, config, commits):
            digest.update(_sample(path))
    for key in ("transformers_version", "_name_or_path"):
        config.pop(key, None)
    digest.update(json.dumps(config, sort_keys=True).encode())
    return digest.hexdigest()


def _weight_files(name: str, config: Row, commits: Row) -> list[Path]:
    for file in filter(None, [*_WEIGHT_FILES, config.get("transformers_weights")]):
        found = find_file(name, file, commits)
        if found and file.endswith(".json"):
            shards = set(read_json(found)["weight_map"].values())
            return [_need_file(name, shard, commits) for shard in sorted(shards)]
        if found:
            return [found]
    raise Mistake("can't find model.safetensors or pytorch_model.bin")


def _sample(path: Path) -> bytes:
    """A file's size, and evenly spaced pieces of it."""
    size = path.stat().st_size
    pieces = [str(size).encode()]
    with open(path, "rb") as file:
        for number in range(_PIECES):
            file.seek(size * number // _PIECES)
            pieces.append(file.read(_PIECE_BYTES))
    return b"".join(pieces)
