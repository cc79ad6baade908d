"""A simulated CUDA device: the CPU's memory and kernels, labelled as an H100's, so that code for a GPU runs unchanged.

    python tests/simulated_cuda promptkd.py --teacher T --student S --train rows.jsonl
    torchrun --nproc_per_node 2 tests/simulated_cuda promptkd.py ...

In a program, call `install()` before anything imports torch. It can't be undone, and it leans on torch's private
names, so it takes a process of its own, the pinned torch and a C++20 compiler.

It models:
- real values, under CUDA's own autocast rules, and the error for tensors on different devices (kernels.py);
- which operations make the host wait, and `torch.cuda.set_sync_debug_mode` (host.py);
- flash attention on packed rows, and what its kernel refuses (flash.py);
- graphs: a capture runs nothing and fails on a wait, and a replay uses the recorded addresses (graphs.py);
- the bytes that tensors hold (memory.py), and collectives, for DDP and FSDP (collectives.py).

It does not model:
- real kernels: their rounding, their faults, and which one `scaled_dot_product_attention` picks;
- NCCL, races between streams, or speed: everything here runs at once and in order, and collectives go over gloo;
- the caching allocator, what pinning does to memory, or running out of memory;
- a random generator of the device's own: it draws from the CPU's;
- the damage that a failed capture does to a real process: it is only counted;
- torch.compile.
"""

import importlib
import os
import sys
from collections import Counter

# What the host has asked of the device since `counts.clear()`: launches (outside graphs), recorded_launches, waits,
# captures, failed_captures, replays, flash_forward, flash_backward, flash_keys (read), collectives and empty_cache.
counts = Counter()


def install():
    if "torch" in sys.modules:
        raise RuntimeError("the simulated device must be installed before torch is imported")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real GPU stays out of it.
    importlib.import_module(".shim", __name__).load()
    # These look for a GPU's compilers and libraries on import if they see a GPU, so they go first.
    for library in ("torch._dynamo", "transformers.modeling_utils"):
        importlib.import_module(library)
    for part in ("kernels", "flash", "collectives", "runtime"):
        importlib.import_module(f".{part}", __name__).install()
