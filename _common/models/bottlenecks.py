"""The modes that add small layers to a model: the three kinds of adapter, and BitFit's biases."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..args import TuneArgs
from ..errors import Mistake
from .projections import Projection, Projections, matrix_of


class _Adapter(nn.Module):
    """y + scale * network(x), where y leaves the layer `after`, and x is y or else enters `beside`."""

    def __init__(self, network: nn.Module, after: Projection, beside: Projection | None = None, scale: int = 1) -> None:
        super().__init__()
        self.target = after.name
        self.network = network
        self.scale = scale
        self.waiting: list[Tensor] = []
        after.layer.register_forward_hook(self._add)
        if beside is not None:
            beside.layer.register_forward_pre_hook(self._remember)

    def _remember(self, _: nn.Module, x: tuple[Tensor]) -> None:
        self.waiting = [x[0]]

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        x = self.waiting.pop() if self.waiting else y
        return y + self.scale * self.network(x).to(y.dtype)


class KroneckerLinear(nn.Module):
    """Compacter's layer, whose weight is the sum over i of A_i ⊗ u_i v_iᵀ. All layers share the A_i."""

    def __init__(self, inputs: int, outputs: int, shared: nn.Parameter) -> None:
        super().__init__()
        self.shared = shared
        count = len(shared)
        self.u = _xavier_vectors(count, inputs // count)
        self.v = _xavier_vectors(count, outputs // count)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        weight = torch.einsum("nab,ni,no->aibo", self.shared, self.u, self.v)
        return x @ weight.reshape(x.shape[-1], -1) + self.bias


def _xavier_vectors(count: int, size: int) -> nn.Parameter:
    bound = math.sqrt(6 / (size + 1))
    return nn.Parameter(torch.empty(count, size).uniform_(-1, 1) * bound)


class _Bias(nn.Module):
    """BitFit's new bias, for a layer that has none."""

    def __init__(self, name: str, linear: nn.Linear) -> None:
        super().__init__()
        self.target = name
        self.bias = nn.Parameter(torch.zeros(linear.out_features))
        linear.register_forward_hook(self._add)

    def _add(self, _: nn.Module, __: Any, y: Tensor) -> Tensor:
        return y + self.bias.to(y.dtype)


def _bottleneck(width: int, size: int, activation: nn.Module) -> nn.Sequential:
    """Its output is zero at first, so that the model starts unchanged."""
    first = nn.Linear(width, size)
    second = nn.Linear(size, width)
    for weight in (first.bias, second.weight, second.bias):
        nn.init.zeros_(weight)
    return nn.Sequential(first, activation, second)


def parallel_adapters(projections: Projections, args: TuneArgs) -> list[nn.Module]:
    ups = projections.find("up")
    downs = projections.find("down")
    if len(ups) != len(downs):
        raise Mistake("can't tell where its feed-forward blocks begin and end; use another mode")
    added: list[nn.Module] = []
    for up, down in zip(ups, downs, strict=True):
        width = len(matrix_of(down.layer))
        network = _bottleneck(width, args.tune_size or width // 2, nn.ReLU())
        added.append(_Adapter(network, down, beside=up, scale=4))
    return added


def serial_adapters(projections: Projections, args: TuneArgs) -> list[nn.Module]:
    """Houlsby's, or in the same places Compacter's."""
    places = projections.find("o", cross_attention=False) + projections.find("down")
    width = len(matrix_of(places[-1].layer))
    factors = args.tune_factors
    shared = nn.Parameter(torch.randn(factors, factors, factors) * 1e-4)
    added: list[nn.Module] = []
    for after in places:
        if args.tune == "compacter":
            network = _compacter(width, args.tune_size, shared)
        else:
            network = _bottleneck(width, args.tune_size or 64, nn.SiLU())
            nn.init.normal_(network.get_parameter("0.weight"), std=0.02)
        added.append(_Adapter(network, after))
    return added


def _compacter(width: int, size: int | None, shared: nn.Parameter) -> nn.Sequential:
    factors = len(shared)
    size = size or factors * max(1, width // 64 // factors)
    if width % factors or size % factors:
        raise Mistake(f"--tune-factors {factors} must divide the model's width, {width}, and --tune-size, {size}")
    down = KroneckerLinear(width, size, shared)
    up = KroneckerLinear(size, width, shared)
    return nn.Sequential(down, nn.GELU(), up)


def missing_biases(hf: nn.Module, projections: Projections) -> list[nn.Module]:
    names = {module: name for name, module in hf.named_modules()}
    added: list[nn.Module] = []
    for block in projections.blocks():
        for module in block.modules():
            if isinstance(module, nn.Linear) and module.bias is None:
                added.append(_Bias(names[module], module))
    return added
