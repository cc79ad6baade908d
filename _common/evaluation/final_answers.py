"""Whether a chain of thought or a program ended in the right value.

A value is read as a person would read it. With `paper`, the simpler rules of ReFT's code apply.
"""

import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from ..data.batch import Example
from ..data.layouts import COT_MARKER
from ..distributed import warn_once
from ..types import Scores
from .metrics import Prediction, without_reasoning

_NUMBER = re.compile(r"[-+]?((\d{1,3}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_FRACTION = re.compile(r"(?P<sign>[-+]?)((?P<whole>\d+) +(?=\d+ */))?(?P<above>[^/]+)/(?P<below>[^/]+)")
_LATEX_FRACTION = re.compile(r" ?\\[dt]?frac *(?:\{([^{}]*)\}|(\d)) *(?:\{([^{}]*)\}|(\d))")
_ANNOUNCEMENT = re.compile(r"(?i)\banswer(?: is\b|\W{0,3}:)[:*\s]*|####[ \t]*(?=\S{1,100}$|\W?\d)")
_IN_PROSE = re.compile(r"(?:(?<![\w)])[-−])?[$€£¥₹]?(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<!\w)\.\d+)(?:/\d+)?")
_LONGEST_NUMBER = 200  # characters. The patterns here take quadratic time.
_LATEX_STYLE = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_LATEX_NOISE = re.compile(r"\\left\b|\\right\b|\\[!,;()\[\]]|\\?\$")  # sizes, spaces, and the marks around maths


def _unboxed(text: str) -> str:
    r"""What the last \boxed{} holds, or else the whole text."""
    _, box, rest = text.rpartition("\\boxed{")
    if not box:
        return text
    depth = 1
    for place, character in enumerate(rest):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:place]
    return text


def _bare(text: str) -> str:
    """A value without what LaTeX, Markdown or a sentence puts around it."""
    text = _unboxed(text)
    text = _LATEX_STYLE.sub(r"\1", text)
    text = _LATEX_NOISE.sub("", text)
    text = text.replace("{,}", ",").strip().removesuffix(".")
    return text.strip("*`'\"“”‘’ \n") or text


def _plain_number(text: str) -> float | None:
    text = re.sub(r"[$€£¥₹]\s*", "", text)
    text = text.strip().replace("−", "-").removesuffix(".")
    if not _NUMBER.fullmatch(text):
        return None
    return float(text.replace(",", ""))


def _fraction(text: str) -> float | None:
    r"""Such as 1/2, -1 1/2 or \frac{1}{2}."""
    text = _LATEX_FRACTION.sub(r" \1\2/\3\4", text)
    parts = _FRACTION.fullmatch(text.strip().replace("−", "-"))
    if not parts:
        return None
    above = _plain_number(parts["above"])
    below = _plain_number(parts["below"])
    if above is None or not below:
        return None
    size = float(parts["whole"] or 0) + above / below
    return -size if parts["sign"] == "-" else size


def parse_number(text: str, paper: bool = False) -> float | None:
    """A lone number or fraction, which may be boxed, and carry a sign, thousands commas, a currency mark or a %."""
    if len(text) > _LONGEST_NUMBER:
        return None
    if paper:
        return _plain_number(text)
    text = re.sub(r"(\\?%|°|\^\{?\\circ\}?)$", "", _bare(text))
    number = _plain_number(text)
    if number is None:
        number = _fraction(text)
    if number is None or not math.isfinite(number):
        return None
    return number


def _is_rounded(text: str, number: float) -> bool:
    """Whether `text` is the number rounded, to two decimals or more and two significant digits or more."""
    written = re.search(r"([\d,]*)\.(\d{2,})\D*$", _bare(text))
    value = parse_number(text)
    if not written or value is None or "/" in text or "frac" in text:
        return False
    whole, decimals = written.groups()
    significant = (whole + decimals).lstrip("0")
    half_a_digit = 0.5 * 10.0 ** -len(decimals)
    return len(significant) >= 2 and abs(value - number) <= half_a_digit * (1 + 1e-9)


