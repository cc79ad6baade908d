"""Checkpoints: what training changes, checkpoints/step-N/ that holds it, and reading that without running any code."""

import json
import math
import pickle
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from tqdm import tqdm

from ..disk import FORMAT_VERSION, read_json, read_stored, write_json
from ..distributed import gather, patient_group, rank, warn, world_size
from ..errors import Mistake, blame
from ..flags import RunArgs
from ..types import Row
from .folder import UNREADABLE, checksums, matches, remove, replacing, set_aside
from .log import Log


class TrainingState:
    """Named so that nothing depends on the ranks, DDP or FSDP: an optimizer's `exp_avg` for `w` is `w/exp_avg`."""

    def __init__(self, weights: Mapping[str, Tensor], optimizers: Sequence[Optimizer], scaler: Any) -> None:
        self.weights = weights
        self.scaler = scaler
        self._optimizers = optimizers

    def renamed(self, names: Mapping[str, str]) -> "TrainingState":
        return TrainingState({new: self.weights[name] for name, new in names.items()}, self._optimizers, self.scaler)

    def _groups(self) -> list[tuple[Optimizer, Row]]:
        return [(optimizer, group) for optimizer in self._optimizers for group in optimizer.param_groups]

    def _trained(self) -> dict[str, tuple[Optimizer, Row]]:
        """The optimizer and group of each named tensor that has one."""
        owners = {}
        for optimizer, group in self._groups():
            for weight in group["params"]:
                owners[id(weight)] = optimizer, group
        return {name: owners[id(weight)] for name, weight in self.weights.items() if id(weight) in owners}

    # --- Saving ---

    def split(self, with_optimizers: bool) -> tuple[dict[str, Tensor], Row]:
        """The tensors, and what is to go into JSON."""
        tensors = {name: weight.detach() for name, weight in self.weights.items()}
        values = {}
        trained = self._trained() if with_optimizers else {}
        for name, (optimizer, _) in trained.items():
            for key, value in optimizer.state.get(self.weights[name], {}).items():
                if isinstance(value, Tensor):
                    tensors[f"{name}/{key}"] = value
                else:
                    values[f"{name}/{key}"] = value
        groups = [_numbers(group) for _, group in self._groups()]
        return tensors, {"values": values, "groups": groups}

    # --- Loading ---

    def make_room(self, stored: Mapping[str, Any]) -> dict[str, Tensor]:
        """The tensors to load into. An optimizer makes its own at its first step, so here they follow the stored."""
        tensors = {}
        for name, weight in self.weights.items():
            if name not in stored:
                raise Mistake(f"it holds no tensor called {name}")
            if stored[name].size != weight.shape:
                raise Mistake(f"{name} had the shape {list(stored[name].size)}, and now has {list(weight.shape)}")
            tensors[name] = weight.detach()
        trained = self._trained()
        for path, about in stored.items():
            name, _, key = path.rpartition("/")
            if name in trained and path not in self.weights:
                optimizer, group = trained[name]
                tensors[path] = _zeros(self.weights[name].detach(), key, about, group)
                optimizer.state[self.weights[name]][key] = tensors[path]
        return tensors

    def restore(self, stored: Row) -> None:
        """Put back the JSON half of `split`."""
        trained = self._trained()
        for path, value in stored["values"].items():
            name, _, key = path.rpartition("/")
            if name in trained:
                optimizer, _ = trained[name]
                optimizer.state[self.weights[name]][key] = value
        for (_, group), numbers in zip(self._groups(), stored["groups"], strict=False):
            group.update(numbers)

    # --- Checks ---

    def first_not_finite(self) -> str | None:
        """The name of a trained weight that holds NaN or infinity on any rank."""
        names = []
        for name, weight in self.weights.items():
            if weight.requires_grad and not _local(weight.detach()).isfinite().all():
                names.append(name)
                break
        return next((found[0] for found in gather(names) if found), None)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Refuse weights that won't be saved. At each optimizer's first step, name those that won't learn."""
        self._refuse_unnamed()
        waiting = set(map(id, self._optimizers))

        def look(optimizer: Optimizer, *_: Any) -> None:
            if id(optimizer) in waiting:
                waiting.remove(id(optimizer))
                self._warn_of_no_gradient(optimizer)

        with ExitStack() as cleanup:
            for optimizer in self._optimizers:
                cleanup.enter_context(optimizer.register_step_pre_hook(look))
            yield

    def _refuse_unnamed(self) -> None:
        named = set(map(id, self.weights.values()))
        shapes = []
        for _, group in self._groups():
            for weight in group["params"]:
                if weight.requires_grad and id(weight) not in named:
                    shapes.append(str(list(weight.shape)))
        if shapes:
            what = f"weights of shape {_a_few(shapes)}"
            raise Mistake(f"an optimizer trains {what} that a checkpoint would lose; give them to run.steps too")

    def _warn_of_no_gradient(self, optimizer: Optimizer) -> None:
        names = []
        for name, (owner, _) in self._trained().items():
            if owner is optimizer and self.weights[name].grad is None:  # Zeros prove nothing: LoRA's A starts so.
                names.append(name)
        if names:
            warn(f"no gradient reached {_a_few(names)} in the first step, so the optimizer left that untrained")


