"""When the host waits for the device, and what comes of it."""

import warnings

import torch

from . import counts, graphs

# The host needs their value, or a size that depends on values.
_READS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_READS |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_MODES = ["default", "warn", "error"]
_mode = "default"


def set_sync_debug_mode(debug_mode):
    global _mode
    _mode = _MODES[_MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode]


def get_sync_debug_mode():
    return _MODES.index(_mode)


def wait(cause, debugged=True):
    """The debug mode misses some waits on a real device too, such as `torch.cuda.synchronize()`."""
    if debugged and _mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")
    if debugged and _mode == "warn":
        warnings.warn(f"called a synchronizing CUDA operation ({cause})", stacklevel=2)
    graphs.refuse_in_capture(cause)
    counts["waits"] += 1


def copy(blocking):
    """A copy between the host and the device, in either direction."""
    if blocking:
        wait("a copy between host and device")
    graphs.refuse_in_capture("a copy between host and device")


def must_wait(name, args, kwargs):
    if name in INDEXING:
        return _indexing_waits(name, args)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "_grouped_mm":  # In other types it is a loop on the host, over the groups' sizes.
        return args[0].dtype != torch.bfloat16
    return name in _READS


def _indexing_waits(name, args):
    """A mask is first turned into positions, and the host's indices are copied over."""
    indices = [index for index in args[1] if index is not None]
    masks = [index for index in indices if index.dtype == torch.bool]
    if name != "index" and len(masks) == len(indices) == 1 and args[2].is_cpu:
        return masks[0].is_cpu  # One number under one mask is a masked_fill.
    return bool(masks) or any(index.is_cpu for index in indices)