def _choice(text: str, paper: bool) -> str:
    if not paper:
        text = re.sub(r"^[(\[]?(\w+)[)\]]\.?$", r"\1", _bare(text))  # (B), [B] or B), but not the interval (1, 2]
    text = re.sub("['\"]", "", text)
    return text.strip().removesuffix(".").lower()


def same_value(found: str, reference: str, as_number: bool, paper: bool = False) -> bool:
    if not as_number:
        return _choice(found, paper) == _choice(reference, paper)
    ours = parse_number(found, paper)
    theirs = parse_number(reference, paper)
    if ours is None or theirs is None:
        return False
    if paper:
        return abs(ours - theirs) <= 0.01 + 1e-9
    float_error = 1e-12 * (abs(theirs) or 1)  # A program's 0.1 + 0.2 is 0.3.
    return abs(ours - theirs) <= float_error or _is_rounded(found, theirs) or _is_rounded(reference, ours)


def checks_value(example: Example, args: Any) -> bool:
    """Whether the example is evaluated by its value. `args` needs `answer`, `program_seconds` and `paper_scoring`."""
    if args.answer is None:
        return "value" in example.row
    return args.answer in ("number", "choice", "python")


def final_value(text: str, as_number: bool) -> str | None:
    r"""The last \boxed{}; or what follows the last "the answer is" or ####; or else the last number."""
    text = without_reasoning(text).strip()
    announced = list(_ANNOUNCEMENT.finditer(text))
    ending = text[announced[-1].end() :] if announced else text
    stated, *rest = re.split(r"(?<=[.!?]) (?=[A-Z])|\n", ending, maxsplit=1) if announced else [ending]
    if "\\boxed{" in ending or ("\\boxed{" in text and not _IN_PROSE.search(stated)):
        stated, rest = _unboxed(text), []
    if not as_number or parse_number(stated) is not None:
        return None if stated == text and "\n" in text else stated.strip() or None
    # "The answer is 3 + 15 = 18 eggs, for 2 days" has its value, but "Answer: She has 3 eggs. She buys 15..." goes on.
    goes_on = _numbers_in("".join(rest)) and ("=" in stated or not _IN_PROSE.match(stated))
    numbers = _numbers_in(stated.rpartition("=")[2]) if stated != text and not goes_on else []
    return next(chain(numbers, reversed(_numbers_in(text))), None)


def _numbers_in(text: str) -> list[str]:
    return _IN_PROSE.findall(_LATEX_FRACTION.sub(r" \1\2/\3\4", text.replace("{,}", ",")))


def judge(prediction: Prediction, example: Example, args: Any) -> Prediction:
    """Where the answer is a value, `accuracy` says whether the reasoning ended in the right one."""
    if not checks_value(example, args) or not example.references:
        return prediction
    text, paper = prediction.shown["prediction"], args.paper_scoring
    scores: Scores = {name: prediction.scores[name] for name in ("length", "hit_limit") if name in prediction.scores}
    if args.answer != "python" and ("is_program" in example.row or "def solution(" in text):
        warn_once("the answers are programs, which only --answer python runs, so they get no accuracy")
        return Prediction(prediction.place, prediction.shown | {"not_run": True}, scores)

    numeric = {
        given: args.answer != "choice" and parse_number(given, paper) is not None for given in example.references
    }
    if args.answer == "python":
        found = run_program(without_reasoning(text), args.program_seconds)
    elif paper:
        found = text.rpartition(COT_MARKER.strip())[2].strip()
    else:
        found = final_value(text, all(numeric.values()))
    right = found is not None and any(same_value(found, given, numeric[given], paper) for given in numeric)
    scores |= {"accuracy": 100.0 * right, "no_value": int(found is None)}  # ROUGE says nothing of a value.
    return Prediction(prediction.place, prediction.shown | {"value": found}, scores)


def judge_all(predictions: Sequence[Prediction], examples: Sequence[Example], args: Any) -> list[Prediction]:
    """`judge` for each pair. Programs run in parallel."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(partial(judge, args=args), predictions, examples))


# --- Programs ---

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
    environment = {}  # so that the program can't read API keys from it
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
