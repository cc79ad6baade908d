"""Which runs are seeds of one method, and what its row is called."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from .runs import Run
from .terminal import Mistake

Methods = dict[str, list[Run]]

# Flags that say nothing about the method. The files that some of them name are compared by their rows' hash.
_IGNORED_FLAGS = {
    *("seed", "out", "train", "dev", "test", "row_format", "template_date"),
    *("save_every", "save_dtype", "keep", "report_to", "no_baselines", "check", "baselines", "only_store"),
    *("micro_batch_size", "micro_batch_tokens", "eval_batch_size", "gpus", "gpu_memory"),
    *("parallel", "cpu_offload", "activation_checkpointing", "compile", "trust_remote_code"),
}
_SEED_WORD = re.compile(r"[-_.]seed[-_=]?\d+|seed[-_=]?\d+[-_.]?")  # in kd-seed0, kd/seed0 or seed0-kd
_LAST_NUMBER = re.compile(r"([-_.]s?)?\d+$")  # in kd-0, kd_s0, kd0 or kd/0


def method_flags(run: Run) -> list[str]:
    names = run.flags.keys() - _IGNORED_FLAGS
    if "store" in names:  # Only the run that wrote it had to name the teacher.
        names.discard("teacher")
    return sorted(names)


def _setting(run: Run) -> str:
    """All that two seeds of one method have in common."""
    flags = {name: run.flags[name] for name in method_flags(run)}
    code = [digest for _, digest in run.code]
    data = [run.train_hash, run.dev_hash, run.tests]
    return json.dumps([run.script, code, flags, data], sort_keys=True)


def _groups(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs of one setting go together, but a seed that was run twice doesn't count twice: it starts another group."""
    repeats: Counter[tuple[str, int]] = Counter()
    groups = defaultdict(list)
    for run in runs:
        setting = _setting(run)
        seed = run.flags["seed"]
        groups[setting, repeats[setting, seed]].append(run)
        repeats[setting, seed] += 1
    return list(groups.values())


def _shared_path(group: Sequence[Run]) -> Path:
    """What the runs' folders have in common: runs/kd for runs/kd-seed0 and runs/kd-seed1."""
    folders = [str(run.folder) for run in group]
    spellings = []
    for folder in folders:
        no_seed = _SEED_WORD.sub("", folder)
        spellings.append({folder, no_seed, _LAST_NUMBER.sub("", no_seed)})
    shared = set.intersection(*spellings)
    if shared:
        return Path(max(shared, key=len))
    shortest = min(folders, key=len)
    return Path(_SEED_WORD.sub("", shortest))


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Each path's last part, with the folders above it where another path ends the same or the part is only a seed."""
    parents = defaultdict(list)
    for path in paths:
        parents[path.name].append(path.parent)
        if re.fullmatch(r"(seed[-_=]?)?\d+", path.name):
            parents[path.name].append(path.parent.parent)
    roots = {name: os.path.commonpath(above) for name, above in parents.items()}
    return [os.path.relpath(path, roots[path.name]) for path in paths]


def find_methods(runs: Sequence[Run]) -> Methods:
    groups = _groups(runs)
    paths = list(map(_shared_path, groups))
    names = _short_names(paths)
    uses = Counter(names)
    methods = {}
    for name, group in zip(names, groups, strict=True):
        if uses[name] > 1 and len(group) > 1:
            seeds = ", ".join(str(run.flags["seed"]) for run in group)
            name += f" (seeds {seeds})"
        while name in methods:
            name += "'"
        methods[name] = group
    return methods


def find_row(methods: Methods, given: str, option: str) -> str:
    """The row that the user means, by its name or by one of its folders."""
    if given in methods:
        return given
    path = Path(os.path.abspath(given))
    found = set()
    for name, runs in methods.items():
        for run in runs:
            if run.folder == path or str(run.folder).endswith(f"/{given}"):
                found.add(name)
    if len(found) != 1:
        raise Mistake(f"{option} {given}: give one of the rows, {', '.join(methods)}")
    return found.pop()


def renamed(methods: Methods, new_names: dict[str, str]) -> Methods:
    by_row = {}
    for given, new_name in new_names.items():
        by_row[find_row(methods, given, "--rename")] = new_name
    result = {}
    for name, runs in methods.items():
        name = by_row.get(name, name)
        if name in result:
            raise Mistake(f"--rename: two rows would be called {name}")
        result[name] = runs
    return result


def finished(methods: Methods) -> Methods:
    """The methods that have scores, each with just the runs that do."""
    result = defaultdict(list)
    for name, runs in methods.items():
        for run in runs:
            if run.results:
                result[name].append(run)
    return dict(result)
