"""The probes. A fast path is taken only if, on this device, it agrees with the model's own forward pass."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..data.batch import Batch, Example
from ..distributed import device, say, say_once, warn, world_size
from ..errors import Mistake, is_out_of_memory
from .chunked_logits import Head, leaves
from .forward import Network, Paths, layers
from .packed_attention import FLASH_LIMITS, PackedRows

# Their lengths differ, and two begin alike, to try sharing too.
PROBES = [Example([5, 3, 6], [4, 7, 5, 3, 6]), Example([5], [6, 3, 4, 7, 7]), Example([7, 4], [3, 5, 6, 6, 4])]
PROBE_STEPS = 5


def probe(net: Network, name: str) -> None:
    """Put a network on the fast paths that work on the device, and freeze the weights that text never reaches."""
    weights = dict(net.named_parameters())
    may_idle = net.weights_that_may_idle()
    if may_idle and world_size() > 1:
        raise Mistake(
            "its experts are separate modules, and ranks can't share gradients when an expert sits idle on one of "
            "them. Train it in one process, or with --tune lora on the attention alone"
        )
    elsewhere = next(net.parameters()).device != device()
    with _streamed(net) if elsewhere else nullcontext():
        paths = _choose_paths(net, name)
        unused = _unused_weights(net, weights, may_idle)
    net.take(paths)
    for key in unused:
        weights[key].requires_grad = False
    if unused:
        warn(f"{name}: text gives {len(unused)} of its tensors no gradient, so they stay as they are: {unused[0]}, ...")

    total = sum(weight.numel() for weight in weights.values())
    trained = sum(weight.numel() for weight in weights.values() if weight.requires_grad)
    if unused and not trained:
        raise Mistake("none of the weights that --tune trains gets a gradient from text; use another mode")
    share = f"{trained:,} trainable ({trained / total:.3%})" if trained else "frozen"
    dtype = str(net.dtype).removeprefix("torch.")
    say(f"{name}: {total:,} parameters, {share}; {dtype} on {world_size()} x {device().type}")
    has_delta_rule = any(re.fullmatch(r"\w*chunk_\w*delta_\w+", key) for key in vars(inspect.getmodule(net.hf)))
    if has_delta_rule and device().type == "cuda" and not find_spec("fla"):
        say(f"{name}'s linear attention is faster with its own kernels: pip install flash-linear-attention")


# --- Comparing ---


def compare(found: Tensor, expected: Tensor, dtype: torch.dtype, what: str = "logits", slack: int = 1) -> None:
    """Raise an error unless two tensors with a row for each position agree within rounding."""
    errors = (found.float() - expected.float()).norm(dim=-1)
    tolerance = 1e-3
    if dtype.itemsize == 2 and errors.isfinite().all():
        tolerance = 0.05
        errors = errors.sort().values[: max(1, len(errors) - 2)]  # Rounding can send a token to another expert.
    error = errors.norm() / expected.float().norm()
    if not error < tolerance * slack:
        raise ValueError(f"its {what} differ from the model's own by {error:.1%}")


def objection_to(attempt: Callable[[], Any]) -> str | None:
    """Why an attempt fails, or None if it doesn't."""
    try:
        attempt()
    except Exception as error:  # A model can refuse a path in any way at all.
        if is_out_of_memory(error):
            raise
        if device().type == "cuda":
            torch.cuda.synchronize()  # This raises if a kernel's assertion failed, which ends all work on the GPU.
        text = str(error).strip().partition("\n")[0][:200]
        return text if type(error) in (ValueError, NotImplementedError) else f"{type(error).__name__}: {text}"
    return None


def works(name: str, path: str, attempt: Callable[[], Any]) -> bool:
    objection = objection_to(attempt)
    if objection is not None:
        fall_back(f"{name} runs without {path}", objection)
    return objection is None


def fall_back(what: str, reason: str) -> None:
    say_once(f"{what} ({reason}): same results, but slower.")


def _logits(net: Network, paths: Paths, examples: list[Example] = PROBES) -> Tensor:
    net.take(paths)
    return Head(net)(net(Batch(examples)).hidden)


def own_logits(net: Network) -> Tensor:
    """The model's own forward pass, a row at a time."""
    return torch.cat([_logits(net, Paths(), [example]) for example in PROBES])


