"""How many bytes the device's tensors hold. Nothing is cached, so as much is reserved as is allocated."""

import weakref

TOTAL = 80 * 2**30
_live = {}
_allocated = _peak = 0


def track(tensors):
    """A storage counts at the size that it was made with, so FSDP's resizing of one goes unseen."""
    global _allocated, _peak
    for tensor in tensors:
        storage = tensor.untyped_storage()
        if id(storage) not in _live:
            _watch(storage, id(storage), storage.nbytes())
            _allocated += storage.nbytes()
    _peak = max(_peak, _allocated)


def _watch(storage, key, size):
    def free(_):
        global _allocated
        _allocated -= size
        del _live[key]

    _live[key] = weakref.ref(storage, free)


def allocated(device=None):
    return _allocated


def peak(device=None):
    return _peak


def reset_peak(device=None):
    global _peak
    _peak = _allocated


def free_and_total(device=None):
    return TOTAL - _allocated, TOTAL
