"""config.json: the command, data, weights and code that a run began with, and whether they are still the same."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Protocol

import datasets
import numpy as np
import torch
import transformers
from torch import Tensor

from ..aliases import Row
from ..args import Args
from ..data.splits import Data
from ..disk import FORMAT_VERSION, write_json
from ..errors import Mistake
from ..flags import declared_flags, option
from ..ranks import warn
from .code import Code, copy_of
from .folder import has_begun, read_config


class Source(Protocol):
    """A model, as far as a run knows one."""

    name: str
    trained: bool
    weights: dict[str, Tensor]  # the trained ones; read only under --check, for their sizes

    def fingerprint(self) -> str: ...


class Config:
    """What this process was asked to do, beside what its folder records. Only rank 0 goes beyond making one."""

    def __init__(self, script: str, args: Args, code: Code | None) -> None:
        _check_date(args.template_date)
        self.script = script
        self.flags = _as_json(asdict(args))
        self.sources: str | None = None  # a fingerprint of the data files
        self._code = code
        self._defaults = _as_json({name: getattr(type(args), name, None) for name in self.flags})
        self._binding = [name for name, about in declared_flags(type(args)).items() if not about["free"]]
        self._stored: Row = {}  # stays empty while there is no work to spoil
        self._date = ""

    def default_folder(self) -> Path:
        given = {}
        for flag in sorted([*self._binding, "train", "dev", "test"]):
            if self.flags[flag] != self._defaults[flag]:  # Defaults are left out, so that new flags move no run.
                given[flag] = self.flags[flag]
        digest = hashlib.sha256(json.dumps(given).encode()).hexdigest()
        return Path("runs", f"{self.script}-{digest[:8]}")

    # --- Flags ---

    def settle(self, out: Path) -> Row:
        """Check the flags against the folder's. Returns the values of those whose default is the run's own."""
        config = read_config(out)
        if has_begun(out):
            self._stored = config
            self._check_flags()
        own = self._own_flags()
        self._date = own.get("template_date") or self.flags["template_date"] or date.today().isoformat()
        self.flags["row_format"] = own.get("row_format") or self.flags["row_format"] or FORMAT_VERSION
        settled = {"row_format": self.flags["row_format"], "template_date": self._date}
        if self.is_format_1 and self.flags["micro_batch_tokens"] is None:
            settled["micro_batch_tokens"] = 0  # Dropout's masks depend on how a step is cut.
        if self.is_format_1:
            settled["paper_scoring"] = True  # Its earlier scores, which best/ is compared with, are by those rules.
        return settled

    @property
    def is_format_1(self) -> bool:
        return self._stored.get("format_version") == 1

    def _own_flags(self) -> Row:
        """What the stored run settled when it began. Format 1 kept no date."""
        if not self._stored:
            return {}
        row_format = self._stored["flags"].get("row_format") or self._stored["format_version"]
        return {"row_format": row_format, "template_date": self._stored.get("date", "")}

    def _check_flags(self) -> None:
        if self._stored["script"] != self.script:
            raise Mistake(f"it is a run of {self._stored['script']}.py; choose another")
        before = self._defaults | self._stored["flags"]
        now = dict(self.flags)
        for name, value in self._own_flags().items():
            now[name] = now[name] or value
            before[name] = value or now[name]
        if self.is_format_1:  # It knew only the papers' rules, so a recipe that asks for them may resume it.
            before["paper_scoring"] = now["paper_scoring"]
        changes = []
        for name in self._binding:
            if before[name] != now[name]:
                changes.append(f"{option(name)} was {before[name]}, now {now[name]}")
        if changes:
            raise Mistake(f"{'; '.join(changes)}. Resume with the same command, or start anew in another folder")

    # --- Data, weights and code ---

    def has_same_sources(self) -> bool:
        return self.sources is not None and self.sources == self._stored.get("sources")

    def check_data(self, out: Path, data: Data) -> None:
        digests = self._digests(data)
        for name, digest in self._stored.get("data", {}).items():
            if digest != digests[name]:
                raise Mistake(f"the data of {name} has changed since {out} began. Restore it, or change --out")

    def _digests(self, data: Data) -> dict[str, str]:
        dev = data.dev.digest if self.flags["dev"] and data.dev else ""
        tests = [f"{name}:{split.digest}" for name, split in data.tests.items()]
        return {"--train": data.train.digest, "--dev": dev, "--test": " ".join(tests)}

    def _fingerprints(self, out: Path, models: Sequence[Source]) -> dict[str, str]:
        """By the models' names. A checkpoint holds only what is trained, so the rest must be as it was."""
        known = dict(self._stored.get("weights", {}))
        for model in models:
            now = model.fingerprint()
            if known.setdefault(model.name, now) != now:
                role = "starts from" if model.trained else "learns from"
                change = f"the weights of {model.name}, which the run {role}, have changed since {out} began"
                raise Mistake(f"{change}, or its config, tokenizer or chat template has. Restore them, or change --out")
        return known

    def warn_of_other_code(self, out: Path) -> None:
        entries = self._stored.get("code")
        if self._code and entries and entries[-1]["sha256"] != self._code.entry["sha256"]:
            before = copy_of(entries[-1], out)
            warn(f"the code has changed: {self._code.name} differs from {before}, which trained this run")

    # --- Writing ---

    def write(self, out: Path, data: Data, models: Sequence[Source]) -> None:
        """Record a new run, or add to a begun one what it didn't record."""
        latest = {"date": self._date, "sources": self.sources, "weights": self._fingerprints(out, models)}
        before = read_config(out)
        if self._stored:
            config = self._stored | latest
            config["flags"] = self._stored["flags"] | {"row_format": self.flags["row_format"]}
        else:
            config = self._new_record(data) | latest
            if config != before:  # Any baselines belong to the command before.
                (out / "metrics.jsonl").unlink(missing_ok=True)
        if config != before:
            write_json(out / "config.json", config)

    def _new_record(self, data: Data) -> Row:
        libraries = (torch, transformers, datasets, np)
        return {
            "format_version": FORMAT_VERSION,
            "script": self.script,
            "flags": self.flags,
            "data": self._digests(data),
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
            self._code.copy_into(out)
            write_json(out / "config.json", config | {"code": [*entries, self._code.entry]})


def _as_json(value: Row) -> Row:
    """As it would be read back: tuples become lists."""
    return json.loads(json.dumps(value))


def _check_date(text: str) -> None:
    with suppress(ValueError):
        if not text or date.fromisoformat(text).isoformat() == text:
            return
    raise Mistake(f"--template-date {text}: write a day as YYYY-MM-DD, such as 2025-01-31")
