"""Whether the runs' scores can be compared: they must mean the same, and be taken in the same conditions.

Each function that describes a run gives facts, such as {"--loss": "jsd"}, and `_differences` finds those that vary.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from .methods import Methods, method_flags
from .runs import Row, Run
from .terminal import warn

OWN_QUANTITY = "each method's own"  # said of a column or a panel whose runs mean different things by its metric

_DIVERGENCE_FLAGS = ["loss", "kd_temperature", "loss_top_k", "beta", "alpha", "dkd_alpha", "dkd_beta", "nkd_gamma"]
_OBJECTIVE_FLAGS = ["kd_ratio", "on_policy", "seqkd", "prompt_kl_weight", "label_smoothing", "loss_mean"]
# These can change a score and leave the rows' hash as it is.
_READING_FLAGS = ["max_prompt_length", "max_new_tokens", "row_format"]
# Each with the value that a script without the flag behaves by.
_DECODING_FLAGS = {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "beams": 1}
_NO_DECODING = ("loss", "divergence", "overlap@")  # scores of the references' own tokens


def _flags(run: Run, names: Iterable[str]) -> Row:
    facts = {}
    for name in names:
        option = "--" + name.replace("_", "-")
        facts[option] = run.flags.get(name, _DECODING_FLAGS.get(name))
    return facts


def _code(run: Run) -> str:
    versions = [f"{file} {digest[:8]}" for file, digest in run.code]
    return " then ".join(versions) or f"{run.script}.py of an unrecorded version"


def _meaning(run: Run, metric: str, in_training: bool) -> Row:
    """What decides which quantity goes by the metric's name."""
    if in_training and metric == "loss":
        return _meaning(run, "divergence", in_training) | _flags(run, _OBJECTIVE_FLAGS)
    if metric == "divergence":
        flags = ["teacher", *_DIVERGENCE_FLAGS]
        if run.script == "stored_kd":
            flags = ["store", *_DIVERGENCE_FLAGS]
        is_fork = any(file != f"{run.script}.py" for file, _ in run.code)
        if is_fork or run.script == "context_kd":  # There is no telling which flags shape these.
            flags = method_flags(run)
        return {"code": _code(run)} | _flags(run, flags)
    if metric.startswith(("overlap@", "exaccerr")):
        return _flags(run, ["teacher"])
    if metric.startswith(("accuracy", "exact_match")):
        facts = {"--paper-scoring": bool(run.flags.get("paper_scoring"))}
        if metric.startswith("accuracy") and run.flags.get("answer"):
            facts |= _flags(run, ["answer"])
        return facts
    if metric == "loss":
        return _flags(run, ["rank_temperature"])
    return {}


def _data(run: Run, split: str) -> Row:
    digest = run.tests.get(split, run.dev_hash)[:8]
    if not digest:
        limit = run.flags.get("eval_limit") or "all"
        digest = f"{limit} held out of {run.train_hash[:8]}"
    return {f"the data of {split} (rows, template, tokenizer or budgets)": digest}


def _conditions(run: Run, split: str, metric: str, same_references: bool) -> Row:
    facts = _flags(run, _READING_FLAGS)
    if not same_references:  # Answers to the same questions can be ranked, whatever the template or the tokenizer.
        facts |= _data(run, split)
    if not metric.startswith(_NO_DECODING):
        facts |= _flags(run, _DECODING_FLAGS)
    return facts


def _everything(run: Run) -> Row:
    facts = {f"the code of {run.script}": _code(run)}
    if run.train_hash:
        facts["the data of --train (rows, template, tokenizer or budgets)"] = run.train_hash[:8]
    for split in run.results or ["dev"]:  # An unfinished run has a dev curve.
        facts |= _data(run, split)
    for name in ("eval_seeds", *_READING_FLAGS, *_DECODING_FLAGS):
        if name in run.flags:
            facts |= _flags(run, [name])
    return facts


def _differences(methods: Methods, describe: Callable[[Run], Row]) -> dict[str, str]:
    """The facts in which the runs differ, each with a sentence on which rows have which value."""
    holders: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for name, runs in methods.items():
        for run in runs:
            for fact, value in describe(run).items():
                holders[fact].setdefault(str(value), []).append(name)
    differences = {}
    for fact, by_value in holders.items():
        sides = []
        for value, names in by_value.items():
            sides.append(f"{value} in {', '.join(dict.fromkeys(names))}")
        if len(sides) > 1:
            differences[fact] = "; ".join(sides)
    return differences


def differing_meanings(methods: Methods, metric: str, in_training: bool = False) -> list[str]:
    describe = partial(_meaning, metric=metric, in_training=in_training)
    return list(_differences(methods, describe))


def differing_conditions(methods: Methods, split: str, metric: str, same_references: bool) -> list[str]:
    describe = partial(_conditions, split=split, metric=metric, same_references=same_references)
    return list(_differences(methods, describe))


def warn_of_differences(methods: Methods) -> None:
    for name, (run, *_) in methods.items():
        if len(run.code) > 1:
            warn(f"the code of {name} changed while it ran: {_code(run)}")
    for fact, sides in _differences(methods, _everything).items():
        if fact == "--row-format":
            sides += ". Their rows were read differently, so their scores aren't comparable"
        warn(f"the runs differ in {fact}: {sides}")
