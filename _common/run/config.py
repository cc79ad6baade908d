"""config.json: the command, data, weights and code that a run began with, and whether they are still the same."""

import hashlib
import json
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Protocol

import datasets
import numpy as np
import torch
import transformers
from torch import Tensor

from .. import migrate
from ..data.splits import Data
from ..disk import FORMAT_VERSION, write_json
from ..distributed import say, warn
from ..errors import Mistake
from ..flags import Args, declared_flags, option
from ..types import Row
from .folder import has_begun, is_finished, read_config


@dataclass(frozen=True)
class Code:
    """The file that a run was started from, so that a fork is never taken for the script that it copies."""

    name: str
    text: bytes

    @property
    def entry(self) -> Row:
        """How config.json lists it."""
        return {"file": self.name, "sha256": hashlib.sha256(self.text).hexdigest()}


def copy_of(entry: Row, out: Path) -> Path:
    return out / "code" / entry["sha256"][:8] / entry["file"]


def find_code(script: str, args: Args, caller: str | None) -> Code | None:
    """The file that was launched, that made the run or that declares its flags. A notebook has none."""
    found = []
    for file in filter(None, [getattr(args, "launched_by", None), caller, _declaring_file(type(args))]):
        with suppress(OSError):
            found.append(Code(Path(file).name, Path(file).read_bytes()))
    # A fork may import either `main` or `Args` from its script. Then the other file is the fork.
    forks = [code for code in found if code.name != f"{script}.py"]
    return next(iter(forks + found), None)


def _declaring_file(kind: type) -> str | None:
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if kind is Args or names.get(kind.__name__) is not kind:
        return None
    return names.get("__file__")


class Source(Protocol):
    """A model, as far as a run knows one."""

    name: str
    trained: bool
    weights: dict[str, Tensor]  # the trained ones; read only under --check, for their sizes

    def fingerprint(self) -> str: ...


