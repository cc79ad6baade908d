"""Saving a model. The source's own files are carried over, since other tools misread those of transformers 5."""

import copy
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
from safetensors.torch import save_file

from ..data.tokenizer import Tokens
from ..disk import FORMAT_VERSION, write_json
from ..flags import TuneArgs
from ..hub import TUNING_FLAGS, TUNING_WEIGHTS
from ..tuning import peft_format
from ..types import Row
from .forward import Network
from .load import DTYPES, MTP_SETTING, Source


def save_network(net: Network, model: Tokens, source: Source, folder: Path) -> None:
    """`net` is a copy in float32, which may be changed. Tuning weights that can't be merged are saved in float32."""
    tuning = source.tuning
    whole = folder
    if tuning.tune == "lora" and not source.is_adapter:  # peft would put it on the first adapter's base alone.
        base, commit = source.revision
        peft_format.save_adapter(net, base if commit else os.path.abspath(base), commit, folder / "adapter")
        save_tokenizer(model, folder / "adapter")
    if tuning.tune in ("lora", "ia3"):
        for update in list[Any](net.tuning):
            update.merge(net.hf.get_submodule(update.target))
    elif net.added_weights():
        flags = {field.name: getattr(tuning, field.name) for field in fields(TuneArgs)}
        write_json(folder / TUNING_FLAGS, {"format_version": FORMAT_VERSION, "flags": flags})
        save_file(net.added_weights(), folder / TUNING_WEIGHTS)
        whole = folder / "base"  # Out of from_pretrained's sight, which would silently load it without the tuning.

    dtype = torch.bfloat16 if net.stored_dtype == net.dtype == torch.bfloat16 else torch.float32
    dtype = DTYPES.get(model.args.save_dtype, dtype)
    _cast(net.hf, dtype)
    generation = _greedy_settings(net, model)
    save_model(net.hf, source, dtype, whole)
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
    """So that generate() writes what we evaluate. The source's sampling, beams and limits are left behind.

    A `max_new_tokens` here would override a caller's `max_length`, which is what lm-evaluation-harness gives.
    """
    settings = {key: getattr(net.hf.generation_config, key) for key in ("bos_token_id", "pad_token_id")}
    settings["eos_token_id"] = model.stop_ids
    if net.seq2seq:
        settings["decoder_start_token_id"] = net.start_token
    if len(model.forced_ids) == 1:
        settings["forced_bos_token_id"] = model.forced_ids[0]
    settings["ends_replies_with_eos"] = model.ends_with_eos or None
    settings["repetition_penalty"] = getattr(model.args, "repetition_penalty", 1.0)
    return {key: value for key, value in settings.items() if value is not None}


def save_model(hf: Any, source: Source, dtype: torch.dtype, folder: Path) -> None:
    """The weights of `hf`, which are in `dtype`, with the source's config, generation settings and processor."""
    hf.generation_config = transformers.GenerationConfig()  # transformers refuses to save some that it loads.
    hf.save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    for file, content in source.files.items():
        (folder / file).write_bytes(content)
    config = json.loads(source.files["config.json"]) | {"architectures": [type(hf).__name__]}
    if "torch_dtype" not in config:
        config.setdefault("dtype", None)
    _describe_weights(config, dtype, has_mtp=any("mtp" in key for key in hf.state_dict()))
    write_json(folder / "config.json", config)


def _describe_weights(config: Row, dtype: torch.dtype, has_mtp: bool) -> None:
    """Make a config, and those within it, say what was saved. Few classes load a multi-token-prediction head."""
    for key, value in list(config.items()):
        if key in ("quantization_config", "transformers_weights", "_name_or_path"):
            del config[key]
        elif key in ("dtype", "torch_dtype"):
            config[key] = str(dtype).removeprefix("torch.")
        elif isinstance(value, dict):
            _describe_weights(value, dtype, has_mtp)
        elif value and not has_mtp and re.fullmatch(MTP_SETTING, key):
            config[key] = type(value)()  # 0, or false


def save_tokenizer(model: Tokens, folder: Path) -> None:
    """The files that the tokenizer was read from, with the chat template that the model has learnt."""
    tokenizer = copy.copy(model.tokenizer)
    tokenizer.chat_template = model.learnt_template
    tokenizer.save_pretrained(folder)  # for the template, any code of its own, and files that the source lacks
    has_own_template = model.learnt_template == model.tokenizer.chat_template and not model.borrows_template
    for file, content in model.tokenizer_files.items():
        if file != "chat_template.json" or has_own_template:  # That one is a processor's.
            (folder / file).write_bytes(content)

    config = json.loads(model.tokenizer_files.get("tokenizer_config.json", "{}"))
    config = {key: value for key, value in config.items() if not key.endswith(("name_or_path", "_file"))}  # local paths
    config["eos_token"] = config.get("eos_token") or tokenizer.eos_token
    if config.get("chat_template") != model.learnt_template:
        config.pop("chat_template", None)
    # The tokenizer's class may be named only in its own model's config.json, which is not the one in this folder.
    if model.args.tokenizer or not (folder / "config.json").exists():
        config["tokenizer_class"] = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")
    write_json(folder / "tokenizer_config.json", config)


def follow_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read. Some file systems have no modes to change."""
    for path in folder.rglob("*.safetensors"):
        with suppress(OSError):
            shutil.copymode(folder / "tokenizer_config.json", path)
