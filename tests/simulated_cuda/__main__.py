"""Run a script on the simulated device, and then print the counts to stderr."""

import json
import runpy
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)  # From this folder, kernels.py would hide a package.

import simulated_cuda  # noqa: E402

if len(sys.argv) < 2:
    sys.exit("usage: python tests/simulated_cuda SCRIPT [ARGUMENT ...]")
simulated_cuda.install()
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).resolve().parent)  # as `python SCRIPT` has it
runpy.run_path(sys.argv[0], run_name="__main__")
sys.stderr.write(f"simulated GPU: {json.dumps(simulated_cuda.counts, sort_keys=True)}\n")
