"""examples/slurm.sh, with stand-ins for Slurm's two commands."""

import os
import re

from helpers import ROOT, execute

# All of these are in torch 2.11, the oldest that is supported.
OLD_OPTIONS = {"--nnodes", "--nproc_per_node", "--rdzv-backend", "--rdzv-endpoint", "--rdzv-id", "--signals-to-handle"}


def test_it_uses_only_options_that_the_oldest_torchrun_has_and_gives_the_ranks_time(tmp_path):
    for name, body in {"scontrol": "echo 127.0.0.1", "srun": 'echo "$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_NODELIST": "a", "SLURM_NNODES": "1"}
    said = execute(["bash", ROOT / "examples/slurm.sh", "sft.py"], env=env | {"SLURM_JOB_ID": "7"}).stdout
    assert re.fullmatch(r"570 torchrun .* sft.py\n", said)
    assert set(re.findall(r" (--\S+)", said)) <= OLD_OPTIONS
