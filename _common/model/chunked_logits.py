"""From hidden states to logits, and a function of them at every position with only a chunk in memory at a time."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..errors import Mistake
from .forward import Network

_HAS_MKL = torch.backends.mkl.is_available()


def suits_onednn(x: Tensor) -> bool:
    """For a few rows on an x86 CPU, oneDNN's product is up to twice as fast as MKL's, which torch would take."""
    is_plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    return is_plain and _HAS_MKL and x.is_cpu and x.dtype == torch.float32 and 0 < x.shape[:-1].numel() <= 64


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if suits_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


class Vocabulary(NamedTuple):
    """The tokens that a model shares with its teacher or its student."""

    width: int | None = None  # None is all that it has
    stop_ids: Sequence[int] = ()

    def of(self, logits: Tensor) -> Tensor:
        """The first `width` logits. A stop token beyond them gives its probability to the first stop token."""
        beyond = [token for token in self.stop_ids if self.width is not None and token >= self.width]
        if not beyond:
            return logits if self.width is None else logits[:, : self.width]
        first = self.stop_ids[0]
        stop = torch.stack([logits[:, token] for token in (first, *beyond)], 1).logsumexp(1, keepdim=True)
        return torch.cat([logits[:, :first], stop, logits[:, first + 1 : self.width]], 1)


WHOLE = Vocabulary()


class Head:
    """Hidden states [n, D] -> logits [n, V] in float32, over `vocabulary`. It is made anew for each use.

    Without `Paths.head` the network has run the model's own head already, and this only narrows.
    """

    def __init__(self, net: Network, vocabulary: Vocabulary = WHOLE, dtype: torch.dtype | None = None) -> None:
        self._vocabulary = vocabulary
        self.dtype = dtype or net.dtype  # of the matrix product
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        if net.paths.head:
            layer = net.hf.get_output_embeddings()
            self.weight, self.bias = layer.weight, layer.bias
        config = net.hf.config.get_text_config()
        self._added = getattr(net.hf, "final_logits_bias", None)
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.finish(self.project(hidden))

    def detached(self) -> Self:
        """The same head for many chunks: it takes no gradient, and its matrix is cast only once."""
        head = copy.copy(self)
        if self.weight is not None:
            head.weight = self.weight.detach().to(self.dtype)
        if self.bias is not None:
            head.bias = self.bias.detach()
        return head

    def project(self, hidden: Tensor) -> Tensor:
        if self.weight is None:
            return hidden
        hidden = hidden.to(self.dtype)
        weight = self.weight.to(self.dtype)
        pieces = [_unrounded_product(hidden, weight[words]) for words in _aligned(weight)]
        projected = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
        return projected if self.bias is None else projected + self.bias

    def finish(self, projected: Tensor) -> Tensor:
        logits = projected.float()
        if self.weight is not None:
            logits = self.adjust(logits)
        return self._vocabulary.of(logits)

    def adjust(self, logits: Tensor) -> Tensor:
        """What some models do to their logits: BART adds a bias, Cohere and Granite scale, Gemma 2 caps."""
        if self._added is not None:
            logits = logits + self._added[0]
        if self._scale != 1:
            logits = logits * self._scale
        if self._cap:
            logits = (logits / self._cap).tanh() * self._cap
        return logits

    @torch.no_grad()
    def backward(self, hidden: Tensor, upstream: Tensor, weight_sum: Tensor | None, bias_sum: Tensor | None) -> Tensor:
        """`project`'s backward pass. It adds to the two sums in place, where autograd would make a new [V, D]."""
        if self.weight is None:
            return upstream
        # In fp16 the loss scale comes later, and until then small gradients would vanish.
        dtype = torch.float32 if self.dtype == torch.float16 else self.dtype
        hidden = hidden.to(dtype)
        through = []
        for words in _aligned(self.weight):
            piece = upstream[:, words].to(dtype).contiguous()
            through.append(piece @ self.weight[words].to(dtype))
            if weight_sum is not None and (piece.is_cpu or dtype == torch.float32):
                weight_sum[words].addmm_(piece.T.float(), hidden.float())
            elif weight_sum is not None:
                torch.addmm(weight_sum[words], piece.T, hidden, out_dtype=torch.float32, out=weight_sum[words])
        if bias_sum is not None:
            bias_sum += upstream.sum(0)
        return sum(through[1:], through[0])


def _unrounded_product(hidden: Tensor, weight: Tensor) -> Tensor:
    """hidden @ weight.T in float32. GPT-2's logits lie near -100, where bf16 has steps of 0.5."""
    if hidden.dtype == torch.float32:
        return linear(hidden, weight, None)
    if hidden.is_cuda and not torch.is_grad_enabled():
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    # That has no gradient, and no kernel for a CPU. But addmm rounds only at its end, so it finds what was rounded off.
    rounded = hidden.detach() @ weight.detach().T
    return rounded.float() + torch.addmm(rounded, hidden, weight.T, beta=-1)


