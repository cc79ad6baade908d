"""Fewer and faster kernels for a model's layers: torch's own fused operators, and torch.compile."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental import _config as shapes_config
from transformers.activations import NewGELUActivation

from ..data.batch import Batch, Example
from .chunked_logits import Function, Head, Source, run_chunk
from .forward import Network, layers
from .probes import compare, embedding_gradient, objection_to, works


def fuse_operators(hf: nn.Module) -> None:
    """transformers writes GELU and RMSNorm out, in eight operators each. torch has one for each."""
    for module in hf.modules():
        for key, value in [*vars(module).items(), *module.named_children()]:
            if isinstance(value, NewGELUActivation):
                setattr(module, key, nn.GELU("tanh"))
        if hasattr(module, "variance_epsilon") and objection_to(partial(_check_rms_norm, module)) is None:
            vars(module)["own_class"] = type(module)
            module.__class__ = RMSNorm


class RMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float
    own_class: Any

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype != self.weight.dtype:  # Each model has its own rule for the result's type.
            return self.own_class.forward(self, x)
        return F.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon).to(x.dtype)


def _check_rms_norm(norm: Any) -> None:
    """A norm with that attribute may have a gate, a bias or a mean too. Small inputs show where the epsilon goes."""
    if len(inspect.signature(norm.forward).parameters) > 1:
        raise NotImplementedError
    weight, *rows = torch.rand(3, *norm.weight.shape, generator=torch.Generator().manual_seed(0))
    x = torch.stack([rows[0], 1e-3 * rows[1]])
    expected = type(norm).forward(SimpleNamespace(weight=weight, variance_epsilon=norm.variance_epsilon), x)
    torch.testing.assert_close(F.rms_norm(x, weight.shape, weight, norm.variance_epsilon), expected)


@contextmanager
def fused_rope(hf: Any) -> Iterator[None]:
    """transformers' rotary embedding takes ten operators. It is a function, which only its module can replace."""
    names = vars(sys.modules[type(hf).__module__])
    own = {name: names[name] for name in names.keys() & {"apply_rotary_pos_emb"}}
    names |= {name: _faster_rope(function) for name, function in own.items()}
    try:
        yield
    finally:
        names |= own


@cache
def _faster_rope(own: Callable) -> Callable:
    def rope(*inputs: Tensor, **options: Any) -> Any:
        if options or len(inputs) != 4 or inputs[0].shape[-1] != inputs[2].shape[-1]:
            return own(*inputs, **options)
        q, k, cos, sin = inputs
        x = torch.cat([q, k], 1)
        half = x.shape[-1] // 2
        out = x * cos[:, None]
        out[..., :half].addcmul_(x[..., half:], sin[:, None, :, :half], value=-1)
        out[..., half:].addcmul_(x[..., :half], sin[:, None, :, half:])
        return out.split([q.shape[1], k.shape[1]], 1)

    q, k, cos, sin = torch.rand(4, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0))
    inputs = q, k, cos[:, 0], sin[:, 0]
    return own if objection_to(lambda: torch.testing.assert_close(rope(*inputs), own(*inputs))) else rope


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
    for key in dict(experts.named_parameters(recurse=False)):
        vars(experts).pop(key, None)


# --- torch.compile ---


@cache
def _compiler() -> Callable[[Any], Any]:
    """torch.compile for any number of tokens."""
    shapes_config.use_duck_shape = False  # or sizes that are equal once are taken to be equal always
    config: Any = torch._dynamo.config
    config.skip_nnmodule_hook_guards = False  # or a student with LoRA's hooks runs its teacher's graph, without them
    config.optimize_ddp = False  # or each layer is cut into a graph for each of DDP's buckets
    config.recompile_limit = 64  # Teacher, student and decoder may all run one class's code.
    return partial(torch.compile, dynamic=True)


def compile_layers(net: Network, name: str, label: str, check: Callable[[], None]) -> None:
    """Compile each layer, and keep that if `check` still passes. Packed attention and the KV cache stay outside."""
    forwards = {layer: layer.forward for layer in layers(net.hf)}
    for layer, forward in forwards.items():
        layer.forward = _compiler()(forward)
    if not works(name, label, check):
        for layer, forward in forwards.items():
            layer.forward = forward


@torch.no_grad()
def compile_for_training(net: Network, name: str, backward: bool) -> None:
    """The compiler tunes its kernels to the first sizes that it meets, so this probe has several hundred tokens."""
    batch = Batch([Example([3 + row % 5, 3 + row // 5 % 5, 3 + row // 25, 4, 7, 5], [3]) for row in range(125)])

    def run() -> tuple[Tensor, Tensor | None]:
        return net(batch).hidden, embedding_gradient(net, lambda: net(batch).hidden) if backward else None

    def check() -> None:
        hidden, gradient = run()
        compare(hidden, own_hidden, net.dtype)
        if gradient is not None and own_gradient is not None:
            compare(gradient, own_gradient, net.dtype, "gradients", slack=8)

    own_hidden, own_gradient = run()
    compile_layers(net, name, "compiled layers", check)


_compiles: dict[tuple, bool] = {}  # for each function that `chunked` was given, with and without gradient


def run_compiled(function: Function, projected: Tensor, head: Head, others: Sequence[Source]) -> dict[str, Tensor]:
    """`run_chunk`, compiled if a trial on the function's first chunk shows that to give the same."""
    if len(projected) < 2:  # These sizes would each be compiled apart.
        return run_chunk(function, projected, head, others)
    inner = getattr(function, "func", function)
    key = getattr(inner, "__code__", type(inner)), projected.requires_grad
    if key not in _compiles:
        trial = partial(_check_compiled, function, projected, head, others)
        _compiles[key] = works(f"The function {getattr(inner, '__name__', 'of the logits')}", "compiling", trial)
    run = _compiler()(run_chunk) if _compiles[key] else run_chunk
    return run(function, projected, head, others)


def _check_compiled(function: Function, projected: Tensor, head: Head, others: Sequence[Source]) -> None:
    """The logits are scaled, since a student that starts as its teacher has no loss to compare."""
    scaled = (0.9 * projected).detach().requires_grad_(projected.requires_grad)
    results = []
    for run in (_compiler()(run_chunk), run_chunk):
        sums = run(function, scaled, head, others)
        gradient = torch.autograd.grad(sums["loss"], scaled) if scaled.requires_grad else ()
        results.append([torch.stack([value.detach().float() for value in sums.values()])[None], *gradient])
    for found, expected in zip(*results, strict=True):
        compare(found, expected, head.dtype, "results")
