"""A run's folder."""

from __future__ import annotations

import fcntl
import hashlib
import importlib.util
import json
import math
import os
import re
import shutil
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import SafetensorError
from torch import Tensor
from tqdm import tqdm

from ..aliases import Row, Scores
from ..args import Args
from ..data.scores import Prediction
from ..data.splits import Data
from ..disk import FORMAT_VERSION, checksum, read_stored, write_json, write_lines
from ..errors import Mistake, blame
from ..flags import declared_flags, option
from ..ranks import gather, on_rank_zero, rank, say, stop, warn
from .tracking import TRACKERS, Tracker, peak_gib


class Run:
    """A run's folder, held for the length of a `with` block. Every rank calls every method; rank 0 writes."""

    def __init__(self, script: str, args: Args) -> None:
        self.args, self.total_steps = args, 0
        self._flags = json.loads(json.dumps(asdict(args)))
        self._defaults = json.loads(json.dumps({name: getattr(type(args), name, None) for name in self._flags}))
        self._binding = [name for name, about in declared_flags(type(args)).items() if not about["free"]]
        names = sorted([*self._binding, "train", "dev", "test"])  # Defaults are left out, so new flags move no run.
        given = {name: self._flags[name] for name in names if self._flags[name] != self._defaults[name]}
        self.out = Path(args.out or f"runs/{script}-{hashlib.sha256(json.dumps(given).encode()).hexdigest()[:8]}")
        self.scratch = self.out / ".rows"  # tokenised rows, for as long as this process runs
        self._config: Row = {"format_version": FORMAT_VERSION, "script": script, "flags": self._flags}
        self._cleanup, self._results, self._signal = ExitStack(), dict[str, Scores](), 0
        self._trackers: list[Tracker] = []

    def __enter__(self) -> Run:
        for name in self.args.report_to:
            if not getattr(importlib.util.find_spec(name), "origin", None):  # A folder of logs has that name too.
                raise Mistake(f"--report-to {name} needs a package: pip install {name}")

        _check_date(self.args.template_date)

        def claim() -> Row:
            with blame(f"--out {self.out}", OSError), ExitStack() as cleanup:
                stored = self._claim(cleanup)
                self._cleanup = cleanup.pop_all()
                return stored

        self._stored = on_rank_zero(claim)
        self._settle(on_rank_zero(lambda: date.today().isoformat()))
        return self

    def _settle(self, today: str) -> None:
        """Fill in the flags whose default is the run's own, for the length of the `with` block."""
        args = self.args
        own = _own_flags(self._stored)
        settled = {
            "row_format": own.get("row_format") or args.row_format or FORMAT_VERSION,
            "template_date": own.get("template_date") or args.template_date or today,
        }
        if self._stored.get("format_version") == 1:
            if args.micro_batch_tokens is None:
                settled["micro_batch_tokens"] = 0
            if not (self.out / "results.json").exists():
                say(f"{self.out} is of format 1 and reads its rows as it began to. A new run would read them better.")
        for name, value in settled.items():
            self._cleanup.callback(setattr, args, name, getattr(args, name))
            setattr(args, name, value)
        self._flags["row_format"] = args.row_format
        self._config["date"] = args.template_date

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    def _claim(self, cleanup: ExitStack) -> Row:
        """Lock the folder, and return its config if it holds work that a changed command would spoil."""
        stored: Row = {}
        contents = set(os.listdir(self.out) if self.out.exists() else ()) - {".lock", ".rows", "config.json.partial"}
        if contents:
            with suppress(OSError, ValueError, LookupError, TypeError):
                stored = read_stored(self.out / "config.json")
            if not stored.keys() >= {"script", "flags", "data"}:
                raise Mistake("it holds files, but no run of ours; choose another")
        self.out.mkdir(parents=True, exist_ok=True)
        try:
            fcntl.flock(cleanup.enter_context((self.out / ".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Mistake("another process is still writing this run; wait for it, or choose another") from None
        if contents <= {"config.json", *TRACKERS}:  # Not a step was taken, so there is nothing to spoil.
            stored = {}
        elif stored["script"] != self._config["script"]:
            raise Mistake(f"it is a run of {stored['script']}.py; choose another")
        before, now = self._defaults | stored.get("flags", self._flags), dict(self._flags)
        for name, value in _own_flags(stored).items():
            now[name] = now[name] or value
            before[name] = value or now[name]
        if changed := [f"{option(n)} was {before[n]}, now {now[n]}" for n in self._binding if before[n] != now[n]]:
            raise Mistake(f"{'; '.join(changed)}. Resume with the same command, or start anew in another folder")
        cleanup.callback(self._tidy)
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        for name in ("best", "final"):  # A kill between two renames leaves only the old one.
            if (self.out / f".{name}.replaced").exists() and not (self.out / name).exists():
                (self.out / f".{name}.replaced").rename(self.out / name)
        return stored

    def _tidy(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        if os.listdir(self.out) == [".lock"]:  # A mistake leaves nothing behind.
            (self.out / ".lock").unlink()

    def begin(self, data: Data) -> None:
        """Record the flags and the data, or check them against the record. A finished run ends here."""
        digests = {"--train": data.train.digest, "--dev": data.dev.digest if self.args.dev and data.dev else ""}
        digests["--test"] = " ".join(f"{name}:{split.digest}" for name, split in data.tests.items())
        if changed := [name for name, digest in self._stored.get("data", {}).items() if digest != digests[name]]:
            raise Mistake(f"the data of {changed[0]} has changed since {self.out} began. Restore it, or change --out")
        if (self.out / "results.json").exists():
            say(f"{self.out} is finished: its scores are in results.json. For a new run, choose another --out.")
            sys.exit(0)
        versions = {module.__name__: module.__version__ for module in (torch, transformers, datasets, np)}
        if rank() == 0 and not self._stored:
            write_json(self.out / "config.json", self._config | {"data": digests, "versions": versions})

    def steps(
        self, rows: int, weights: Mapping[str, Tensor], optimizers: Sequence[torch.optim.Optimizer], scaler: Any
    ) -> Iterator[int]:
        """The steps still to be taken, from 1, after the weights and optimizers have been restored."""
        self._epoch = math.ceil(rows / self.args.batch_size)
        self.total_steps = self._epoch * self.args.epochs if self.args.steps is None else self.args.steps
        self._weights, self._optimizers, self._scaler = weights, optimizers, scaler
        done = on_rank_zero(self._rewind)
        on_rank_zero(partial(self._open_trackers, done))
        if done:
            say(f"Resuming {self.out} after step {done}.")
            folder = self.out / "checkpoints" / f"step-{done}"
            with warnings.catch_warnings(action="ignore"):  # that there is only one process
                dcp.load(self._state(), checkpoint_id=folder)
            scaler.load_state_dict(read_stored(folder / "step.json")["scaler"] or scaler.state_dict())
        self._bar = tqdm(initial=done, total=self.total_steps, unit="step", disable=rank() > 0 or not self.total_steps)
        with self._bar, ExitStack() as handlers:
            for number in (signal.SIGTERM, signal.SIGUSR1):
                before = signal.signal(number, lambda caught, _: setattr(self, "_signal", caught))
                handlers.callback(signal.signal, number, before)
            for step in range(done + 1, self.total_steps + 1):
                # Dropout's masks follow from the step, which leaves no random state to store.
                torch.manual_seed(int(np.random.default_rng([self.args.seed, step, rank()]).integers(2**62)))
                self._started = time.perf_counter()
                yield step

    def _state(self) -> dict[str, Tensor]:
        """Everything that training changes, by names that don't depend on the ranks or on DDP or FSDP."""
        state = {name: weight.detach() for name, weight in self._weights.items()}
        owner = {id(weight): o for o in self._optimizers for group in o.param_groups for weight in group["params"]}
        for name, weight in self._weights.items():
            moments = owner[id(weight)].state[weight]
            if not moments:  # AdamW makes these at its first step, but loading needs them before.
                moments["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)
                moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
            state |= {f"{name}/{key}": value for key, value in moments.items()}
        return state

    def _checkpoints(self) -> list[Path]:
        found = [path for path in self.out.glob("checkpoints/step-*") if path.name[5:].isdigit()]
        return sorted(found, key=lambda path: -int(path.name[5:]))

    def _rewind(self) -> int:
        """Find the newest whole checkpoint, and cut metrics.jsonl back to it."""
        record = {"step": 0, "metrics_bytes": 0}
        for leftover in [*self.out.glob("checkpoints/.step-*.partial"), *self.out.glob("checkpoints/.step-*.replaced")]:
            shutil.rmtree(leftover)
        for folder in self._checkpoints():
            with suppress(OSError, ValueError, LookupError):
                stored = read_stored(folder / "step.json")
                if all(checksum(folder / name) == value for name, value in stored["checksums"].items()):
                    record = stored
                    break
            warn(f"{folder} is damaged, so it is set aside and the run falls back to what came before it")
            folder.rename(f"{folder}.damaged-{time.time_ns()}")
        with suppress(FileNotFoundError), open(self.out / "metrics.jsonl", "r+b") as file:
            file.truncate(min(record["metrics_bytes"], file.seek(0, os.SEEK_END)))
        return record["step"]

    def _open_trackers(self, done: int) -> None:
        for name in dict.fromkeys(self.args.report_to):
            with blame(f"--report-to {name}", Exception):
                self._trackers.append(self._cleanup.enter_context(TRACKERS[name](self.out / name, self._flags, done)))

    def _append(self, split: str, step: int, scores: Scores) -> None:
        if rank() == 0:
            finite = {name: value if math.isfinite(value) else None for name, value in scores.items()}
            with open(self.out / "metrics.jsonl", "a", encoding="utf-8") as file:
                file.write(json.dumps({"split": split, "step": step} | finite, ensure_ascii=False) + "\n")
                file.flush()
                os.fsync(file.fileno())
        for track in self._trackers:
            track({f"{split}/{name}": value for name, value in scores.items()}, step)

    def log(self, step: int, metrics: Scores) -> None:
        """Record a training step. One that isn't finite stops the run, before anything of it is saved."""
        for name, value in metrics.items():
            skipped = self._scaler.is_enabled() and name.endswith("grad_norm")  # fp16 overflows now and then.
            if not math.isfinite(value) and not skipped:
                advice = "Nothing of it was saved. Try a lower --lr, or in place of fp16, --dtype bf16 or fp32."
                stop(f"{name} is not finite at step {step}. {advice}", status=1)
        seconds = time.perf_counter() - self._started
        self._append("train", step, metrics | {"seconds": seconds, "peak_gib": max(gather(peak_gib()))})
        self._bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {metrics['tokens'] / seconds:,.0f} tokens/s", False)
        self._bar.update()

    def _due(self, step: int, every: int | None) -> bool:
        return every != 0 and (step % (every or self._epoch) == 0 or step == self.total_steps)

    def eval_due(self, step: int) -> bool:
        return self._due(step, self.args.eval_every)

    def report_dev(
        self, step: int, scores: Scores, predictions: Sequence[Prediction], name: str, save: Callable[[Path], None]
    ) -> None:
        """Record dev scores. If the one called `name` is the best so far, have `save` write the model into best/."""
        self._append("dev", step, scores)
        say(f"dev, step {step}: {_summary(scores)}")
        best = on_rank_zero(lambda: self.best and read_stored(self.best / "scores.json")["scores"])
        sign = -1 if re.search("loss|divergence", name) else 1
        if not math.isfinite(scores.get(name, math.nan)):
            warn(f"the dev rows give no {name}, so no best/ is kept. See --dev and --best-metric")
            self._results["dev"] = scores
            self._write_predictions("dev", predictions)
        elif not best or sign * scores[name] > sign * best[name]:
            self._write_predictions("dev", predictions)
            with self._replacing(self.out / "best") as folder:
                save(folder)
                if rank() == 0:
                    record = {"format_version": FORMAT_VERSION, "step": step, "scores": scores}
                    write_json(folder / "scores.json", record)

    @property
    def best(self) -> Path | None:
        return self.out / "best" if (self.out / "best").exists() else None

    def _write_predictions(self, split: str, predictions: Sequence[Prediction]) -> None:
        if rank() == 0 and predictions:
            lines = (json.dumps(shown | scores, ensure_ascii=False) for _, shown, scores in predictions)
            write_lines(self.out / "predictions" / f"{split}.jsonl", lines)

    @contextmanager
    def _replacing(self, folder: Path) -> Iterator[Path]:
        """A folder to write into, which takes `folder`'s place only once it is whole and on the disk."""
        new, old = folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.replaced")

        def prepare() -> None:
            for leftover in (new, old):
                shutil.rmtree(leftover, ignore_errors=True)
            new.mkdir(parents=True)

        def publish() -> None:
            for path in filter(Path.is_file, new.rglob("*")):
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
            shutil.rmtree(old, ignore_errors=True)

        try:
            on_rank_zero(prepare)
            yield new
            on_rank_zero(publish)
        except (OSError, SafetensorError, dcp.CheckpointException) as error:
            if rank() == 0:
                shutil.rmtree(new, ignore_errors=True)
            cause = str(error).strip().rpartition("\n")[2]
            raise OSError(f"can't write {folder}, so the disk may be full ({cause})") from None

    def checkpoint(self, step: int) -> None:
        """End a step: save if that is due. After SIGTERM or SIGUSR1 to any rank, save and exit."""
        if not any(gather(self._signal)) and not self._due(step, self.args.save_every):
            return
        with self._replacing(self.out / "checkpoints" / f"step-{step}") as folder:
            with warnings.catch_warnings(action="ignore"):  # that there is only one process
                dcp.save(self._state(), checkpoint_id=folder)
            if rank() == 0:
                record = {"format_version": FORMAT_VERSION, "step": step, "scaler": self._scaler.state_dict()}
                record["metrics_bytes"] = (self.out / "metrics.jsonl").stat().st_size
                record["checksums"] = {path.name: checksum(path) for path in folder.iterdir()}
                write_json(folder / "step.json", record)
        for stale in self._checkpoints()[self.args.keep :] if rank() == 0 and self.args.keep else ():
            shutil.rmtree(stale.rename(stale.with_name(f".{stale.name}.replaced")))
        if caught := max(gather(self._signal)):
            say(f"Saved step {step} on {signal.Signals(caught).name}. The same command resumes the run.")
            sys.exit(128 + caught)

    def save_final(self, save: Callable[[Path], None]) -> None:
        with self._replacing(self.out / "final") as folder:
            save(folder)

    def report_test(self, name: str, scores: Scores, predictions: Sequence[Prediction]) -> None:
        self._results[name] = scores
        self._append(f"test/{name}" if name in ("train", "dev") else name, self.total_steps, scores)
        self._write_predictions(name, predictions)
        say(f"{name}: {_summary(scores)}")

    def finish(self) -> None:
        """Write results.json, which marks the run as finished."""
        if rank() == 0:
            best = {"dev": read_stored(self.best / "scores.json")["scores"]} if self.best else {}
            write_json(self.out / "results.json", best | self._results)
        say(f"Done. The model is in {self.best or self.out / 'final'}, the scores in {self.out / 'results.json'}.")


def _own_flags(stored: Row) -> Row:
    """What a stored run settled when it began. Format 1 kept no date."""
    if not stored:
        return {}
    row_format = stored["flags"].get("row_format") or stored["format_version"]
    return {"row_format": row_format, "template_date": stored.get("date", "")}


def _check_date(text: str) -> None:
    with suppress(ValueError):
        if not text or date.fromisoformat(text).isoformat() == text:
            return
    raise Mistake(f"--template-date {text}: write a day as YYYY-MM-DD, such as 2025-01-31")


def _summary(scores: Scores) -> str:
    return ", ".join(f"{name} {value:.5g}" for name, value in scores.items() if "/" not in name)