def _zeros(weight: Tensor, key: str, about: TensorStorageMetadata, group: Row) -> Tensor:
    """A piece of an optimizer's state, placed as torch's optimizers place it."""
    dtype = about.properties.dtype
    if len(about.size) == 0:
        on_host = key == "step" and not (group.get("fused") or group.get("capturable"))
        return torch.zeros((), dtype=dtype, device="cpu" if on_host else weight.device)
    if about.size == weight.shape:
        return torch.zeros_like(weight, dtype=dtype)
    return weight.new_zeros(about.size, dtype=dtype)


def _numbers(group: Row) -> Row:
    """What a schedule or the optimizer itself may have changed in a group, such as its learning rate."""
    return {key: value for key, value in group.items() if type(value) in (int, float) and math.isfinite(value)}


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _a_few(names: list[str]) -> str:
    shown = ", ".join(names[:5])
    return f"{shown} and {len(names) - 5} more" if len(names) > 5 else shown


# --- checkpoints/step-N/ ---


class Checkpoints:
    def __init__(self, out: Path, log: Log) -> None:
        self._root = out / "checkpoints"
        self._log = log

    def save(self, step: int, training: TrainingState, state: Row, weights_only: bool, is_evaluated: bool) -> None:
        """`state` is the script's own, which may differ between ranks."""
        check_storable(training, state)
        tensors, optimizers = training.split(with_optimizers=not weights_only)
        states = gather(state)

        sums: dict[str, int] = {}

        def write_record() -> None:
            write_json(folder / "state.json", {"ranks": states, "optimizers": optimizers})
            record = {
                "format_version": FORMAT_VERSION,
                "step": step,
                "scaler": training.scaler.state_dict(),
                "metrics_bytes": self._log.size(),
                "weights_only": weights_only,
                "evaluation_is_due": not is_evaluated,
                "checksums": sums | checksums(folder, ".metadata") | checksums(folder, "state.json"),
            }
            write_json(folder / "step.json", record)

        with replacing(self._root / f"step-{step}", seal=write_record) as folder:
            save_tensors(tensors, folder)
            own = checksums(folder, f"__{rank()}_*.distcp")  # Each rank reads only the files that it wrote.
            for part in gather(own, patient=True):
                sums.update(part)

    def load(self, step: int, training: TrainingState, state: Row, stored_names: Callable[..., dict[str, str]]) -> bool:
        """Returns whether the step's evaluation is still due."""
        folder = self._root / f"step-{step}"
        with blame(f"can't resume from {folder}"):
            record = read_stored(folder / "step.json")
            reader = _Reader(folder)
            stored = reader.index.state_dict_metadata
            training = training.renamed(stored_names(record["format_version"], training.weights, stored))
            _load_tensors(training.make_room(stored), reader)
            if record["scaler"]:
                training.scaler.load_state_dict(record["scaler"])
            if "state.json" in record["checksums"]:
                others = read_json(folder / "state.json")
                training.restore(others["optimizers"])
                state.clear()
                state.update(_own_state(others["ranks"]))
        return bool(record.get("evaluation_is_due"))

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


# --- Tensors in torch.distributed.checkpoint's format ---

_PLAIN_DATA = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # Copying ahead would pin main memory for good.
    with warnings.catch_warnings(action="ignore"):  # that there is only one process
        dcp.save(tensors, storage_writer=writer, process_group=patient_group())


def _load_tensors(tensors: dict[str, Tensor], reader: dcp.FileSystemReader) -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            dcp.load(tensors, storage_reader=reader, process_group=patient_group())
    except dcp.CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, pickle.UnpicklingError):
            raise Mistake("it holds something other than tensors, which was not run") from None
        raise cause from None


class _Reader(dcp.FileSystemReader):
    """torch's own reader trusts the pickle in .metadata, and any entry that isn't a tensor. It guards the tensors."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with blame(".metadata", Exception), open(folder / ".metadata", "rb") as file:
            stored = _Unpickler(file).load()
            tensors: dict[str, Any] = {}
            for name, about in stored.state_dict_metadata.items():
                if type(about) is dcp.TensorStorageMetadata:
                    tensors[name] = about
            self.index = dcp.Metadata(tensors, storage_data=stored.storage_data)

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        return self.index


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "PosixPath":  # Its module depends on Python's version.
            return PurePosixPath
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if name in _PLAIN_DATA.get(module, ()):
            return super().find_class(module, name)
        raise Mistake(f"it asks for {f'{module}.{name}'!r}, which no checkpoint needs and which was not run")
