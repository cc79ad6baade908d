"""checkpoints/step-N/: writing one, finding the newest that is whole, and going on from it."""

import json
import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from tqdm import tqdm

from ..aliases import Row
from ..args import RunArgs
from ..disk import FORMAT_VERSION, read_json, read_stored, write_json
from ..errors import Mistake, blame
from ..ranks import gather, rank, warn, world_size
from .folder import UNREADABLE, checksums, matches, remove, replacing, set_aside
from .tensor_files import load_tensors, save_tensors
from .tracking import Log
from .training_state import TrainingState


class Checkpoints:
    def __init__(self, out: Path, log: Log) -> None:
        self._root = out / "checkpoints"
        self._log = log

    def save(self, step: int, training: TrainingState, state: Row, weights_only: bool = False) -> None:
        """`state` is the script's own, which may differ between ranks."""
        check_storable(training, state)
        tensors, optimizers = training.split(with_optimizers=not weights_only)
        states = gather(state)

        def write_record() -> None:
            write_json(folder / "state.json", {"ranks": states, "optimizers": optimizers})
            record = {
                "format_version": FORMAT_VERSION,
                "step": step,
                "scaler": training.scaler.state_dict(),
                "metrics_bytes": self._log.size(),
                "weights_only": weights_only,
                "checksums": checksums(folder),
            }
            write_json(folder / "step.json", record)

        with replacing(self._root / f"step-{step}", seal=write_record) as folder:
            save_tensors(tensors, folder)

    def load(self, step: int, training: TrainingState, state: Row) -> None:
        folder = self._root / f"step-{step}"
        with blame(f"can't resume from {folder}"):
            load_tensors(training.make_room, folder)
            record = read_stored(folder / "step.json")
            if record["scaler"]:
                training.scaler.load_state_dict(record["scaler"])
            if record["format_version"] > 1:
                stored = read_json(folder / "state.json")
                training.restore(stored["optimizers"])
                own = _own_state(stored["ranks"])
                state.clear()
                state.update(own)

    # --- On rank 0 ---

    def _newest_first(self) -> list[Path]:
        by_step = {}
        for folder in self._root.glob("step-*"):
            number = folder.name.removeprefix("step-")
            if number.isdecimal():
                by_step[int(number)] = folder
        return [by_step[step] for step in sorted(by_step, reverse=True)]

    def newest_whole(self) -> tuple[int, int]:
        """Its step and the size that metrics.jsonl had then, or zeros."""
        for pattern in (".step-*.partial", ".step-*.replaced"):
            for leftover in self._root.glob(pattern):
                shutil.rmtree(leftover)
        for folder in self._newest_first():
            with suppress(*UNREADABLE):
                record = read_stored(folder / "step.json")
                if folder.name == f"step-{record['step']}" and matches(folder, record["checksums"]):
                    return record["step"], record["metrics_bytes"]
            warn(f"{folder} is damaged, so it is set aside and the run falls back to what came before it")
            set_aside(folder)
        return 0, 0

    def keep_newest(self, count: int) -> None:
        if count > 0:
            for folder in self._newest_first()[count:]:
                remove(folder)

    def remove_weights_only(self) -> None:
        for folder in self._newest_first()[:1]:
            with suppress(*UNREADABLE):
                if read_stored(folder / "step.json").get("weights_only"):
                    remove(folder)
                    self._root.rmdir()  # if it is empty


def describe_disk(weights: Sequence[Tensor], steps: int, epoch: int, args: RunArgs) -> str:
    """What checkpoints of these weights will take, in fp32 and with AdamW's two moments."""
    size = 4 * sum(weight.numel() for weight in weights)
    count = 1
    if args.save_every != 0:  # Otherwise there is only the last step's, without the moments.
        size *= 3
        count = math.ceil(steps / (args.save_every or epoch))
    if args.keep:
        count = min(count, args.keep + 1)  # The oldest goes only when the newest is whole.
    each, total = (tqdm.format_sizeof(number, "B") for number in (size, count * size))
    return f"Checkpoints take {total} of disk: up to {count} at a time, of {each}. best/ and final/ come on top."


def check_storable(training: TrainingState, state: Row) -> None:
    """Refuse, on every rank, what would come back from a checkpoint as something else."""
    _, optimizers = training.split(with_optimizers=True)
    values = {f"the optimizer's {name}": value for name, value in optimizers["values"].items()}
    for key, value in state.items():
        values[f"run.state[{key!r}]"] = {key: value}
    refused = [name for name, value in values.items() if not _survives_json(value)]
    for names in gather(refused):
        if names:
            kinds = "text, finite numbers, booleans, None, and lists and dicts of them with text for keys"
            raise Mistake(f"{names[0]} can't be saved. Besides tensors given to run.steps, a checkpoint holds {kinds}")


def _survives_json(value: Any) -> bool:
    try:
        return json.loads(json.dumps(value, allow_nan=False)) == value
    except (TypeError, ValueError):
        return False


def _own_state(states: list[Row]) -> Row:
    if len(states) == world_size():
        return states[rank()]
    if any(state != states[0] for state in states):
        raise Mistake(f"run.state differed between its {len(states)} ranks, so it needs as many")
    return states[0]
