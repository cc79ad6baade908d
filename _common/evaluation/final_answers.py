"""Whether a chain of thought or a program ended in the right value.

A plain number or letter is read here, as a person would read it, and LaTeX by latex.py. With `paper`, the simpler
rules of ReFT's code apply.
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
from ..data.tasks import NUMBER, last_box, normalise, stated_value, without_reasoning
from ..distributed import warn_once
from ..types import Scores
from .latex import same_latex
from .metrics import Prediction

_ANNOUNCEMENT = re.compile(r"(?i)\banswer(?: is\b|\W{0,3}:)[:*\s]*|####[ \t]*(?=\S{1,100}$|\W?\d)")
# A number in prose, with the rest of any expression that it is a part of: 6\sqrt{3}, 2^10, ±17, 3x, 8 or 9.
_IN_PROSE = re.compile(
    r"(?:\\pm *|± *|sqrt\W?|√\W?)?(?:(?<![\w)])[-−])?[$€£¥₹]?"
    r"(?<![\^\d])(?<!\^\{)(?:\d+(?:,\d{3})*(?:\.\d+)?|(?<!\w)\.\d+)"
    r"(?:(?: \d+)?/\d+| *(?:\\(?:sqrt|times|cdot)|[\^√×+]|\bor\b) *\{?-?\d+\}?| *\\pi|π|[xy]\b)*"
)
_LETTER = re.compile(r"\W*(?:option |choice )?\W*([A-Z](?=\W|$)|[a-z](?=[^\w ]|$))(?!\W*\b(?:or|and) \W*[A-Z]\b)")
_MIXED = re.compile(r"(?<=\d)(?=\\[dt]?frac)")  # between a whole number and its fraction
_LONGEST_NUMBER = 200  # characters. The patterns here take quadratic time.


def _plain(text: str) -> str:
    r"""Without the LaTeX that only decorates a plain value: \text{}, \$, {,}, a degree, and \frac of whole numbers."""
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r"\1", text.replace("{,}", ","))
    text = re.sub(r"\\[dt]?frac *(?:\{(-?\d+)\}|(\d)) *(?:\{(\d+)\}|(\d))", r"\1\2/\3\4", _MIXED.sub(" ", text))
    return re.sub(r"\\[!,;()\[\]]|\\(?=[$% ])|\^\{?\\circ\}?|°", "", text)


def parse_number(text: str, paper: bool = False) -> float | None:
    """A lone number or fraction, which may be boxed, and carry a sign, thousands commas, a currency mark or a %."""
    if len(text) > _LONGEST_NUMBER:
        return None
    if not paper:
        text = _plain(last_box(text) or text).strip().removesuffix(".").strip("$*`'\"“”‘’ \n").removesuffix("%")
    text = re.sub(r"[$€£¥₹]\s*", "", text).strip().replace("−", "-").replace(" / ", "/").removesuffix(".")
    if mixed := re.fullmatch(r"(-?)(\d+) (\d+)/(\d+)", text):
        text = f"{mixed[1]}{int(mixed[2]) * int(mixed[4]) + int(mixed[3])}/{mixed[4]}"
    if not re.fullmatch(NUMBER, text) or (paper and "/" in text):
        return None
    above, _, below = text.replace(",", "").partition("/")
    number = float(above) / float(below or 1) if float(below or 1) else math.inf
    return number if math.isfinite(number) else None


def _is_rounded(text: str, number: float) -> bool:
    """Whether `text` is the number rounded, to two decimals or more and two significant digits or more."""
    written = re.search(r"([\d,]*)\.(\d{2,})\D*$", text)
    value = parse_number(text)
    if not written or value is None or "/" in text:
        return False
    whole, decimals = written.groups()
    significant = (whole + decimals).lstrip("0")
    half_a_digit = 0.5 * 10.0 ** -len(decimals)
    return len(significant) >= 2 and abs(value - number) <= half_a_digit * (1 + 1e-9)


def same_value(found: str, reference: str, as_number: bool, paper: bool = False) -> bool:
    if not as_number and paper:
        return len({re.sub("['\"]", "", text).strip().removesuffix(".").lower() for text in (found, reference)}) == 1
    if not as_number:
        return normalise(_plain(found).strip("$`")) == normalise(_plain(reference).strip("$`"))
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
        return example.kind in ("value", "maths") if example.kind else "value" in example.row
    return args.answer != "text"


def final_value(text: str, like: str) -> str | None:
    r"""The last \boxed{}; or what follows the last "the answer is" or ####; or else the last number.

    `like` is the reference, which says whether a number is sought, a letter, or anything.
    """
    text = without_reasoning(text).strip()
    as_number, as_letter = parse_number(like) is not None, re.fullmatch(r"\(?[A-Za-z]\)?", like)
    announced = list(_ANNOUNCEMENT.finditer(text))
    ending = text[announced[-1].end() :] if announced else text
    stated, *rest = re.split(r"(?<=[.!?]) (?=[A-Z])|\n", ending, maxsplit=1) if announced else [ending]
    is_stated = announced and (_LETTER.match if as_letter else _IN_PROSE.search)(_plain(stated))
    if (box := last_box(ending if is_stated else text)) is not None:
        with_unit = re.fullmatch(
            r"(?:[a-z] *= *)?(\S+?)(?: +[A-Za-z]{2}[A-Za-z ]*(?:\^\d)?)?", _plain(box).strip()[:200]
        )
        if as_number:  # No number is picked out of an expression.
            return with_unit[1] if with_unit and parse_number(with_unit[1]) is not None else box
        stated, rest = box, []
    letter = _LETTER.match(_plain(stated)[:200]) if as_letter else None
    if letter and (stated != text or not re.match(r"\w \w", text)):  # "A good one is..." states no letter.
        return letter[1]
    if not as_number or parse_number(stated) is not None:
        return None if stated == text and "\n" in text else stated.strip() or None
    # "The answer is 3 + 15 = 18 eggs, for 2 days" has its value, but "Answer: She has 3 eggs. She buys 15..." goes on.
    goes_on = _numbers_in("".join(rest)) and ("=" in stated or not _IN_PROSE.match(stated))
    numbers = _numbers_in(stated.rpartition("=")[2]) if stated != text and not goes_on else []
    return next(chain(numbers, reversed(_numbers_in(text))), None)


def _numbers_in(text: str) -> list[str]:
    return _IN_PROSE.findall(_plain(text))


def judge(prediction: Prediction, example: Example, args: Any) -> Prediction:
    """Where the answer is a value, `accuracy` says whether the reasoning ended in the right one."""
    if not checks_value(example, args) or not example.references:
        return prediction
    text, paper = prediction.shown["prediction"], args.paper_scoring
    scores: Scores = {name: prediction.scores[name] for name in ("length", "hit_limit") if name in prediction.scores}
    if args.answer != "python" and ("is_program" in example.row or "def solution(" in text):
        warn_once("the answers are programs, which only --answer python runs, so they get no accuracy")
        return Prediction(prediction.place, prediction.shown | {"not_run": True}, scores)

    golds = [stated_value(given) or without_reasoning(given).strip() for given in example.references]
    if args.answer == "python":
        found = run_program(without_reasoning(text), args.program_seconds)
    elif paper:
        found = text.rpartition(COT_MARKER.strip())[2].strip()
    else:
        found = final_value(text, like=golds[0])

    def is_right(found: str, gold: str) -> bool:
        as_number = args.answer != "choice" and parse_number(gold, paper) is not None
        if example.kind == "maths" and not (as_number and parse_number(found) is not None):
            return found == gold or same_latex(*(value.replace("$", "").rstrip(".") for value in (found, gold)))
        return same_value(found, gold, as_number, paper)

    right = found is not None and any(is_right(found, gold) for gold in golds)
    scores |= {"accuracy": 100.0 * right, "no_value": int(found is None)}  # ROUGE says nothing of a value.
    return Prediction(prediction.place, prediction.shown | {"value": found}, scores)


def judge_all(predictions: Sequence[Prediction], examples: Sequence[Example], args: Any) -> list[Prediction]:
    """`judge` for each pair. Programs run in parallel."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1) if args.answer == "python" else 1) as pool:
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
