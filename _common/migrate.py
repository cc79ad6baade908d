"""How a run of format 1, 2 or 3 becomes one of format 4, when it is opened. tests/stored/ has such runs.

It gets what a run now records: the flags that give its old readings, its number of steps, and its record of rows.
"""

import hashlib
import json
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import numpy as np

from .data.arrow_cache import read_example, to_json
from .data.batch import Example
from .data.files import all_files, fingerprint_files, name_tests, read_rows
from .data.layouts import is_filled, read_history
from .data.leaks import Record, first_of_a_twentieth, hash_of_cells
from .data.messages import is_conversation, read_turns, without
from .disk import FORMAT_VERSION, read_json, read_lines
from .distributed import on_rank_zero, say
from .errors import Mistake
from .flags import LR_FACTORS, UNLIMITED, Args
from .format_strings import template_fields
from .types import Row

# The matrices that tuning modes didn't reach in format 1: fused projections, and routed experts.
_REACHED_SINCE = r"\.(qkv_proj|Wqkv|(q|kv|o)_b_proj|gate_up_proj|(in|out)put_linear|w[123]|fc_(in|out)|experts)$"
_OTHER_ROWS = "has changed since the run began. Restore it, or change --out"


# --- Flags ---


def earlier_flags(version: int, script: str, args: Args) -> tuple[Row, Row]:
    """The flags whose defaults have changed: what this command meant by them in that format, and the defaults then."""
    kind = type(args)
    own = {name for parent in kind.__mro__ if "_common." not in parent.__module__ for name in vars(parent)}  # a fork's
    lr = getattr(kind, "full_lr", 0) if "full_lr" in own else {"promptkd": 5e-5, "seq2seq_ft": 3e-4}.get(script, 1e-4)
    defaults: Row = {"steps": None}
    if script in ("promptkd", "seq2seq_ft", "rank_ft") and "schedule" not in own:
        defaults["schedule"] = "constant"
    if version < 3:
        fine_tunes = script in ("sft", "seq2seq_ft")
        changed = {"max_prompt_length": 512 if fine_tunes else 256, "max_teacher_prompt_length": 768, "lr": lr}
        changed |= {"max_new_tokens": 128 if script == "seq2seq_ft" else 256, "eval_temperature": None}
        changed |= {"temperature": 0.0 if fine_tunes else 1.0, "best_metric": None if fine_tunes else "rougeL"}
        defaults |= {name: value for name, value in changed.items() if getattr(kind, name, "") in (None, UNLIMITED)}
        defaults |= {"cross_tokenizer": {"on_policy": 1.0}, "distillm": {"share": 0.0}}.get(script, {})
        defaults["tune_init"] = "random"
    defaults |= {"best_metric": "ndcg@10"} if script == "rank_ft" else {}
    meant = defaults | ({"lr": round(lr * LR_FACTORS[args.tune], 12)} if version == 3 and hasattr(args, "lr") else {})
    if meant.get("best_metric") and getattr(args, "answer", None) not in (None, "text") and script != "sft":
        meant["best_metric"] = "accuracy"
    return without(meant, *args.given), defaults


def convert(config: Row, out: Path, args: Args, now: Row) -> Row:
    """The config.json of a begun run, in today's format. `now` are the command's flags."""
    version = config["format_version"]
    if version == FORMAT_VERSION:
        return config
    if config.get("sources") not in (None, _fingerprint_sources(args)):
        raise Mistake(f"a file of --train, --dev or --test {_OTHER_ROWS}")
    say(f"{out} was begun by an earlier release. It keeps its flags and its rows.")
    origin = _origin(config, out)
    flags = without(config["flags"], "row_format")
    meant = now | earlier_flags(origin["from"], config["script"], args)[0]
    given = [
        name for name in flags if flags[name] != meant.get(name) and name not in ("eval_temperature", "paper_scoring")
    ]
    flags |= {"raw": True, "parse_cells": version == 3, "train_on": "labels"}
    flags |= {"false_label": "drop", "answer_list": "references"}
    if version == 1:
        flags["paper_scoring"] = True  # Those were its only rules, and best/ was picked by them.
    if version < 3 and "temperature" in flags:
        flags["eval_temperature"] = flags["temperature"]
    if origin["from"] == 3 and not flags["train"]:
        flags["steps"] = args.steps
    converted = {"format_version": FORMAT_VERSION, "converted": origin, "flags": flags, "given": given, "data": {}}
    converted["settled"] = {"target": re.sub(r"^(\s|\\n)+|(\s|\\n)+$", "", args.target)} if args.labels else {}
    converted["total_steps"] = origin.get("total_steps")
    if version < 3:  # A fingerprint's second half is of the tokenizer, and a student may now take another template.
        converted["weights"] = {
            name: found[:64] if found.isalnum() else found for name, found in config.get("weights", {}).items()
        }
    return without(config, "sources", "upgraded") | converted


