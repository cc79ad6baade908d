"""Find the tensors among an operator's arguments, and show them to the CPU's kernels."""

from contextlib import contextmanager

import torch

from .shim import relabel


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(*value)
    return found


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return [map_tensors(function, item) for item in value]
    return value


@contextmanager
def as_cpu(tensors):
    """Autograd and autocast have already seen the call, so they are kept from seeing it again."""
    relabel(tensors, as_cuda=False)
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            yield
    finally:
        relabel(tensors, as_cuda=True)
