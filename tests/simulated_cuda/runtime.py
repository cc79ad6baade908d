"""What `torch.cuda` would ask of the driver."""

import os
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch._subclasses import fake_tensor

from . import counts, graphs, host, memory, shim

_PROPERTIES = SimpleNamespace(
    name="simulated GPU",
    major=9,
    minor=0,
    total_memory=memory.TOTAL,
    memory_clock_rate=2_619_000,  # transformers chooses its way to run experts by these two.
    memory_bus_width=5120,
)


def _nothing(*args, **kwargs):
    pass


def _always(value):
    return lambda *args, **kwargs: value


class Event:
    __init__ = record = wait = _nothing
    query = _always(True)

    def synchronize(self):
        host.wait("Event.synchronize", debugged=False)


class Stream:
    __init__ = wait_stream = wait_event = _nothing
    query = _always(True)

    @property
    def device(self):
        return torch.device("cuda", torch.cuda.current_device())

    def record_event(self, event=None):
        return event or Event()

    def synchronize(self):
        host.wait("Stream.synchronize")


_default_stream = _current_stream = Stream()


def _set_stream(stream):
    global _current_stream
    _current_stream = stream


class _StreamContext:
    """Not a generator, because `torch.cuda.graph` may leave one without ever exiting it."""

    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.before = _current_stream
        _set_stream(self.stream or self.before)

    def __exit__(self, *error):
        _set_stream(self.before)


class _DeviceContext(nullcontext):
    pass


def _set_device(device):
    shim.load().set_device(device if isinstance(device, int) else torch.device(device).index)


_pinned = weakref.WeakSet()


def _pin(tensor):
    """FSDP's offload asks whether a shard is pinned, and if not goes on to gather a stale copy of it."""
    if not tensor.is_pinned():
        tensor = tensor.clone()
        _pinned.add(tensor.untyped_storage())
    return tensor


def _empty_cache():
    counts["empty_cache"] += 1


_CUDA = {
    "_initialized": True,
    "_lazy_init": _nothing,
    "is_available": _always(True),
    "is_initialized": _always(True),
    "is_bf16_supported": _always(True),
    "device_count": _always(8),
    "get_device_capability": _always((_PROPERTIES.major, _PROPERTIES.minor)),
    "get_device_name": _always(_PROPERTIES.name),
    "get_device_properties": _always(_PROPERTIES),
    "device": _DeviceContext,
    "set_device": _set_device,
    "current_device": lambda: shim.load().current_device(),
    # Streams
    "Event": Event,
    "Stream": Stream,
    "stream": _StreamContext,
    "set_stream": _set_stream,
    "default_stream": _always(_default_stream),
    "current_stream": lambda device=None: _current_stream,
    "synchronize": lambda device=None: host.wait("synchronize", debugged=False),
    "set_sync_debug_mode": host.set_sync_debug_mode,
    "get_sync_debug_mode": host.get_sync_debug_mode,
    # Graphs. `torch.cuda.graph` stays torch's own.
    "CUDAGraph": graphs.CUDAGraph,
    "graph_pool_handle": graphs.graph_pool_handle,
    "is_current_stream_capturing": lambda: graphs.capturing is not None,
    # Memory
    "empty_cache": _empty_cache,
    "mem_get_info": memory.free_and_total,
    "memory_stats": _always({}),
    "memory_allocated": memory.allocated,
    "memory_reserved": memory.allocated,
    "max_memory_allocated": memory.peak,
    "max_memory_reserved": memory.peak,
    "reset_peak_memory_stats": memory.reset_peak,
    # Random numbers. `torch.manual_seed` seeds the CPU's generator, which the device shares.
    "manual_seed_all": _nothing,
    "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
}


def install():
    vars(torch.cuda).update(_CUDA)
    torch.Stream, torch.Event = Stream, Event
    torch.Tensor.record_stream = _nothing
    torch.Tensor.pin_memory = _pin
    torch.Tensor.is_pinned = lambda tensor: tensor.untyped_storage() in _pinned
    torch._C._host_emptyCache = _nothing
    torch._C._cuda_clearCublasWorkspaces = graphs.clear_workspaces
    # A CUDA build of torch would ask the driver which of its attention kernels fit.
    os.environ["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    fake_tensor.init_gpu_context = _nothing  # DTensor works out shapes with fake tensors.
