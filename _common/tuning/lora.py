"""LoRA and (IA)³: the modes whose weights can be merged into the model's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import Mistake
from ..flags import TuneArgs
from .projections import Projection, Projections, is_transposed, matrix_of, set_matrix


class LoRA(nn.Module):
    """y + (alpha / r) B A dropout(x). Routed experts have an A and a B each."""

    outputs: Tensor

    def __init__(self, projection: Projection, rank: int, args: TuneArgs) -> None:
        super().__init__()
        self.target, layer, outputs, self.key = projection
        *experts, self.width, inputs = matrix_of(layer, self.key).shape
        self.scale = (args.tune_alpha or rank) / rank
        self.dropout = nn.Dropout(args.tune_dropout)
        bound = inputs**-0.5
        self.a = nn.Parameter(torch.empty(*experts, rank, inputs).uniform_(-bound, bound))
        self.b = nn.Parameter(torch.zeros(*experts, len(outputs), rank))
        self.register_buffer("outputs", outputs, persistent=False)
        if experts:
            layer.register_forward_pre_hook(self._cover_weight)
            layer.register_forward_hook(self._uncover_weight, always_call=True)
        else:
            layer.register_forward_hook(self._add)

    def whole_b(self) -> Tensor:
        """B with zeros for the outputs of a fused matrix that belong to other projections."""
        *experts, _, rank = self.b.shape
        return self.b.new_zeros(*experts, self.width, rank).index_copy(-2, self.outputs, self.b)

    def _update(self) -> Tensor:
        return self.scale * self.whole_b() @ self.a

    def _add(self, _: nn.Module, x: tuple[Tensor], y: Tensor) -> Tensor:
        narrow = F.linear(self.dropout(x[0]), self.a)
        return y + F.linear(narrow, self.scale * self.whole_b())

    def _cover_weight(self, experts: nn.Module, _: Any) -> None:
        """One call runs all the experts, with no place for a hook between. So for that call, they read W + B A."""
        weight = getattr(experts, self.key)
        update = self._update().to(weight.dtype)
        if is_transposed(experts):
            update = update.mT
        vars(experts)[self.key] = weight + update  # Python looks here before it looks among the parameters.

    def _uncover_weight(self, experts: nn.Module, *_: Any) -> None:
        vars(experts).pop(self.key, None)

    def merge(self, layer: nn.Module) -> None:
        set_matrix(layer, matrix_of(layer, self.key) + self._update(), self.key)


class _ScaledInputs(nn.Module):
    """A learned factor on each of a layer's inputs."""

    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self.target = projection.name
        inputs = matrix_of(projection.layer).shape[1]
        self.factors = nn.Parameter(torch.ones(inputs))
        projection.layer.register_forward_pre_hook(self._scale)

    def _scale(self, _: nn.Module, x: tuple[Tensor]) -> Tensor:
        return (x[0] * self.factors).to(x[0].dtype)

    def merge(self, layer: nn.Module) -> None:
        set_matrix(layer, matrix_of(layer) * self.factors)


class _ScaledOutputs(nn.Module):
    """A learned factor on each of a projection's outputs."""

    outputs: Tensor

    def __init__(self, projection: Projection) -> None:
        super().__init__()
        self.target = projection.name
        self.width = len(matrix_of(projection.layer))
        self.factors = nn.Parameter(torch.ones(len(projection.outputs)))
        self.register_buffer("outputs", projection.outputs, persistent=False)
        projection.layer.register_forward_hook(self._scale)

    def _whole_factors(self) -> Tensor:
        return self.factors.new_ones(self.width).index_copy(0, self.outputs, self.factors)

    def _scale(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        return (y * self._whole_factors()).to(y.dtype)

    def merge(self, layer: Any) -> None:
        factors = self._whole_factors()
        set_matrix(layer, matrix_of(layer) * factors[:, None])
        if layer.bias is not None:
            layer.bias.data = layer.bias.data * factors


def lora(projections: Projections, args: TuneArgs, rank: int) -> list[nn.Module]:
    added: list[nn.Module] = []
    for place in dict.fromkeys(args.tune_targets):
        added += [LoRA(projection, rank, args) for projection in _unshared(projections, place, experts=True)]
    if args.tune_dropout and all(module.key != "weight" for module in added):
        raise Mistake("--tune-dropout doesn't apply to routed experts, and --tune-targets names nothing else here")
    return added


def ia3(projections: Projections) -> list[nn.Module]:
    keys_and_values = _unshared(projections, "k") + _unshared(projections, "v")
    downs = _unshared(projections, "down")
    return [*map(_ScaledOutputs, keys_and_values), *map(_ScaledInputs, downs)]


def _unshared(projections: Projections, place: str, experts: bool = False) -> list[Projection]:
    found = projections.find(place, experts=experts)
    matrices = {getattr(projection.layer, projection.key) for projection in found}
    if len(matrices) < len(found):
        raise Mistake(f"its layers share their {place!r} matrix, so their updates can't be merged; use another mode")
    return found