def _aligned(weight: Tensor) -> list[slice]:
    """The vocabulary as a multiple of 64 and the few words left over. A GPU's fast kernels refuse an odd width."""
    words = len(weight)
    if not weight.is_cuda or words % 8 == 0 or words < 64:
        return [slice(None)]
    return [slice(words - words % 64), slice(words - words % 64, None)]


# --- Chunks ---

CHUNK_LOGITS = {"cpu": 3 * 2**20, "cuda": 2**26}  # how many logits of one model exist at a time

Function = Callable[..., dict[str, Tensor]]


class Source(NamedTuple):
    """One argument of the function: a tensor with a row for each position, and the head that it goes through."""

    rows: Tensor
    head: Head | None = None
    stop_ids: Tensor | None = None  # those that count as one between these logits and the learner's

    def values(self, learner: Tensor) -> Tensor:
        """What the function gets: the rows themselves, or their logits.

        Their probability of stopping is divided among the stop tokens as the learner divides its own.
        A divergence then has the value and the gradient that it would have with one stop token.
        """
        if self.head is None:
            return self.rows
        with torch.no_grad():
            values = self.head(self.rows)
        if self.stop_ids is None:
            return values
        total = values.index_select(1, self.stop_ids).logsumexp(1, keepdim=True)
        shares = learner.detach().index_select(1, self.stop_ids).log_softmax(1)
        return values.index_copy(1, self.stop_ids, total + shares)


def _apply(function: Function, logits: Tensor, others: Sequence[Source]) -> dict[str, Tensor]:
    values = function(logits, *[other.values(logits) for other in others])
    for name, value in values.items():
        if value.shape[:1] != logits.shape[:1]:
            raise Mistake(
                f"the function given to common.chunked or per_position must return a value for each position, but its "
                f'{name!r} has the shape {list(value.shape)}. Take no mean or sum there: use reduction="none"'
            )
    return values


def _chunks(hidden: Tensor, vocabulary: int) -> Iterator[slice]:
    """At least one, so that a rank with no positions still has a loss to call backward on."""
    size = max(1, CHUNK_LOGITS[hidden.device.type] // vocabulary)
    for start in range(0, max(1, len(hidden)), size):
        yield slice(start, start + size)


def join_chunks(
    function: Function, hidden: Tensor, head: Head, others: Sequence[Source], vocabulary: int
) -> dict[str, Tensor]:
    """Each value at every position. The backward pass computes each chunk's logits a second time."""

    def values_at(chunk: slice) -> dict[str, Tensor]:
        return _apply(function, head(hidden[chunk]), [other._replace(rows=other.rows[chunk]) for other in others])

    parts: dict[str, list[Tensor]] = {}
    for chunk in _chunks(hidden, vocabulary):
        for name, value in checkpoint(values_at, chunk, use_reentrant=False).items():
            parts.setdefault(name, []).append(value)
    return {name: torch.cat(values) for name, values in parts.items()}


def run_chunk(function: Function, projected: Tensor, head: Head, others: Sequence[Source]) -> dict[str, Tensor]:
    """Each value's sum over one chunk. This is what --compile compiles."""
    values = _apply(function, head.finish(projected), others)
    return {name: (value if name == "loss" else value.detach()).sum() for name, value in values.items()}


def sum_chunks(
    function: Function, hidden: Tensor, head: Head, others: Sequence[Source], vocabulary: int, run: Callable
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
            projected = head.project(hidden[chunk]).detach().float()
        learned = [(hidden, projected.requires_grad_())] if hidden in gradients else []
        sources = [other._replace(rows=other.rows[chunk].detach()) for other in others]
        for other, source in zip(others, sources, strict=True):
            if other.rows in gradients:
                learned.append((other.rows, source.rows.requires_grad_()))
        parts = [part for _, part in learned]

        values = run(function, projected, head, sources)
        for name, value in values.items():
            sums[name] = sums.get(name, 0) + value.detach()
        if chunk.start == 0 and "loss" in values:
            _refuse_other_weights(values["loss"], parts)
        if not parts:
            continue

        found = torch.autograd.grad(values["loss"], parts, materialize_grads=True)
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
        gradients = vars(ctx).pop("gradients", None)  # The loss may outlive this pass, but these must not.
        if gradients is None:
            raise Mistake("a loss from common.chunked takes one backward pass. Add the losses up, or use per_position")
        scaled = [gradient.mul_(upstream) for gradient in gradients]
        return None, None, *scaled