def _origin(config: Row, out: Path) -> Row:
    """The format in which a run began, and what it recorded then. Format 3 converted earlier runs too."""
    if "upgraded" in config:
        return dict(config["upgraded"])
    version, flags = config["format_version"], config["flags"]
    origin = {"from": version, "row_format": flags.get("row_format", version), "digest": config["data"]["--train"]}
    evaluations = [record["step"] for record in read_lines(out / "metrics.jsonl") if record["split"] == "dev"]
    if evaluations and flags["steps"] is None and flags["eval_every"] is None:  # The first came after an epoch.
        origin["total_steps"] = evaluations[0] * flags["epochs"]
    return origin


def _fingerprint_sources(args: Args) -> str:
    hashes = {"--train": fingerprint_files(all_files(args.train))} if args.steps != 0 else {}
    if args.dev:
        hashes["--dev"] = fingerprint_files(all_files([args.dev]))
    tests = name_tests(args.changed(train=()))  # Held-out rows didn't take the name "dev".
    hashes |= {f"--test {name}": fingerprint_files([file]) for name, file in tests.items()}
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()


# --- Rows ---


def record_of(out: Path, args: Args, train: Sequence[str], load_all: Callable[[], Any]) -> Record | None:
    """The rows that an earlier release held out and left out. `load_all` gives a split of all the training rows."""
    config = read_json(out / "config.json")
    if config["format_version"] == FORMAT_VERSION or not train:
        return None
    origin = _origin(config, out)
    if origin["from"] == 3:
        return on_rank_zero(lambda: _record_in_format_3(args, train))
    whole = load_all()

    def settle() -> Record:
        examples = [whole[index] for index in range(len(whole))]
        is_same = _digest(examples, origin["row_format"]) == origin["digest"][:64]
        was_read_otherwise = config["script"] in ("context_kd", *["seq2seq_ft"] * (origin["row_format"] == 1))
        has_changed = not is_same and not was_read_otherwise and all(map(_is_read_as_before, examples))
        if has_changed or ("upgraded" in config and _digest(examples, 3) != config["data"]["--train"][:64]):
            raise Mistake(f"the data of --train {_OTHER_ROWS}")
        if args.dev or args.eval_every == 0:
            return Record()
        keys: dict[int, int] = {}  # Those formats went by a prompt's text in its template.
        for example in examples:
            asked = example.row.get("query") or example.text or str(example.answer)
            keys.setdefault(example.index, zlib.crc32(asked.encode(errors="replace")))
        rows, prompts = np.array(list(keys.items())).T
        held = rows[np.isin(prompts, first_of_a_twentieth(prompts, prompts))]
        return Record(held_out=held) if is_same or "query" in examples[0].row else Record(left_out=held)

    return on_rank_zero(settle)


def _is_read_as_before(example: Example) -> bool:
    """If all examples are of this plain kind, another digest can only mean other rows."""
    return (
        example.row.keys() <= {"prompt", "raw", "weights"} and example.text == example.row["prompt"] and not example.cue
    )


