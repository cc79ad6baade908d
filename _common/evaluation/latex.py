"""Whether two answers in LaTeX are equal, by math-verify.

It runs in a process of its own, since its time-outs are signals, which can't stop Python in the middle of 9^9^9. Only
its LaTeX grammar is used: its other parser hands text to eval.
"""

import json
import select
import subprocess
import sys
from functools import cache, lru_cache

from ..errors import Mistake

_SECONDS = 10
_JUDGE = """
import json, logging, resource, sys
sys.path[:] = sys.argv[1:]
from math_verify import LatexExtractionConfig, parse, verify

logging.disable()
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
print(flush=True)
for line in sys.stdin:
    reference, found = (parse("\\\\boxed{" + text + "}", [LatexExtractionConfig()]) for text in json.loads(line))
    print(verify(reference, found), flush=True)
"""


@cache
def _judge() -> subprocess.Popen[bytes]:
    """It ends when its input does. A session of its own keeps Ctrl-C from it."""
    command = [sys.executable, "-I", "-c", _JUDGE, *sys.path]
    process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    if not process.stdout or not process.stdout.readline():
        raise Mistake("math-verify, which judges LaTeX, doesn't start: pip install math-verify")
    return process


@lru_cache(2**16)
def same_latex(found: str, reference: str) -> bool:
    """An answer that can't be judged in time is wrong."""
    process = _judge()
    assert process.stdin and process.stdout
    process.stdin.write(json.dumps([reference[:2000], found[:2000]]).encode() + b"\n")
    verdict = process.stdout.readline() if select.select([process.stdout], [], [], _SECONDS)[0] else b""
    if not verdict:
        process.kill()
        process.communicate()
        _judge.cache_clear()
    return verdict == b"True\n"