def autocast_if_needed(net: Network) -> None:
    """Some models' code mixes their weights with tensors of another type."""
    if not net.autocasts and objection_to(partial(_logits, net, Paths())):
        net.autocasts = True


# --- Training and evaluation ---


@torch.no_grad()
def _choose_paths(net: Network, name: str) -> Paths:
    autocast_if_needed(net)
    _check_model(net)
    expected = own_logits(net)
    own_gradient = cache(partial(embedding_gradient, net, partial(own_logits, net)))

    def check_packing(paths: Paths) -> None:
        check_layers(net, packed=True)
        compare(_logits(net, paths), expected, net.dtype)
        gradient = embedding_gradient(net, partial(_logits, net, paths))
        compare(gradient, own_gradient(), net.dtype, "gradients", slack=8)  # They round far more than logits do.
        if paths.flash:
            _check_flash_serves(net)
            _check_flash_window(net.dtype)

    if device().type == "cuda" and not has_flash(torch.float16):
        advice = "; --dtype fp16 would at least use its tensor cores" if net.dtype != torch.float16 else ""
        fall_back(f"{name} runs without flash attention", f"this GPU is older than Ampere{advice}")
    padded = Paths(head=works(name, "a chunked output head", partial(_check_head, net, expected)))
    packed = replace(padded, packed=True)
    flash = replace(packed, flash=True)
    if net.seq2seq or not works(name, "packed rows", partial(check_packing, packed)):
        return padded
    return flash if has_flash(net.dtype) and works(name, "flash attention", partial(check_packing, flash)) else packed


def has_flash(dtype: torch.dtype) -> bool:
    return device().type == "cuda" and dtype.itemsize == 2 and torch.cuda.get_device_capability() >= (8, 0)


def _check_model(net: Network) -> None:
    """Refuse a model that no path can serve."""
    first = PROBES[0]
    found = []
    objection = objection_to(lambda: found.append(_logits(net, Paths(), [first])))
    if objection is not None:
        advice = "" if net.dtype == torch.float32 else "; try --dtype fp32"
        raise Mistake(f"its own forward pass fails in {net.dtype} ({objection}){advice}")
    if not found[0].isfinite().all():
        raise Mistake(f"its logits are not finite in {net.dtype}; try --dtype bf16 or fp32")
    changed = _logits(net, Paths(), [first.with_answer([3] * PROBE_STEPS)])
    if objection_to(partial(compare, changed[:1], found[0][:1], net.dtype)):
        raise Mistake("it looks ahead at later tokens, so it is not a causal language model")


def _check_head(net: Network, expected: Tensor) -> None:
    layer = net.hf.get_output_embeddings()
    if type(layer) is not nn.Linear:
        raise NotImplementedError("its head is no plain linear layer")
    compare(_logits(net, Paths(head=True)), expected, net.dtype)

    ramp = torch.linspace(-50, 50, expected.shape[-1], device=device())  # Large logits show a cap that small ones hide.
    with layer.register_forward_hook(lambda _, __, out: ramp.expand_as(out).clone()):
        adjusted = _logits(net, Paths(), PROBES[:1])[:1]
    compare(Head(net).adjust(ramp[None]), adjusted, net.dtype)
    _check_head_backward(net)


def _check_head_backward(net: Network) -> None:
    """It is written out, so that it can add in place."""
    net.take(Paths(head=True))
    head = Head(net).detached()
    hidden = net(Batch(PROBES[:1])).hidden.requires_grad_()
    with torch.enable_grad():
        projected = head.project(hidden)
    upstream = projected.detach().softmax(-1)
    (expected,) = torch.autograd.grad(projected, hidden, upstream)
    weight = net.hf.get_output_embeddings().weight
    weight_sum = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad else None
    compare(head.backward(hidden, upstream, weight_sum, None), expected, net.dtype, "head's gradients")
    if weight_sum is not None:
        compare(weight_sum[:8], upstream[:, :8].T @ hidden.float(), net.dtype, "head's gradients")


