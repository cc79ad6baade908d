"""CUDA graphs. A capture notes each kernel with the addresses of its tensors, and a replay calls them again."""

import itertools
import weakref

import torch

from . import counts
from .tensors import as_cpu, map_tensors, tensors_in

capturing = None  # the graph that is being captured
_handles = itertools.count(1)
_pools = {}  # a pool's handle -> weak references to its graphs, oldest first
_workspaces = {}  # a stream -> the pool that holds cuBLAS's scratch memory for it
_PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm"}


def graph_pool_handle():
    return (0, next(_handles))


def clear_workspaces():
    _workspaces.clear()


def _graphs_of(pool):
    return [graph() for graph in _pools[pool] if graph() is not None]


def refuse_in_capture(cause):
    if capturing:
        capturing.failed = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")


def _at_same_address(tensor):
    """A tensor on the same memory that, like a real graph, does not keep that memory from being freed."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def _written(op, args, kwargs):
    parameters = op._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tensors_in([values.get(parameter.name) for parameter in parameters if parameter.is_write])


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self.reset()

    def __del__(self):
        if capturing and self._captured:
            capturing.failed = True

    def reset(self):
        self._workspace = None
        self.failed = self._captured = False
        self._kernels = []
        self._outputs = []  # of every kernel
        self._own = {}  # the storages made in the capture, by address; the graph keeps these alive
        self._inputs = {}  # the other storages, by address; it does not
        self._overwritten = []

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        global capturing
        if torch.cuda.current_stream() is torch.cuda.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if capturing or self._captured:
            raise RuntimeError("a capture is under way, or this CUDAGraph instance already owns a captured graph")
        self._pool = pool or graph_pool_handle()
        if self._pool in _pools and not _graphs_of(self._pool):
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: this pool went with the last of its graphs")
        _pools.setdefault(self._pool, []).append(weakref.ref(self))
        counts["captures"] += 1
        capturing = self

    def record(self, op, call, args, kwargs, on_host):
        """Only running a kernel tells its outputs' shapes. `capture_end` takes back its effects."""

        def freeze(tensor):
            if any(tensor is number for number in on_host):
                return tensor.clone()  # The host's numbers go into the graph by value.
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.data_ptr() not in self._own:
                self._inputs[storage.data_ptr()] = weakref.ref(storage)
            return _at_same_address(tensor)

        if op.name() in _PRODUCTS:
            self._workspace = _workspaces.setdefault(torch.cuda.current_stream(), self._pool)
        written = _written(op, args, kwargs)
        self._overwritten += [(torch.ops.aten.alias(tensor), tensor.clone()) for tensor in written]
        frozen_args = map_tensors(freeze, args)
        frozen_kwargs = {name: map_tensors(freeze, value) for name, value in kwargs.items()}
        result = call(*args, **kwargs)
        made = [] if written else tensors_in(result)
        outputs = [_at_same_address(tensor) for tensor in made]
        self._outputs += outputs
        self._kernels.append((call, frozen_args, frozen_kwargs, outputs))
        return result

    def keep(self, tensors):
        for tensor in tensors:
            self._own[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    def capture_end(self):
        global capturing
        capturing = None
        with as_cpu([]):
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)
            self._spoil_outputs()
        if self.failed:
            counts["failed_captures"] += 1
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._captured = True

    def replay(self):
        if not self._captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture")
        for address, storage in self._inputs.items():
            if storage() is None or storage().data_ptr() != address:
                raise RuntimeError("the graph reads memory that has been freed, which a real GPU would not report")
        if self._workspace and not _graphs_of(self._workspace):
            raise RuntimeError("CUDA error: an illegal memory access (cuBLAS's scratch memory went with another graph)")
        counts["replays"] += 1
        with as_cpu([]):
            for call, args, kwargs, outputs in self._kernels:
                for output, value in zip(outputs, tensors_in(call(*args, **kwargs)), strict=False):
                    output.copy_(value)
            # A later graph of the same pool may have been given this one's scratch memory for its outputs.
            sharing = _graphs_of(self._pool)
            for later in sharing[sharing.index(self) + 1 :]:
                later._spoil_outputs()

    def pool(self):
        return self._pool

    def _spoil_outputs(self):
        for output in self._outputs:
            output.fill_(torch.nan if output.is_floating_point() else 0)
