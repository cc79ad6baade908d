"""Run a script with --check and then in earnest, and print the estimated and the measured peak in bytes.

python tests/simulated_cuda tests/peak_memory.py SCRIPT FLAGS
"""

import importlib
import json
import sys
from contextlib import suppress
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
import common
from _common.model import memory as estimate

script = importlib.import_module(sys.argv[1])
peaks = []
estimate._advice = lambda plan: peaks.append(plan.peak())
with suppress(SystemExit):
    script.main(common.parse_flags(script.Args, [*sys.argv[2:], "--check"]))
script.main(common.parse_flags(script.Args, sys.argv[2:]))
print(json.dumps({"estimated": peaks[0].total(), "measured": torch.cuda.max_memory_allocated()} | peaks[0]))
