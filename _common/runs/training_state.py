"""Everything that training changes: the tensors that a script names, its optimizers' state, and the loss scale."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..aliases import Row
from ..errors import Mistake
from ..ranks import gather, warn


class TrainingState:
    """Named so that nothing depends on the ranks, DDP or FSDP: an optimizer's `exp_avg` for `w` is `w/exp_avg`."""

    def __init__(self, weights: Mapping[str, Tensor], optimizers: Sequence[Optimizer], scaler: Any) -> None:
        self.weights = weights
        self.scaler = scaler
        self._optimizers = optimizers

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

    def make_room(self, stored: Mapping[str, TensorStorageMetadata]) -> dict[str, Tensor]:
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
        """Warn of weights that won't be saved, and at each optimizer's first step, of those that won't learn."""
        self._warn_of_unnamed()
        waiting = set(map(id, self._optimizers))

        def look(optimizer: Optimizer, *_: Any) -> None:
            if id(optimizer) in waiting:
                waiting.remove(id(optimizer))
                self._warn_of_no_gradient(optimizer)

        with ExitStack() as cleanup:
            for optimizer in self._optimizers:
                cleanup.enter_context(optimizer.register_step_pre_hook(look))
            yield

    def _warn_of_unnamed(self) -> None:
        named = set(map(id, self.weights.values()))
        shapes = []
        for _, group in self._groups():
            for weight in group["params"]:
                if weight.requires_grad and id(weight) not in named:
                    shapes.append(str(list(weight.shape)))
        if shapes:
            what = f"weights of shape {_a_few(shapes)}"
            warn(f"an optimizer trains {what} that run.steps wasn't given, so a resumed run would lose their training")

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
