"""Whether the runs' metrics can be compared: they must mean the same, and be evaluated in the same way.

A run is described by facts, such as {"--loss": "jsd"}, and `differing` finds those that vary.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from .runs import Methods, Row, Run, note, warn

_DIVERGENCE_FLAGS = ["loss", "kd_temperature", "loss_top_k", "beta", "alpha", "dkd_alpha", "dkd_beta", "nkd_gamma"]
_OBJECTIVE_FLAGS = ["kd_ratio", "on_policy", "seqkd", "prompt_kl_weight", "label_smoothing", "loss_mean"]
_TRAINING_FLAGS = ["lr", "schedule", "warmup", "weight_decay", "betas", "clip", "epochs", "steps", "batch_size"]
_TRAINING_FLAGS += ["tune", "dropout", "train_limit"]
_DEFAULTS = {"top_k": 0, "top_p": 1, "repetition_penalty": 1, "beams": 1}  # how a script without the flag behaves


def _flags(run: Run, *names: str) -> Row:
    return {"--" + name.replace("_", "-"): run.flags.get(name, _DEFAULTS.get(name)) for name in names}


def _code(run: Run) -> str:
    versions = [f"{file} {digest[:8]}" for file, digest in run.code]
    return " then ".join(versions) or f"{run.script}.py of an unrecorded version"


def _data(run: Run, split: str) -> str:
    """The hash of the split's token ids and references."""
    held_out = f"{run.flags.get('eval_limit') or 'all'} held out of {run.train_hash[:8]}"
    return run.tests.get(split, run.dev_hash)[:8] or held_out


def _decoding(run: Run) -> Row:
    sampling = ["top_k", "top_p"] if run.flags["eval_temperature"] else []
    return _flags(run, "eval_temperature", *sampling, "repetition_penalty", "beams")


def meaning(run: Run, split: str, metric: str) -> Row:
    """What decides which quantity goes by the metric's name. The empty split stands for the training steps."""
    if metric == "loss" and not split:
        return meaning(run, split, "divergence") | _flags(run, *_OBJECTIVE_FLAGS)
    if metric == "loss":
        return _flags(run, "rank_temperature")
    if metric == "divergence":
        flags = ["store" if "store" in run.flags else "teacher", *_DIVERGENCE_FLAGS]
        is_fork = any(file != f"{run.script}.py" for file, _ in run.code)
        if is_fork or run.script == "context_kd":  # There is no telling which flags shape these.
            flags = run.method_flags()
        return {"code": _code(run)} | _flags(run, *flags)
    if metric.startswith(("overlap@", "exaccerr")):
        return _flags(run, "teacher")
    facts: Row = {}
    if metric in ("accuracy", "exact_match", "no_value"):
        facts["--paper-scoring"] = bool(run.flags.get("paper_scoring"))
    if metric in ("accuracy", "no_value") and split in run.results:
        default = "text" if "rougeL" in run.results[split] else "number"  # Rows with a value get no ROUGE.
        rule = run.flags.get("answer") or default
        facts["--answer"] = "number" if rule == "python" else rule  # A program's result is compared as a number.
    return facts


def differing(described: Iterable[Row]) -> list[str]:
    values = defaultdict(set)
    for facts in described:
        for fact, value in facts.items():
            values[fact].add(str(value))
    return [fact for fact in values if len(values[fact]) > 1]


def obstacles(runs: Sequence[Run], split: str, metric: str, same_references: bool) -> list[str]:
    """The differences between the runs that could change this metric, apart from the models being evaluated."""
    generated = not metric.startswith(("loss", "divergence", "overlap@"))
    # Equal hashes show that the prompts were truncated alike, except in format 1, which hashed their text.
    same_prompts = len({_data(run, split) for run in runs}) == 1 and runs[0].format != "1"
    limits = [run.flags.get("max_new_tokens") or math.inf for run in runs]
    described = []
    stopped_early = False
    for run, limit in zip(runs, limits, strict=True):
        scores = run.results.get(split, {})
        facts = {"run format": run.format, "the number of rows": scores.get("count")}
        for mark, fact in (("trained_on", "training on these rows"), ("picked_on", "picking best/ on these rows")):
            facts[fact] = scores.get(mark) and str(run.folder)  # No difference rests on those, even if both have it.
        facts |= meaning(run, split, metric)
        if not same_references:  # Answers to the same questions compare, whatever the template or the tokenizer.
            facts["rows, template or tokenizer"] = _data(run, split)
        if not same_prompts:
            facts |= _flags(run, "max_prompt_length")
        if generated:
            facts |= _decoding(run)
            stopped_early |= limit < max(limits) and scores.get("hit_limit") != 0  # Formats 1 and 2 don't record it.
        described.append(facts)
    return differing(described) + (["--max-new-tokens"] if stopped_early else [])


def say_differences(methods: Methods) -> None:
    """Say which rows have which training flags and data. Warn of other code, maximum lengths and decoding."""
    holders: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for name, (run, *_) in methods.items():  # A row's seeds agree in all of these.
        if len(run.code) > 1:
            warn(f"the code of {name} changed while it ran: {_code(run)}")
        facts = {f"the code of {run.script}": _code(run), "run format": run.format}
        facts |= _flags(run, "max_prompt_length", "max_new_tokens") | _decoding(run)
        trains = run.flags.get("steps") != 0
        facts |= _flags(run, *filter(run.flags.__contains__, _TRAINING_FLAGS if trains else ()))
        if trains:
            facts["--train"] = " ".join(run.flags.get("train", ()))
        for fact, value in facts.items():
            holders[fact].setdefault(str(value), []).append(name)
    for fact, by_value in holders.items():
        if len(by_value) > 1:
            sides = [f"{value} in {', '.join(names)}" for value, names in by_value.items()]
            is_choice = fact.removeprefix("--").replace("-", "_") in ("train", *_TRAINING_FLAGS)
            (note if is_choice else warn)(f"the runs differ in {fact}: {'; '.join(sides)}")
