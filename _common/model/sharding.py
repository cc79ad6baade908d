"""A network among the ranks: sending it from rank 0 for FSDP, and gathering a plain copy to decode or save."""

import copy
import warnings
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from ..distributed import device, on_rank_zero
from .chunked_logits import linear, suits_onednn
from .forward import Network, layers


def weightless(net: Network) -> Network:
    """A network's structure, in main memory, with an empty tensor in place of each weight."""
    empty = {}
    for weight in net.parameters():
        empty[id(weight)] = nn.Parameter(weight.new_empty(0, device="cpu"), requires_grad=False)
    return copy.deepcopy(net, empty).cpu()


class _CpuLinear:
    """A layer's forward pass. Once answers prove long, it pays to lay the matrix out as oneDNN reads it."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        self._layer = layer
        self.forget()

    def forget(self) -> None:
        self._calls = 0
        self._laid_out: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        matrix = self._layer.weight.T if isinstance(self._layer, Conv1D) else self._layer.weight
        if suits_onednn(x):
            self._calls += 1
            if self._calls == 12:
                self._laid_out = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), len(x))
            matrix = matrix if self._laid_out is None else self._laid_out
        return linear(x, matrix, self._layer.bias)


class PlainCopy:
    """`net` has the weights' present values after each `fill`. Weights that need no cast or gathering are shared."""

    def __init__(self, structure: Network, weights: dict[str, Tensor], dtype: torch.dtype, on: torch.device) -> None:
        self.net = copy.deepcopy(structure).to(on).eval()
        self._weights = weights
        self._dtype = dtype
        self._device = on
        self._own: dict[str, Tensor] = {}  # the copies that were made, as opposed to shared
        self._forwards = []
        for layer in self.net.hf.modules():
            if on.type == "cpu" and type(layer) in (nn.Linear, Conv1D):
                layer.forward = _CpuLinear(layer)
                self._forwards.append(layer.forward)

    @property
    def nbytes(self) -> int:
        """What it adds to the memory in use."""
        return sum(weight.nbytes for weight in self._own.values())

    def fill(self, wanted: bool = True) -> bool:
        """Every rank must call this, even one that wants no copy. Returns whether any weight is at a new address."""
        moved = False
        for key, slot in self.net.named_parameters():
            weight = self._weights[key].detach()
            address = weight.data_ptr() if not isinstance(weight, DTensor) else None
            if isinstance(weight, DTensor):
                weight = DTensor.full_tensor(weight.to(device(), self._dtype))  # type: ignore[arg-type]
            if not wanted:
                continue
            if key in self._own:
                self._own[key].copy_(weight)
                continue
            weight = weight.to(self._device, self._dtype)
            moved |= slot.data_ptr() != weight.data_ptr()
            slot.data = weight
            if weight.data_ptr() != address:
                self._own[key] = weight
        return moved

    def refill_in(self, dtype: torch.dtype) -> None:
        """Hold the weights in another type from now on."""
        self.empty()
        self._dtype = dtype
        self.fill()

    def empty(self) -> None:
        self._own = {}
        for slot in self.net.parameters():
            slot.data = slot.new_empty(0)
        for forward in self._forwards:
            forward.forget()


# --- From rank 0 to the others ---


def read_on_rank_zero(read: Callable[[], Network]) -> tuple[Network, Network]:
    """The network, which has weights only on rank 0, and its structure."""
    whole = []

    def describe() -> Network:
        whole.append(read())
        return weightless(whole[0])

    structure = on_rank_zero(describe)
    net = whole[0] if whole else copy.deepcopy(structure)
    return net, structure


def receive_blocks(net: Network) -> Iterator[nn.Module]:
    """Each layer, and last the whole, once rank 0 has sent its weights. So no other rank ever holds them all."""
    # T5's layers hand on a view of their position bias, which nothing changes in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP\w*T5Block\) returned a view")
    described = on_rank_zero(lambda: [(weight.shape, weight.requires_grad) for weight in net.parameters()])
    about = dict(zip(map(id, net.parameters()), described, strict=True))
    for block in (*layers(net.hf), net):
        for weight in block.parameters():
            if isinstance(weight, DTensor):
                continue
            shape, weight.requires_grad = about[id(weight)]
            values = weight.data if weight.shape == shape else weight.new_empty(shape)
            weight.data = values.to(device()).contiguous()
            dist.broadcast(weight.data, 0)
        yield block
