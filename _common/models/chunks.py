"""A function of the logits at every position, with only a chunk of the logits in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..errors import Mistake
from .head import Head

CHUNK_LOGITS = {"cpu": 3 * 2**20, "cuda": 2**26}  # how many logits of one model exist at a time

Function = Callable[..., dict[str, Tensor]]


class Source(NamedTuple):
    """One argument of the function: a tensor with a row for each position, and the head that it goes through."""

    rows: Tensor
    head: Head | None = None

    def at(self, chunk: slice) -> Tensor:
        return self.head(self.rows[chunk]) if self.head else self.rows[chunk]


def _chunks(hidden: Tensor, vocabulary: int) -> Iterator[slice]:
    """At least one, so that a rank with no positions still has a loss to call backward on."""
    size = max(1, CHUNK_LOGITS[hidden.device.type] // vocabulary)
    for start in range(0, max(1, len(hidden)), size):
        yield slice(start, start + size)


def join_chunks(function: Function, sources: Sequence[Source], vocabulary: int) -> dict[str, Tensor]:
    """Each value at every position. The backward pass computes each chunk's logits a second time."""

    def values_at(chunk: slice) -> dict[str, Tensor]:
        return function(*[source.at(chunk) for source in sources])

    parts: dict[str, list[Tensor]] = {}
    for chunk in _chunks(sources[0].rows, vocabulary):
        for name, value in checkpoint(values_at, chunk, use_reentrant=False).items():
            parts.setdefault(name, []).append(value)
    return {name: torch.cat(values) for name, values in parts.items()}


def sum_chunks(
    function: Function, hidden: Tensor, head: Head, others: Sequence[Source], vocabulary: int
) -> dict[str, Tensor]:
    """Each value's sum. The gradient of "loss" is taken at once for each chunk, so no logits are computed twice."""
    gradients: dict[Any, Tensor] = {}
    for tensor in (hidden, head.weight, head.bias, *(other.rows for other in others)):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            gradients[tensor] = torch.zeros_like(tensor, dtype=torch.float32)
    weight_sum, bias_sum = gradients.get(head.weight), gradients.get(head.bias)
    head = head.detached()

    sums: dict[str, Any] = {}
    for chunk in _chunks(hidden, vocabulary):
        with torch.no_grad():
            projected = head.project(hidden[chunk]).detach()
            arguments = [other.at(chunk).detach() for other in others]
        if projected.dtype == torch.float16:  # The loss scale comes later, and until then small gradients would vanish.
            projected = projected.float()
        learned = [(hidden, projected)] if hidden in gradients else []
        for other, part in zip(others, arguments, strict=True):
            if other.rows in gradients:
                learned.append((other.rows, part))
        parts = [part.requires_grad_() for _, part in learned]

        values = function(head.finish(projected), *arguments)
        for name, value in values.items():
            sums[name] = sums.get(name, 0) + value.detach().sum()
        if chunk.start == 0 and "loss" in values:
            _refuse_other_weights(values["loss"], parts)
        if not parts:
            continue

        found = torch.autograd.grad(values["loss"].sum(), parts, materialize_grads=True)
        for (whole, part), gradient in zip(learned, found, strict=True):
            if part is projected:
                gradient = head.backward(hidden[chunk], gradient, weight_sum, bias_sum)
            gradients[whole][chunk].add_(gradient)
    if gradients:
        sums["loss"] = _KnownGradient.apply(sums["loss"], list(gradients.values()), *gradients)
    return sums


def leaves(value: Tensor) -> set[Tensor]:
    """The tensors that `value.backward()` would give a gradient."""
    found = set()
    seen = set()
    waiting: list[Any] = [value.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if hasattr(node, "variable"):
            found.add(node.variable)
    return found


def _refuse_other_weights(loss: Tensor, parts: Sequence[Tensor]) -> None:
    if leaves(loss) - set(parts):
        raise Mistake(
            "the function given to common.chunked uses a trained tensor that is not among chunked's own arguments, "
            "so it would get no gradient. Pass it there, with a row for each position, or use common.per_position"
        )


class _KnownGradient(torch.autograd.Function):
    """A value whose gradients with respect to some tensors have been worked out already."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = vars(ctx).pop("gradients")  # The loss may outlive this pass, but these must not.
        scaled = [gradient.mul_(upstream) for gradient in gradients]
        return None, None, *scaled
