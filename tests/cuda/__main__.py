"""The tests of the CUDA paths: on a GPU as far as there is one, and otherwise on the simulated device.

    python tests/cuda [--quick | --slow] [PYTEST'S ARGUMENTS]

They are named cuda_*.py, so that a plain `pytest` doesn't take them into its own process.
"""

import os
import subprocess
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parent.parent
sys.path[0] = str(TESTS)

from simulated_cuda.shim import has_compiler  # noqa: E402

NO_COMPILER = 77  # the exit status if what ran passed, but the simulated device couldn't be built


def run_pytest(where, marks, *options):
    print(f"On {where}: the tests marked {marks!r}", flush=True)
    paths = [str(TESTS.parent), str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "pytest", "tests/cuda", "-o", "python_files=cuda_*.py", "-m", marks, *options]
    return subprocess.run(command, env=env, cwd=TESTS.parent).returncode


def main(words):
    wanted = "not slow" if "--quick" in words else "slow" if "--slow" in words else "slow or not slow"
    options = [word for word in words if word not in ("--quick", "--slow")]
    gpus = torch.cuda.device_count()
    status = 0
    if gpus:
        beyond = "simulated" if gpus > 1 else "simulated or two_ranks"
        status = run_pytest("the GPU", f"({wanted}) and not ({beyond})", "-n", "0", *options)
        wanted = f"({wanted}) and ({beyond})"
    if torch.version.cuda and gpus < 2:  # Its DDP calls the real CUDA runtime, also on the simulated device.
        print("Left out: the tests of DDP on two ranks, which need two GPUs or a CPU build of torch.")
        wanted = f"({wanted}) and not ddp"
    if not has_compiler():
        print(f"Skipped {'some' if gpus else 'all'} CUDA tests: the simulated device needs a C++ compiler.")
        return status or NO_COMPILER
    return run_pytest("the simulated device", wanted, "-p", "simulated_cuda.on_import", *options) or status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