def _record_in_format_3(args: Args, train: Sequence[str]) -> Record:
    def prompts_in(file: str, split: str) -> Iterator[tuple[list[int], int]]:
        for _, row in read_rows([file], args, split):
            yield list(map(hash, accumulate(_parts_in_format_3(row, args)))), hash_of_cells(row)

    others = [(file, "test") for file in all_files(args.test, "test")]
    others += [(file, "validation") for file in all_files(filter(None, [args.dev]), "validation")]
    trained = [Path(source).resolve() for source in train if Path(source).is_file()]
    others = [(file, split) for file, split in others if Path(file).resolve() not in trained]
    evaluated = {prompts[-1] for other in others for prompts, _ in prompts_in(*other)}
    rows, held = [], set()
    for file in all_files(train):
        found = list(prompts_in(file, "train"))
        rows += [prompts for prompts, _ in found]
        if found and not args.dev and args.eval_every != 0:
            held.update(first_of_a_twentieth(*np.array([(prompts[-1], cells) for prompts, cells in found]).T).tolist())
    is_held = np.array([prompts[-1] in held and evaluated.isdisjoint(prompts) for prompts in rows], bool)
    leaks = np.array([not (held.isdisjoint(prompts) and evaluated.isdisjoint(prompts)) for prompts in rows], bool)
    return Record(np.flatnonzero(is_held), np.flatnonzero(leaks & ~is_held))


def _parts_in_format_3(row: Row, args: Args) -> list[str]:
    """What made two rows the same question: for each reply, the text since the reply before."""
    if "query" in row and not row.keys().isdisjoint(("document", "pos", "neg")):
        return [str(row["query"]).strip()]
    parts = [[row.get(name) for name in sorted(set(template_fields(args.template))) or ["system"]]]
    conversation = row.get("messages") or row.get("conversations") or row.get("prompt")
    with suppress(Mistake):
        if template_fields(args.template):
            turns = []
        elif is_conversation(conversation):
            turns = [(turn["role"] == "assistant", turn["content"]) for turn in read_turns(conversation)]
            turns = turns[:-1] if turns[-1][0] else turns
        else:
            turns = [
                turn for pair in read_history(row.get("history")) for turn in zip((False, True), pair, strict=True)
            ]
            turns += [
                (False, row.get(name)) for name in ("prompt", "instruction", "question", "problem", "input", "context")
            ]
        for is_reply, content in turns:
            parts += [[]] * is_reply
            parts[-1].append(content)
    texts = [" ".join(" ".join(map(str, filter(is_filled, part))).split()) for part in parts]
    return texts if any(texts) else [str(row.get("text") or row.get("source") or row).strip()]


def check_rows(config: Row, data: Any) -> None:
    """Refuse other examples than a run of format 3 began with. `config` is as it lies on the disk."""
    if config["format_version"] != 3 or "upgraded" in config:
        return
    for name, splits in (("--train", [data.train]), ("--dev", [data.dev]), ("--test", data.tests.values())):
        found = []
        for split in filter(None, splits):  # A fork may have added to the digest.
            examples = (read_example(split.table, number) for number in range(len(split.table)))
            found.append(_digest(examples, 3) + split.digest[64:])
        if found != re.findall(r"[0-9a-f]{64,}(?= |$)", config["data"][name]):
            raise Mistake(f"the data of {name} {_OTHER_ROWS}")


def _digest(examples: Iterable[Example], row_format: int) -> str:
    digest = hashlib.sha256()
    for example in examples:
        row = without(example.row, "raw")
        lists = [example.prompt, example.cue, example.answer, example.learned]
        if row_format == 3:
            digest.update(to_json([lists, example.references, sorted(row.items())]).encode())
        elif row_format == 2:
            numbers = [*map(len, lists), *chain(*lists)]
            digest.update(struct.pack(f"<{len(numbers)}q", *numbers))
            digest.update(to_json([example.references, sorted(row.items())]).encode())
        else:
            digest.update(
                json.dumps(
                    [row if example.text else [row, example.prompt], example.references, example.answer]
                ).encode()
            )
    return digest.hexdigest()


# --- The names of tensors ---


def checkpoint_format(config: Row, version: int) -> int:
    """The format of the names in a checkpoint of this `version`. Format 2 could keep those of format 1."""
    return version if version >= 3 else int(config["converted"]["row_format"])


def stored_names(
    version: int, names: Iterable[str], stored: Iterable[str], targets: Sequence[str], mode: str
) -> dict[str, str]:
    """Each weight's name among those `stored`. `targets` are the layers that tuning.0, tuning.1, ... change today.

    A module that format 1 didn't have gets no name. It starts as it would in a new run, where it changes nothing.
    """
    if version > 1:
        return {name: name for name in names}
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
