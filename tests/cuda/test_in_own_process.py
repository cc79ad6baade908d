"""How a plain `pytest` reaches the quick ones among the CUDA tests."""

import subprocess
import sys
from pathlib import Path

import pytest

NO_COMPILER = 77


def test_the_quick_cuda_tests_pass():
    command = [sys.executable, Path(__file__).parent, "--quick", "-q", "-n", "0"]
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if ended.returncode == NO_COMPILER:
        pytest.skip(ended.stdout.splitlines()[-1])
    assert ended.returncode == 0, ended.stdout[-20_000:]
