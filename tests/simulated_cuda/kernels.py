"""A CUDA kernel for every aten operator: it checks the devices as CUDA does, and calls the CPU's kernel."""

import warnings
from functools import partial

import torch

from . import counts, graphs, host, memory, shim
from .tensors import as_cpu, tensors_in

_LIBRARY = torch.library.Library("aten", "IMPL")
_LEFT_ALONE = {"detach", "lift_fresh", "is_pinned", "_pin_memory"}  # nn.Parameter needs torch's own detach.
# Like views, these start no work on the device.
_BOOKKEEPING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "resize_"}
_BOOKKEEPING |= {"_unsafe_view", "unsqueeze_", "squeeze_", "detach_", "_local_scalar_dense", "record_stream"}


def operators(namespace):
    """Those that need a kernel. torch writes the rest in terms of these."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        composite = has_kernel(full_name, "CompositeImplicitAutograd") and not has_kernel(full_name, "CPU")
        composite &= name not in _STAND_INS
        if space == namespace and not composite:
            yield name, getattr(getattr(getattr(torch.ops, space), name), overload or "default")


def install():
    with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
        for name, op in operators("aten"):
            if name not in _LEFT_ALONE:
                _LIBRARY.impl(op, partial(_kernel, name, op), "CUDA")


def _kernel(name, op, /, *args, **kwargs):
    given = tensors_in(*args, *kwargs.values())
    on_device = [tensor for tensor in given if tensor.is_cuda]
    target = kwargs.get("device") or on_device[0].device
    if target.type == "cuda":
        _check_index(target)
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
    kwargs.pop("pin_memory", None)

    if name == "_to_copy":
        if args[0].device.type != target.type:
            host.copy(blocking=not kwargs.get("non_blocking"))
    elif name in ("copy_", "_foreach_copy_"):
        if len(on_device) < len(given):
            host.copy(blocking=args[2:] != (True,))
    elif len(on_device) < len(given):
        _check_host_tensors(name, args, given)
    if host.must_wait(name, args, kwargs):
        host.wait(name)

    call = partial(_STAND_INS.get(name, _call), op)
    launches = not op.is_view and name not in _BOOKKEEPING
    if launches:
        counts["recorded_launches" if graphs.capturing else "launches"] += 1
    if name in ("_flash_attention_forward", "_flash_attention_backward"):
        counts[name.replace("_flash_attention", "flash")] += 1
    on_host = [tensor for tensor in given if tensor.is_cpu]
    with as_cpu(on_device):
        if launches and graphs.capturing:
            result = graphs.capturing.record(op, call, args, kwargs, on_host)
        else:
            result = call(*args, **kwargs)
    if target.type == "cuda":
        old = {id(tensor) for tensor in given}
        made = [tensor for tensor in tensors_in(result) if id(tensor) not in old]
        if not op.is_view:
            memory.track(made)
        if not op.is_view and graphs.capturing:
            graphs.capturing.keep(made)
        shim.relabel(made, as_cuda=True)
    return result


def _check_index(device):
    current = shim.load().current_device()
    if device.index not in (None, current):
        raise RuntimeError(f"a process has one simulated GPU, here cuda:{current}, but this tensor is on {device}")


def _check_host_tensors(name, args, given):
    """Beside a tensor on the device, the host's tensors may be only single numbers or indices."""
    if name in host.INDEXING:
        if args[0].is_cpu:
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        given = tensors_in(args[2:])
    if not name.endswith("_like") and any(tensor.is_cpu and tensor.ndim for tensor in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu in {name}")


def _call(op, /, *args, **kwargs):
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        if "Expected a value of type 'Tensor'" not in str(error):
            raise
    return op.overloadpacket(*args, **kwargs)  # A number that torch had wrapped in a tensor reaches us unwrapped.


# Where CUDA's kernel takes other types than the CPU's.


def _softmax(op, x, dim, half_to_float):
    return op(x.float() if half_to_float else x, dim, False)


def _softmax_backward(op, grad, output, dim, input_dtype):
    return op(grad, output, dim, grad.dtype).to(input_dtype)


def _histc(op, x, *args):
    return op(x.double(), *args).to(x.dtype)


def _layer_norm(op, x, shape, weight, *args):
    if weight is not None and weight.dtype != x.dtype:
        raise RuntimeError(f"expected scalar type {x.dtype} but found {weight.dtype}")
    return op(x, shape, weight, *args)


def _rms_norm(op, x, shape, weight, eps):
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x.float() * scale * (1 if weight is None else weight)).to(x.dtype), scale


def _rms_norm_backward(op, grad, x, shape, scale, weight, wanted):
    normed, upstream = x.float() * scale, grad.float() * weight
    grad_x = scale * (upstream - normed * (upstream * normed).mean(-1, keepdim=True))
    return grad_x.to(x.dtype), (grad * normed).flatten(0, -2).sum(0).to(weight.dtype)


def _product(op, *args, **kwargs):
    """A GPU adds up 16-bit products in float32. So does this, which on many CPUs is also ten times as fast."""
    if isinstance(args[-1], torch.dtype):  # out_dtype, for which the CPU has no kernel
        return op.overloadpacket(*(x.float() for x in args[:-1]), **kwargs)
    if "out" in kwargs or {getattr(x, "dtype", None) for x in args} not in ({torch.bfloat16}, {torch.float16}):
        return op(*args, **kwargs)
    return op(*(x.float() for x in args), **kwargs).to(args[0].dtype)


_STAND_INS = {
    **dict.fromkeys(("mm", "addmm", "bmm"), _product),
    "_softmax": _softmax,
    "_log_softmax": _softmax,
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _softmax_backward,
    "histc": _histc,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "native_layer_norm": _layer_norm,
}
