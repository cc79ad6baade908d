"""Collectives on the device's tensors. gloo stands in for NCCL, and each one has finished when it returns."""

import warnings
from functools import partial

import torch
import torch.distributed as dist

from . import counts
from .kernels import operators
from .tensors import as_cpu, tensors_in

_LIBRARY = torch.library.Library("c10d", "IMPL")
_register_backend = dist.ProcessGroup._register_backend


def install():
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        for _, op in operators("c10d"):
            _LIBRARY.impl(op, partial(_collective, op), "CUDA")
    # Every way of making a group reads its back ends from this class.
    dist.distributed_c10d.BackendConfig = _GlooForNccl
    # torch makes NCCL a mixed group's main back end. Without it the group would have none, and warn as it ends.
    dist.ProcessGroup._register_backend = _register_as_main
    dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP would time itself with CUDA's events.


class _GlooForNccl(dist.BackendConfig):
    def __init__(self, backend):
        super().__init__(backend.replace("nccl", "gloo"))


def _register_as_main(group, device, kind, backend):
    _register_backend(group, device, kind, backend)
    group._set_default_backend(kind)


def _collective(op, /, *args, **kwargs):
    counts["collectives"] += 1
    with as_cpu([tensor for tensor in tensors_in(*args) if tensor.is_cuda]):
        result = op(*args, **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            dist.Work.unbox(work).wait()
    return result
