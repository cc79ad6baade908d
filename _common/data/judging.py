"""Whether a chain of thought ended in the right value.

A value is read as a person would read it. With `paper`, the cruder rules of ReFT's code hold.
"""

import math
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from .examples import Example
from .layouts import COT_MARKER
from .programs import run_program
from .scores import Prediction

_NUMBER = re.compile(r"[-+]?((\d{1,3}(,\d{3})+|\d+)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_FRACTION = re.compile(r"(?P<sign>[-+]?)((?P<whole>\d+) +(?=\d+ */))?(?P<above>[^/]+)/(?P<below>[^/]+)")
_LATEX_FRACTION = re.compile(r" *\\[dt]?frac *(?:\{([^{}]*)\}|(\d)) *(?:\{([^{}]*)\}|(\d))")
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


def _same_number(found: str, reference: str, paper: bool) -> bool:
    ours = parse_number(found, paper)
    theirs = parse_number(reference, paper)
    if ours is None or theirs is None:
        return False
    if paper:
        return abs(ours - theirs) <= 0.01 + 1e-9
    float_error = 1e-12 * (abs(theirs) or 1)  # A program's 0.1 + 0.2 is 0.3.
    return abs(ours - theirs) <= float_error or _is_rounded(found, theirs) or _is_rounded(reference, ours)


def _choice(text: str, paper: bool) -> str:
    if not paper:
        text = re.sub(r"^[(\[]?(\w+)[)\]]\.?$", r"\1", _bare(text))  # (B), [B] or B), but not the interval (1, 2]
    text = re.sub("['\"]", "", text)
    return text.strip().removesuffix(".").lower()


def same_value(found: str, reference: str, as_number: bool, paper: bool = False) -> bool:
    if as_number:
        return _same_number(found, reference, paper)
    return _choice(found, paper) == _choice(reference, paper)


def checks_value(example: Example, args: Any) -> bool:
    """Whether the example is judged by its value. `args` needs `answer`, `program_seconds` and `paper_scoring`."""
    if args.answer is None:
        return "value" in example.row
    return args.answer in ("number", "choice", "python")


def _value_of(text: str, args: Any) -> str | None:
    if args.answer == "python":
        return run_program(text, args.program_seconds)
    ending = text.rpartition(COT_MARKER.strip())[2]
    if not args.paper_scoring:
        ending = _unboxed(ending)
    return ending.strip()


def _is_right(found: str | None, references: Sequence[str], args: Any) -> bool:
    if found is None:
        return False
    for reference in references:
        as_number = args.answer != "choice" and parse_number(reference, args.paper_scoring) is not None
        if same_value(found, reference, as_number, args.paper_scoring):
            return True
    return False


def judge(prediction: Prediction, example: Example, args: Any) -> Prediction:
    """Where the answer is a value, `accuracy` says whether the reasoning ended in the right one."""
    if not checks_value(example, args) or not example.references:
        return prediction
    found = _value_of(prediction.shown["prediction"], args)
    right = _is_right(found, example.references, args)
    scores = {"accuracy": 100.0 * right, "length": prediction.scores["length"]}  # ROUGE says nothing of a value.
    return Prediction(prediction.place, prediction.shown | {"value": found}, scores)


def judge_all(predictions: Sequence[Prediction], examples: Sequence[Example], args: Any) -> list[Prediction]:
    """`judge` for each pair. Programs run side by side."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return list(pool.map(partial(judge, args=args), predictions, examples))
