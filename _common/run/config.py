"""config.json: the command, data, weights and code that a run began with, and whether they are still the same."""

import hashlib
import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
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
from ..data.messages import without
from ..data.splits import Data
from ..disk import FORMAT_VERSION, write_bytes, write_json
from ..distributed import warn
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


def find_code(script: str, args: Args) -> Code | None:
    """The file that starts the run, or else that declares its flags. A notebook has neither."""
    found = []
    for module in ("__main__", type(args).__module__):
        with suppress(KeyError, AttributeError, TypeError, OSError):
            path = Path(sys.modules[module].__file__)  # type: ignore[arg-type]
            code = Code(path.name, path.read_bytes())
            declares = module == type(args).__module__ and "_common." not in module
            if declares or re.search(rb"\b(launch|Run)\(", code.text):
                found.append(code)
    # A fork may import either `main` or `Args` from its script. Then the other file is the fork.
    forks = [code for code in found if code.name != f"{script}.py"]
    return next(iter(forks + found), None)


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
        self.flags = _as_json(without(asdict(args), "given") | {"max_new_tokens": args.max_answer_length})
        self.stored: Row = {}  # stays empty until the run has made progress that a change could spoil
        self._args = args
        self._code = code
        self._defaults = _as_json({name: getattr(type(args), name, None) for name in self.flags})
        self._binding = [name for name, about in declared_flags(type(args)).items() if not about["free"]]
        self._date = ""

    def default_folder(self) -> Path:
        """Named for the file that runs and its flags, unless an earlier release began this command elsewhere."""
        file = self._code.name if self._code else f"{self.script}.py"
        for version, name in ((3, Path(file).stem), (2, self.script)):
            flags, defaults = migrate.earlier_flags(version, self.script, self._args)
            old = self._folder(name, self.flags | flags, self._defaults | defaults)
            with suppress(Mistake):
                config = read_config(old)
                is_old = config and (config["format_version"] < FORMAT_VERSION or "converted" in config)
                if is_old and has_begun(old) and all(entry["file"] == file for entry in config.get("code", [])[:1]):
                    return old
        return self._folder(Path(file).stem, self.flags, self._defaults)

    def _folder(self, name: str, flags: Row, defaults: Row) -> Path:
        names = sorted([*self._binding, "train", "dev", "test"])
        given = {flag: flags[flag] for flag in names if flags[flag] != defaults[flag]}  # so that new flags move no run
        return Path("runs", f"{name}-{hashlib.sha256(json.dumps(given).encode()).hexdigest()[:8]}")

    # --- Flags ---

    def settle(self, out: Path) -> tuple[Row, Row]:
        """Check the flags against the folder's. Returns the flags that the run fills in, and its models' commits.

        A flag that the command leaves out keeps the value that the run began with, whatever its default is now.
        """
        config = read_config(out)
        self._date = self.flags["template_date"] or date.today().isoformat()
        if not has_begun(out):
            return {"template_date": self._date}, {}
        if config["script"] != self.script:
            raise Mistake(f"it is a run of {config['script']}.py; choose another")
        self._check_code(config, out)
        self.stored = stored = migrate.convert(config, out, self._args, self.flags)
        self._date = stored.get("date") or self._date
        before = self._defaults | stored["flags"] | {"template_date": self._date}
        now = self.flags | {"template_date": self.flags["template_date"] or self._date}
        typed = {*self._args.given, *stored["given"]}
        binding = [*self._binding, *["save_dtype"] * (is_finished(out) and "save_dtype" in self._args.given)]
        changed = [name for name in binding if name in typed and before[name] != now[name]]
        if changed:
            changes = "; ".join(f"{option(name)} was {before[name]}, now {now[name]}" for name in changed)
            raise Mistake(f"{changes}. Resume with the same command, or start anew in another folder")
        kept = {name: before[name] for name in self._binding if name in stored["flags"] and before[name] != now[name]}
        kept |= {"template_date": self._date} | stored.get("settled", {})
        return kept, {} if is_finished(out) else stored.get("commits", {})

    def refuse_idle_flags(self) -> None:
        for name, needed in self._args.idle_flags().items():
            if not self.stored and name in self._args.given and self.flags[name] != self._defaults[name]:
                raise Mistake(f"{option(name)} would do nothing without {needed}")

    def _check_code(self, config: Row, out: Path) -> None:
        entries = config.get("code", [])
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
        if self.stored:
            migrate.check_rows(read_config(out), data)
        for name, digest in self.stored.get("data", {}).items():
            if digest != digests[name]:
                raise Mistake(f"the data of {name} has changed since {out} began. Restore it, or change --out")

    def _digests(self, data: Data) -> dict[str, str]:
        dev = data.dev.digest if data.dev else ""
        tests = [f"{name}:{split.digest}" for name, split in data.tests.items()]
        return {"--train": data.train.digest, "--dev": dev, "--test": " ".join(tests)}

    def fingerprints(self, out: Path, models: Sequence[Source]) -> dict[str, str]:
        """Each model's hash, by name. A checkpoint holds only the trained weights, so the others must not change."""
        known = dict(self.stored.get("weights", {}))
        for model in models:
            now = model.fingerprint()
            if not now.startswith(known.setdefault(model.name, now)):
                role = "starts from" if model.trained else "learns from"
                change = f"the weights of {model.name}, which the run {role}, have changed since {out} began"
                raise Mistake(f"{change}, or its config, tokenizer or chat template has. Restore them, or change --out")
        return known

    def stored_names(
        self, version: int, names: Iterable[str], stored: Iterable[str], targets: list[str]
    ) -> dict[str, str]:
        """Each trained weight's name in a checkpoint of that version."""
        version = migrate.checkpoint_format(self.stored, version)
        return migrate.stored_names(version, names, stored, targets, self._args.tune)

    # --- Writing ---

    def write(self, out: Path, data: Data, models: Sequence[Source], commits: Row) -> None:
        """Record a new run, or add to a begun one what it didn't record."""
        latest = {"date": self._date, "data": self._digests(data), "weights": self.fingerprints(out, models)}
        splits = {"dev": data.dev} | data.tests
        latest |= {"metrics": {name: split.task.metric for name, split in splits.items() if split and split.task.kind}}
        latest |= {"commits": commits} if commits else {}
        before = read_config(out)
        config = (self.stored or self._new_record()) | latest
        if not self.stored and without(config, "total_steps") != without(before, "total_steps"):
            (out / "metrics.jsonl").unlink(missing_ok=True)  # Any baselines belong to the command before.
            for folder in ("predictions", "best"):
                shutil.rmtree(out / folder, ignore_errors=True)
        if config != before:
            write_json(out / "config.json", config)

    def _new_record(self) -> Row:
        libraries = (torch, transformers, datasets, np)
        return {
            "format_version": FORMAT_VERSION,
            "script": self.script,
            "flags": self.flags,
            "given": sorted(self._args.given.intersection(self._binding)),
            "versions": {library.__name__: library.__version__ for library in libraries},
            "code": [self._code.entry] if self._code else [],
        }

    def add_training(self, out: Path, done: int, total_steps: int) -> None:
        """Record the number of steps, and that this process's code takes those after `done`."""
        config = read_config(out)
        config["total_steps"] = total_steps
        entries = config.get("code", []) if done else []
        if self._code and (not entries or entries[-1]["sha256"] != self._code.entry["sha256"]):
            write_bytes(copy_of(self._code.entry, out), self._code.text)
            config["code"] = [*entries, self._code.entry]
        write_json(out / "config.json", config)


def _as_json(value: Row) -> Row:
    """As it would be read back: tuples become lists."""
    return json.loads(json.dumps(value))
