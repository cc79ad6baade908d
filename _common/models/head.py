"""The output head and what follows it: from hidden states to logits."""

import copy
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .network import Network


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """F.linear. For a few rows on an x86 CPU, torch's own takes up to four times as long as these."""
    rows = x.shape[:-1].numel()
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and torch.backends.mkl.is_available()
    if not plain or not 0 < rows <= 64 or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    too_small_for_onednn = 1 < rows <= 8 and weight.numel() <= 2**21  # to pay for its set-up
    if too_small_for_onednn and weight.is_contiguous():
        y = weight @ x.reshape(rows, -1).T
        y = y.T.contiguous().view(*x.shape[:-1], -1)
        return y if bias is None else y + bias
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # oneDNN, in place of MKL


class Head:
    """Hidden states [n, D] -> logits [n, V] in float32, cut to `width`. It is made anew for each use.

    Without `Paths.head` the network has run the model's own head already, and this only cuts.
    """

    def __init__(self, net: Network, width: int | None = None, dtype: torch.dtype | None = None) -> None:
        self._net = net
        self._width = width
        self.dtype = dtype or net.dtype  # of the matrix product
        self.weight: Tensor | None = None
        self.bias: Tensor | None = None
        if net.paths.head:
            layer = net.hf.get_output_embeddings()
            self.weight, self.bias = layer.weight, layer.bias

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.finish(self.project(hidden))

    def detached(self) -> Self:
        """The same head for many chunks: it takes no gradient, and its matrix is cast only once."""
        head = copy.copy(self)
        if self.weight is not None:
            head.weight = self.weight.detach().to(self.dtype)
        if self.bias is not None:
            head.bias = self.bias.detach().to(self.dtype)
        return head

    def project(self, hidden: Tensor) -> Tensor:
        if self.weight is None:
            return hidden
        hidden = hidden.to(self.dtype)
        weight = self.weight.to(self.dtype)
        pieces = []
        for words in _aligned(weight):
            bias = None if self.bias is None else self.bias[words].to(self.dtype)
            pieces.append(linear(hidden, weight[words], bias))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def finish(self, projected: Tensor) -> Tensor:
        logits = projected.float()
        if self.weight is not None:
            logits = self.adjust(logits)
        return logits if self._width is None else logits[:, : self._width]

    def adjust(self, logits: Tensor) -> Tensor:
        """What some models do to their logits: BART adds a bias, Cohere and Granite scale, Gemma 2 caps."""
        hf = self._net.hf
        config = hf.config.get_text_config()
        if hasattr(hf, "final_logits_bias"):
            logits = logits + hf.final_logits_bias[0]
        scale = getattr(config, "logit_scale", None) or 1
        scale /= getattr(config, "logits_scaling", None) or 1
        if scale != 1:
            logits = logits * scale
        cap = getattr(config, "final_logit_softcapping", None)
        if cap:
            logits = (logits / cap).tanh() * cap
        return logits

    @torch.no_grad()
    def backward(self, hidden: Tensor, upstream: Tensor, weight_sum: Tensor | None, bias_sum: Tensor | None) -> Tensor:
        """`project`'s backward pass. It adds to the two sums in place, where autograd would make a new [V, D]."""
        if self.weight is None:
            return upstream
        hidden = hidden.to(upstream.dtype)
        through = []
        for words in _aligned(self.weight):
            piece = upstream[:, words].contiguous()
            through.append(piece @ self.weight[words].to(piece.dtype))
            if weight_sum is not None and piece.dtype == weight_sum.dtype:
                weight_sum[words].addmm_(piece.T, hidden)
            elif weight_sum is not None:
                weight_sum[words].add_(piece.T @ hidden)
        if bias_sum is not None:
            bias_sum += upstream.sum(0)
        return sum(through[1:], through[0])


def _aligned(weight: Tensor) -> list[slice]:
    """The vocabulary as a multiple of 64 and the few words left over. A GPU's fast kernels refuse an odd width."""
    words = len(weight)
    if not weight.is_cuda or words % 8 == 0 or words < 64:
        return [slice(None)]
    return [slice(words - words % 64), slice(words - words % 64, None)]
