"""Fewer and faster kernels for a model's layers: torch's own fused operators, and torch.compile."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from ..data.batch import Batch, Example
from .chunked_logits import Function, Head, Source, sums_of_chunk
from .forward import Network, layers
from .probes import compare, objection_to, works


def fuse_operators(hf: nn.Module) -> None:
    """transformers writes GELU and RMSNorm out, in eight operators each. torch has one for each."""
    for module in hf.modules():
        for key, value in [*vars(module).items(), *module.named_children()]:
            if isinstance(value, NewGELUActivation):
                setattr(module, key, nn.GELU("tanh"))
        if hasattr(module, "variance_epsilon") and objection_to(partial(_check_rms_norm, module)) is None:
            module.__class__ = RMSNorm


class RMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        wider = torch.promote_types(x.dtype, self.weight.dtype)  # T5's states would overflow in fp16.
        normed = F.rms_norm(x.to(wider), self.weight.shape, self.weight.to(wider), self.variance_epsilon)
        return normed.to(self.weight.dtype)


def _check_rms_norm(norm: Any) -> None:
    """Some norms of that name have a gate, a bias or a mean. Small inputs show where the epsilon goes."""
    if list(inspect.signature(norm.forward).parameters)[1:] or len(list(norm.parameters())) > 1:
        raise NotImplementedError
    weight, *rows = torch.rand(3, *norm.weight.shape, generator=torch.Generator().manual_seed(0))
    x = torch.stack([rows[0], 1e-3 * rows[1]])
    expected = torch.func.functional_call(norm, {"weight": weight}, x)
    torch.testing.assert_close(F.rms_norm(x, weight.shape, weight, norm.variance_epsilon), expected)


def cast_experts(hf: nn.Module, dtype: torch.dtype) -> None:
    """Autocast doesn't cover the experts' grouped product, so for each call they read a cast copy of their weights."""
    for module in hf.modules():
        if hasattr(module, "is_transposed"):  # as transformers' standard experts have
            module.register_forward_pre_hook(partial(_cover_weights, dtype))
            module.register_forward_hook(_uncover_weights, always_call=True)


def _cover_weights(dtype: torch.dtype, experts: nn.Module, _: Any) -> None:
    for key, weight in experts.named_parameters(recurse=False):
        vars(experts)[key] = weight.to(dtype)  # Python looks here before it looks among the parameters.


def _uncover_weights(experts: nn.Module, *_: Any) -> None:
    for key, _ in experts.named_parameters(recurse=False):
        vars(experts).pop(key, None)


# --- torch.compile ---


@cache
def _compiler() -> Callable[[Any], Any]:
    """torch.compile for any number of tokens. By default it takes sizes that are equal once to be equal always."""
    torch.fx.experimental._config.use_duck_shape = False
    torch._dynamo.config.recompile_limit = 64  # Teacher, student and decoder may all run one class's code.
    return partial(torch.compile, dynamic=True)


def compile_layers(net: Network, name: str, path: str, check: Callable[[], None]) -> None:
    """Compile each layer, but for its attention, and keep that if `check` still passes."""
    forwards = {layer: layer.forward for layer in layers(net.hf)}
    for layer, forward in forwards.items():
        layer.forward = _compiler()(forward)
    if not works(name, path, check):
        for layer, forward in forwards.items():
            layer.forward = forward


@torch.no_grad()
def compile_for_training(net: Network, name: str) -> None:
    """The compiler tunes its kernels to the first sizes that it meets, so this probe has several hundred tokens."""
    batch = Batch([Example([3 + row % 5, 3 + row // 5 % 5, 3 + row // 25, 4, 7, 5], [3]) for row in range(125)])
    expected = Head(net)(net(batch).hidden)
    compile_layers(net, name, "compiled layers", lambda: compare(Head(net)(net(batch).hidden), expected, net.dtype))


_compiles: dict[tuple, bool] = {}  # for each function that `chunked` was given, with and without gradient


def compiled_sums(function: Function, projected: Tensor, head: Head, others: Sequence[Source]) -> dict[str, Tensor]:
    """`sums_of_chunk`, compiled. A function's first chunk is computed both ways, and the two must agree."""
    if len(projected) < 2:  # These sizes would each be compiled apart.
        return sums_of_chunk(function, projected, head, others)
    fast = _compiler()(sums_of_chunk)

    def results(sums_of: Callable[..., dict[str, Tensor]]) -> list[Tensor]:
        sums = sums_of(function, projected, head, others)
        gradient = torch.autograd.grad(sums["loss"], projected) if projected.requires_grad else ()
        return [torch.stack([value.detach().float() for value in sums.values()])[None], *gradient]

    def check(expected: list[Tensor]) -> None:
        for found, wanted in zip(results(fast), expected, strict=True):
            compare(found, wanted, head.dtype, "results")

    name = getattr(getattr(function, "func", function), "__qualname__", "The loss")
    key = name, projected.requires_grad
    if key not in _compiles:
        _compiles[key] = works(name, "compiling", partial(check, results(sums_of_chunk)))
    return (fast if _compiles[key] else sums_of_chunk)(function, projected, head, others)
