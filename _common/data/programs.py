"""Running a program that a model wrote, to learn what its solution() returns."""

import math
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

# The program has one namespace, so solution() sees its imports and functions. It writes its value to a file,
# since it may print anything.
_RUNNER = """
import contextlib, math, os, resource, signal, sys, threading

def end_with_parent(lifeline):
    os.read(lifeline, 1)  # Nothing is ever sent, so this returns only when the parent has gone.
    os.killpg(0, signal.SIGKILL)

threading.Thread(target=end_with_parent, args=[os.dup(0)], daemon=True).start()
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

source = open("program.py", encoding="utf-8").read()
names = {"math": math, "__name__": "program"}
if "sympy" in source:  # It takes a second to import.
    names["sympy"] = __import__("sympy")

limits = {resource.RLIMIT_AS: 2**30, resource.RLIMIT_FSIZE: 2**20, resource.RLIMIT_CPU: int(sys.argv[1])}
for kind, limit in limits.items():
    resource.setrlimit(kind, (limit, limit))

sys.exit = lambda *_: None  # A program may end by calling it, and solution() is still to run.
exec(source, names)
value = names["solution"]()
with contextlib.suppress(TypeError, ValueError):
    value = float(value)  # a Fraction, or one of sympy's numbers
with open("value", "w", encoding="utf-8") as file:
    file.write(str(value))
"""


def run_program(source: str, seconds: float) -> str | None:
    """What the program's solution() returns, or None if it fails or passes a limit: time, 1 GiB, 1 MiB a file.

    This is NO SANDBOX. The limits stop accidents; the program can still read, write and connect wherever you can.
    """
    seconds = min(seconds, 1e9)  # The system's limits take no more.
    command = [sys.executable, "-I", "-c", _RUNNER, str(math.ceil(seconds) + 1)]
    environment = {}  # so that it sees no one's keys
    if "LD_LIBRARY_PATH" in os.environ:
        environment["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as output:
        Path(folder, "program.py").write_text(source, "utf-8", "replace")
        with subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,  # the runner's lifeline
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
        value = Path(folder, "value")
        if process.returncode != 0 or not value.is_file():
            return None
        return value.read_text("utf-8", "replace")[:1000]
