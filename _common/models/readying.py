"""What happens to a network between its reading and its first step."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from ..aliases import Row
from ..errors import Mistake
from ..ranks import device, on_rank_zero, say, warn, world_size
from .fast_paths import choose_paths, streamed, unused_weights
from .network import Network, layers
from .plain_copy import weightless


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
    with streamed(net) if elsewhere else nullcontext():
        paths = choose_paths(net, name)
        unused = unused_weights(net, weights, may_idle)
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


def fsdp_options(dtype: torch.dtype, cpu_offload: bool) -> Row:
    # T5's layers hand on a view of their position bias, which nothing changes in place.
    warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP\w*T5Block\) returned a view")
    options: Row = {"mesh": dist.device_mesh.init_device_mesh(device().type, (world_size(),))}
    if cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=torch.cuda.is_available())
    if dtype != torch.float32:  # Otherwise autocast would keep a whole copy of each layer for the backward pass.
        options["mp_policy"] = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    return options


def compile_layers(net: Network) -> None:
    for layer in layers(net.hf):
        layer.forward = torch.compile(layer.forward, dynamic=True)


@contextmanager
def recomputed(net: Network) -> Iterator[None]:
    """Passes made in here keep only each layer's input, and their backward pass runs the layer again."""
    forwards = {layer: layer.forward for layer in layers(net.hf)}
    try:
        for layer, forward in forwards.items():
            layer.forward = partial(checkpoint, forward, use_reentrant=False)
        yield
    finally:
        for layer, forward in forwards.items():
            layer.forward = forward