class Config:
    """What this process was asked to do, beside what its folder records. Only rank 0 calls its methods."""

    def __init__(self, script: str, args: Args, code: Code | None) -> None:
        self.script = script
        self.flags = _as_json(asdict(args))
        self._args = args
        self._code = code
        self._defaults = _as_json({name: getattr(type(args), name, None) for name in self.flags})
        self._binding = [name for name, about in declared_flags(type(args)).items() if not about["free"]]
        self._old_flags = migrate.as_meant_before(script, args, self.flags)
        self._stored: Row = {}  # stays empty until the run has made progress that a change could spoil
        self._date = ""

    def default_folder(self) -> Path:
        """Named for the file that runs and its flags, unless an earlier release began this command elsewhere."""
        old_defaults = self._defaults | migrate.old_defaults(self.script, type(self._args))
        old = self._folder(self.script, self._old_flags, old_defaults)
        file = self._code.name if self._code else f"{self.script}.py"
        with suppress(Mistake):
            config = read_config(old)
            is_old = config and (config["format_version"] < FORMAT_VERSION or "upgraded" in config)
            if is_old and has_begun(old) and all(entry["file"] == file for entry in config.get("code", [])[:1]):
                return old
        return self._folder(Path(file).stem, self.flags, self._defaults)

    def _folder(self, name: str, flags: Row, defaults: Row) -> Path:
        names = sorted([*self._binding, "train", "dev", "test"])
        given = {flag: flags[flag] for flag in names if flags[flag] != defaults[flag]}  # so that new flags move no run
        return Path("runs", f"{name}-{hashlib.sha256(json.dumps(given).encode()).hexdigest()[:8]}")

    # --- Flags ---

    def settle(self, out: Path) -> Row:
        """Check the flags against the folder's. Returns what the run itself decides, to be set in the arguments."""
        config = read_config(out)
        if has_begun(out):
            self._stored = config
        self._date = self._stored.get("date") or self.flags["template_date"] or date.today().isoformat()
        commits = {} if is_finished(out) else dict(self._stored.get("commits", {}))
        settled: Row = {"template_date": self._date, "commits": commits}
        if not self._stored:
            return settled
        if config["script"] != self.script:
            raise Mistake(f"it is a run of {config['script']}.py; choose another")
        self._check_code(out)
        now = dict(self.flags)
        if config["format_version"] < FORMAT_VERSION:
            self._stored = migrate.upgrade(config, out, self._args) | {"data": {}}
        before = self._defaults | self._stored["flags"] | {"template_date": self._date}
        if "upgraded" in self._stored:
            say(f"{out} was begun by an earlier release. It keeps its flags, and reads its rows by today's rules.")
            own = {"eval_temperature", "paper_scoring"}.intersection(now).difference(self._args.given)
            now = self._old_flags | {name: before[name] for name in own}
            settled |= {name: value for name, value in now.items() if value != self.flags[name]}
            settled["upgraded"] = self._stored["upgraded"]
        now["template_date"] = now["template_date"] or self._date
        changed = [name for name in self._binding if before[name] != now[name]]
        if changed:
            changes = "; ".join(f"{option(name)} was {before[name]}, now {now[name]}" for name in changed)
            raise Mistake(f"{changes}. Resume with the same command, or start anew in another folder")
        return settled

    def _check_code(self, out: Path) -> None:
        entries = self._stored.get("code", [])
        if not self._code or entries[-1:] == [self._code.entry]:
            return
        if is_finished(out):
            raise Mistake(f"it holds the finished run of other code than this {self._code.name}; choose another")
        if entries:
            before = copy_of(entries[-1], out)
            warn(f"the code has changed: {self._code.name} differs from {before}, which trained this run so far")

    # --- Data and weights ---

    def check_data(self, out: Path, data: Data) -> None:
        digests = self._digests(data)
        for name, digest in self._stored.get("data", {}).items():
            if digest != digests[name]:
                raise Mistake(f"the data of {name} has changed since {out} began. Restore it, or change --out")

    def _digests(self, data: Data) -> dict[str, str]:
        dev = data.dev.digest if data.dev else ""
        tests = [f"{name}:{split.digest}" for name, split in data.tests.items()]
        return {"--train": data.train.digest, "--dev": dev, "--test": " ".join(tests)}

    def fingerprints(self, out: Path, models: Sequence[Source]) -> dict[str, str]:
        """Each model's hash, by name. A checkpoint holds only the trained weights, so the others must not change."""
        known = dict(self._stored.get("weights", {}))
        for model in models:
            now = model.fingerprint()
            if not now.startswith(known.setdefault(model.name, now)):
                role = "starts from" if model.trained else "learns from"
                change = f"the weights of {model.name}, which the run {role}, have changed since {out} began"
                raise Mistake(f"{change}, or its config, tokenizer or chat template has. Restore them, or change --out")
        return known

    # --- Writing ---

    def write(self, out: Path, data: Data, models: Sequence[Source]) -> None:
        """Record a new run, or add to a begun one what it didn't record."""
        latest = {"date": self._date, "data": self._digests(data), "weights": self.fingerprints(out, models)}
        latest |= {"commits": self._args.commits} if self._args.commits else {}
        before = read_config(out)
        config = (self._stored or self._new_record()) | latest
        if not self._stored and config != before:  # Any baselines belong to the command before.
            (out / "metrics.jsonl").unlink(missing_ok=True)
            shutil.rmtree(out / "predictions", ignore_errors=True)
        if config != before:
            write_json(out / "config.json", config)

    def _new_record(self) -> Row:
        libraries = (torch, transformers, datasets, np)
        return {
            "format_version": FORMAT_VERSION,
            "script": self.script,
            "flags": self.flags,
            "versions": {library.__name__: library.__version__ for library in libraries},
            "code": [self._code.entry] if self._code else [],
        }

    def add_code(self, out: Path, done: int) -> None:
        """Record that this process's code takes the steps after `done`."""
        if self._code is None:
            return
        config = read_config(out)
        entries = config.get("code", []) if done else []
        if not entries or entries[-1]["sha256"] != self._code.entry["sha256"]:
            path = copy_of(self._code.entry, out)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self._code.text)
            write_json(out / "config.json", config | {"code": [*entries, self._code.entry]})


def _as_json(value: Row) -> Row:
    """As it would be read back: tuples become lists."""
    return json.loads(json.dumps(value))
