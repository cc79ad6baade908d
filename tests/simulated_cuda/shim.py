"""Build shim.cpp, once for each torch, and call it."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("shim.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent
COMPILER = os.environ.get("CXX", "c++")


def has_compiler():
    return shutil.which(COMPILER) is not None


def build():
    """The path of the compiled library."""
    digest = hashlib.sha256(SOURCE.read_bytes() + bytes(TORCH) + (TORCH / "version.py").read_bytes())
    library = SOURCE.parent / "__pycache__" / f"shim-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")  # Several ranks may build at once.
        compiling = [COMPILER, "-std=c++20", "-shared", "-fPIC", f"-I{TORCH}/include", SOURCE, "-o", draft]
        linking = [f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{TORCH}/lib"]
        subprocess.run(compiling + linking, check=True)
        draft.replace(library)
    return library


@functools.cache
def load():
    # After torch's own libraries, to replace what they register, and before torch's Python asks them for a GPU.
    ctypes.CDLL(TORCH / "lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
    ctypes.CDLL(TORCH / "lib/libtorch.so")
    library = ctypes.PyDLL(build())
    library.relabel.argtypes = [ctypes.c_void_p, ctypes.c_bool]
    return library


def relabel(tensors, as_cuda):
    for tensor in tensors:
        load().relabel(tensor._cdata, as_cuda)