def check_layers(net: Network, packed: bool) -> None:
    """Refuse the layers that our attention would get wrong in ways that a few tokens might not show."""
    kinds = set(getattr(net.hf.config.get_text_config(), "layer_types", None) or ())
    attending = {kind for kind in kinds if kind.endswith("_attention")} - {"linear_attention"}
    unusual = (kinds if packed else attending) - {"full_attention", "sliding_attention"}
    if unusual:
        raise NotImplementedError(f"it has layers of {', '.join(sorted(unusual))}")
    if (packed and not net.hf.is_backend_compatible()) or net.own_attention == "plainkd_prefix":
        raise NotImplementedError("it computes attention in a way of its own")


@torch.enable_grad()
def embedding_gradient(net: Network, logits: Callable[[], Tensor]) -> Tensor:
    """The gradient of a likelihood with respect to the probes' embeddings, which crosses every layer."""
    embeddings = net.hf.get_input_embeddings()
    first = len(embeddings.weight) // 16  # The lowest ids may be untrained, and their gradients are then all rounding.
    nudges = torch.zeros(8, embeddings.weight.shape[1], device=device(), requires_grad=True)

    def nudge(_: nn.Module, ids: tuple[Tensor], embedded: Tensor) -> Tensor:
        return embedded + nudges[ids[0] - first].to(embedded.dtype)

    with embeddings.register_forward_pre_hook(lambda _, ids: ids[0] + first), embeddings.register_forward_hook(nudge):
        likelihood = logits().float().log_softmax(-1).diagonal()
    (gradient,) = torch.autograd.grad(likelihood.mean() / 4, nudges)  # Small enough not to overflow in fp16.
    return gradient.view(1, -1)


def _check_flash_serves(net: Network) -> None:
    """A layer that the kernel doesn't take attends a row at a time, which gives the same logits."""
    batch = Batch(PROBES)
    net(batch)
    ((layout, _),) = batch.derived.values()
    if not layout.flash_served:
        raise NotImplementedError(FLASH_LIMITS)


def _check_flash_window(dtype: torch.dtype) -> None:
    """A model's own window is far longer than the probes, so the kernel is tried with a short one."""
    rows = [example.prompt + example.answer for example in PROBES]
    numbers = torch.randn(3, 1, 2, sum(map(len, rows)), 32, generator=torch.Generator().manual_seed(0))
    q, k, v = numbers.to(device(), dtype)
    results = []
    for use_flash in (True, False):
        layout = PackedRows(rows, share=False, use_flash=use_flash)
        results.append(layout.attend(nn.Identity(), q, k, v, {"sliding_window": 2}).flatten(0, 2))
    compare(results[0], results[1], dtype, "windows")


def _unused_weights(net: Network, weights: dict[str, nn.Parameter], may_idle: set[Tensor]) -> list[str]:
    """The trained weights that text never reaches, such as the cross-attention of a decoder on its own."""
    if not any(weight.requires_grad for weight in weights.values()):
        return []
    with torch.enable_grad():
        reached = leaves(_logits(net, Paths()))
    with torch.no_grad():  # A recurrent model keeps its last state, and one with a graph could not be copied.
        _logits(net, Paths())
    unused = []
    for key, weight in weights.items():
        if weight.requires_grad and weight not in reached and weight not in may_idle:
            unused.append(key)
    return unused


@contextmanager
def _streamed(net: Network) -> Iterator[None]:
    """Let a network that is in main memory run on the device, which then holds only a layer of it at a time."""

    def visit(block: nn.Module, *inputs: Any, **options: Any) -> Any:
        with _on_device(list(block.modules())):
            return type(block).forward(block, *inputs, **options)

    blocks = layers(net.hf)
    in_blocks = {module for block in blocks for module in block.modules()}
    with ExitStack() as undo:
        undo.enter_context(_on_device([module for module in net.modules() if module not in in_blocks]))
        for block in set(blocks):
            block.forward = partial(checkpoint, partial(visit, block), use_reentrant=False)
            undo.callback(delattr, block, "forward")
        yield


@contextmanager
def _on_device(modules: list[nn.Module]) -> Iterator[None]:
    tables: list[Any] = [table for module in modules for table in (module._parameters, module._buffers)]
    originals = [dict(table) for table in tables]
    try:
        with torch.enable_grad():
            for table in tables:
                table.update({key: tensor.to(device()) for key, tensor in table.items() if tensor is not None})
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)
