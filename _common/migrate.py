"""How a run of format 1 or 2 becomes one of format 3.

Only config.json is rewritten. The run keeps its files, its flags and its number of steps, and reads its rows by
today's rules. tests/stored/ has runs that the releases themselves wrote.
"""

import hashlib
import json
import math
import re
import struct
import zlib
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from .data.batch import Example
from .data.files import all_files, fingerprint_files, name_tests
from .disk import FORMAT_VERSION, read_lines
from .errors import Mistake
from .flags import UNLIMITED, Args
from .types import Row

# The matrices that tuning modes didn't reach in format 1: fused projections, and routed experts.
_REACHED_SINCE = r"\.(qkv_proj|Wqkv|(q|kv|o)_b_proj|gate_up_proj|(in|out)put_linear|w[123]|fc_(in|out)|experts)$"


def old_defaults(script: str, kind: type[Args]) -> Row:
    """What each flag whose default has changed meant in formats 1 and 2, when it was left out."""
    fine_tunes = script in ("sft", "seq2seq_ft")
    changed = {
        "max_prompt_length": 512 if fine_tunes else 256,
        "max_new_tokens": 128 if script == "seq2seq_ft" else 256,
        "max_teacher_prompt_length": 768,
        "lr": getattr(kind, "full_lr", None),
        "temperature": 0.0 if fine_tunes else 1.0,
        "eval_temperature": None,
        "best_metric": None if fine_tunes else "rougeL",
    }
    # A fork that declares one of these with a default of its own has kept that.
    old = {name: value for name, value in changed.items() if getattr(kind, name, "") in (None, UNLIMITED)}
    by_script: dict[str, Row] = {"cross_tokenizer": {"on_policy": 1.0}, "distillm": {"share": 0.0}}
    return old | by_script.get(script, {}) | {"tune_init": "random"}


def as_meant_before(script: str, args: Args, flags: Row) -> Row:
    """The flags that the same command gave in formats 1 and 2."""
    old = flags | {name: value for name, value in old_defaults(script, type(args)).items() if name not in args.given}
    if old.get("best_metric") == "rougeL" and old.get("answer") not in (None, "text") and script != "sft":
        old["best_metric"] = "accuracy"
    return old


def upgrade(config: Row, out: Path, args: Args) -> Row:
    """The config.json of a begun run, in format 3."""
    if config.get("sources") not in (None, _fingerprint_sources(args)):
        raise Mistake("the files of --train, --dev or --test have changed since it began. Restore them")
    flags = dict(config["flags"])
    version = config["format_version"]
    upgraded = {"from": version, "row_format": flags.pop("row_format", version), "digest": config["data"]["--train"]}
    if version == 1:
        flags["paper_scoring"] = True  # Those were its only rules, and best/ was picked by them.
    if "temperature" in flags:
        flags["eval_temperature"] = flags["temperature"]
    evaluations = [record["step"] for record in read_lines(out / "metrics.jsonl") if record["split"] == "dev"]
    if evaluations and flags["steps"] is None and flags["eval_every"] is None:  # The first came after an epoch.
        upgraded["total_steps"] = evaluations[0] * flags["epochs"]
    # The second half of a model's fingerprint is of its tokenizer, and a student may now take its teacher's template.
    weights = {name: re.sub("^([0-9a-f]{64}).*", r"\1", found) for name, found in config.get("weights", {}).items()}
    kept = {key: value for key, value in config.items() if key != "sources"}
    return kept | {"format_version": FORMAT_VERSION, "flags": flags, "weights": weights, "upgraded": upgraded}


def _fingerprint_sources(args: Args) -> str:
    hashes = {"--train": fingerprint_files(all_files(args.train))} if args.steps != 0 else {}
    if args.dev:
        hashes["--dev"] = fingerprint_files(all_files([args.dev]))
    hashes |= {f"--test {name}": fingerprint_files([file]) for name, file in name_tests(args).items()}
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()


def held_out_before(examples: Iterable[Example], upgraded: Row) -> tuple[np.ndarray, bool]:
    """Which training examples the old rule holds out, and whether those are surely the ones that it held out then.

    That rule went by a prompt's text in its template, so it is sure only if the examples have their old digest.
    """
    digest = hashlib.sha256()
    keys: list[int] = []
    index = None
    for example in examples:
        asked = example.row.get("query") or example.text or str(example.answer)
        keys.append(keys[-1] if example.index == index else zlib.crc32(asked.encode(errors="replace")))
        index = example.index
        digest.update(_as_hashed_before(example, upgraded["row_format"]))
    different = np.unique(keys)
    count = min(100, math.ceil(len(different) / 20)) if len(different) >= 10 else 0
    return np.isin(keys, different[:count]), digest.hexdigest() == upgraded["digest"] or "query" in example.row


def _as_hashed_before(example: Example, row_format: int) -> bytes:
    if row_format == 1:
        prompt = example.row if example.text else [example.row, example.prompt]
        return json.dumps([prompt, example.references, example.answer]).encode()
    lists = (example.prompt, example.cue, example.answer, example.learned)
    numbers = [*map(len, lists), *chain(*lists)]
    texts = json.dumps([example.references, sorted(example.row.items())], separators=(",", ":"))
    return struct.pack(f"<{len(numbers)}q", *numbers) + texts.encode()


def names_in_format_1(names: Iterable[str], stored: Iterable[str], targets: Sequence[str], mode: str) -> dict[str, str]:
    """Each weight's name among those `stored`. `targets` are the layers that tuning.0, tuning.1, ... change today.

    A module that format 1 didn't have gets no name. It starts as it would in a new run, where it changes nothing.
    """
    known = [new for new, target in enumerate(targets) if mode == "bitfit" or not re.search(_REACHED_SINCE, target)]
    old_names = {}
    for name in names:
        found = re.match(r"(.*\btuning\.)(\d+)(\..*)", name)
        if not found:  # It also read a model with a vision tower as its language model alone.
            old_names[name] = name if name in stored else name.replace("language_model.", "")
        elif int(found[2]) in known:
            old_names[name] = f"{found[1]}{known.index(int(found[2]))}{found[3]}"
    if any("tuning." in name and "/" not in name and name not in old_names.values() for name in stored):
        raise Mistake("it tunes layers that can't be tuned, such as a vision tower's. Use it with release 71cd50d")
    return old_names
