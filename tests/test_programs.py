"""Programs that a model wrote: their values, their limits and their end."""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from helpers import ROOT

from _common.evaluation.final_answers import run_program


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (
            "import fractions as f\n\ndef half(x):\n    return f.Fraction(x, 2)\n\ndef solution(): return half(3)",
            "1.5",
        ),
        ("def solution():\n    print('noise')\n    return math.sqrt(16)", "4.0"),
        ("def solution():\n    return sympy.Rational(1, 4)", "0.25"),
        ("import sys\ndef solution():\n    sys.exit()\n    return 1", "1.0"),
        ("def solution():\n    exit()", None),
        ("def solution():\n    return 1 / 0", None),
        ("def solution(:", None),
        ("def solution():\n    return len([0] * 10**9)", None),
        ("def solution():\n    print('x' * 10**7)\n    return 1", None),
        ("def solution():\n    return input()", None),
        ("import os\ndef solution():\n    return 'HF_HUB_OFFLINE' in os.environ", "0.0"),
    ],
)
def test_programs(program, expected):
    assert run_program(program, 60) == expected


@pytest.mark.parametrize("body", ["while True: pass", "import time; time.sleep(600)"])
def test_a_program_that_never_ends_is_ended(tmp_path, body):
    program = f"import os\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n{body}"
    assert run_program(program, 1.5) is None
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_limit_beyond_the_systems_is_no_limit():
    assert run_program("def solution(): return 1", 1e30) == "1.0"


def test_a_sleeping_program_and_its_child_end_with_a_killed_parent(tmp_path):
    """Both hold a named pipe open, so its end of file shows that both have gone."""
    os.mkfifo(tmp_path / "pipe")
    program = f"""
import os, time
pipe = open({str(tmp_path / "pipe")!r}, "w")
if os.fork():
    print(os.getpgid(0), file=pipe, flush=True)
time.sleep(600)
"""
    code = f"from _common.evaluation.final_answers import run_program; run_program({program!r}, 600)"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=environment) as parent:
        with open(tmp_path / "pipe") as pipe:
            group = int(pipe.readline())
            parent.kill()
            ended = select.select([pipe], [], [], 60)[0]
        if not ended:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
    assert ended
