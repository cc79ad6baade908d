"""Values are read as a person would read them, or with --paper-scoring as ReFT's code does."""

import random
from fractions import Fraction
from types import SimpleNamespace

import pytest

import common
from _common.evaluation.final_answers import judge, judge_all, parse_number, same_value

MARKER = "\nTherefore, the answer is: "


def flags(answer=None, paper=False):
    return SimpleNamespace(answer=answer, program_seconds=60, paper_scoring=paper)


def pair(text, value, place=0):
    example = common.Example([1], [], references=[value], row={"value": value})
    return common.Prediction(place, {"prediction": text}, {"length": 1, "rougeL": 50}), example


@pytest.mark.parametrize(
    ("text", "value", "answer", "right", "in_papers"),
    [
        (f"So.{MARKER}1,000", "1000", None, True, True),
        (f"{MARKER}1{MARKER}-$2.50.", "-2.5", None, True, True),
        (f"{MARKER}14.01", "14.0", "number", False, True),
        (f"{MARKER}14.02", "14.0", "number", False, False),
        (f"{MARKER}1,5", "15", None, False, False),
        ("I make it 18 or so", "18", None, False, False),
        ("18", "18", None, True, True),
        ("nan", "18", None, False, False),
        (f"{MARKER}'B'", "b", None, True, True),
        (f"{MARKER}c", "b", "choice", False, False),
        ("def solution():\n    return 18", "18", None, False, False),
        ("def solution():\n    return 18", "18", "python", True, True),
        ("def solution():\n    return 'A'", "a", "python", True, True),
        ("def solution():\n    return 0.1 + 0.2", "0.3", "python", True, True),
        (r"\boxed{4}", "4", None, True, False),
        (r"Not \boxed{3}, so it is $\boxed{\frac{1}{2}}$.", "0.5", None, True, False),
        (r"Not \boxed{4} but \boxed{3}", "4", None, False, False),
        (r"It is \boxed{4", "4", None, False, False),
        (r"So \boxed{\text{(B)}}", "B", None, True, False),
        ("0.5", "1/2", None, True, False),
        ("(B)", "B", None, True, False),
        ("0.009", "0.001", None, False, True),
    ],
)
def test_judging(text, value, answer, right, in_papers):
    assert judge(*pair(text, value), flags(answer)).scores == {"accuracy": 100 * right, "length": 1}
    assert judge(*pair(text, value), flags(answer, paper=True)).scores["accuracy"] == 100 * in_papers


NUMBERS = {
    r"\boxed{4}": 4,
    "**4**.": 4,
    "**4.**": 4,
    r"\(-4\)": -4,
    r"\$1{,}200": 1200,
    r"1,\!200": 1200,
    "50%": 50,
    r"90^\circ": 90,
    "1/2": 0.5,
    "−3 / 4": -0.75,
    "-1 1/2": -1.5,
    r"2\frac{1}{4}": 2.25,
    r"-\dfrac12": -0.5,
    r"\frac{-1}{2}": -0.5,
    "1e-3": 0.001,
    **dict.fromkeys(["", "1/0", "1/2/2024", "1 2", "3 or 4", "1e999", "2*3", r"\frac{x}{2}", "(1, 2)", "-"]),
}


@pytest.mark.parametrize("text", NUMBERS)
def test_numbers(text):
    assert parse_number(text) == NUMBERS[text]


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("0.33", "1/3", True),
        ("3.14", "3.14159", True),
        ("0.13", "0.125", True),
        ("0.3", "1/3", False),
        ("0.66", "2/3", False),
        ("0.00", "0.001", False),
        ("0.01", "0.009", False),
        ("3", "3.004", False),
        ("1.25e-5", "0", False),
        ("1/200.25", "0.001", False),
        ("1e-19", "2e-19", False),
        ("10000000001", "10000000000", False),
        ("-5", "5", False),
    ],
)
def test_a_number_may_be_rounded_but_not_wrong(one, other, same):
    assert same_value(one, other, True) == same_value(other, one, True) == same


def test_choices():
    for text in ("(B)", "B)", "[b]", "**B**", "(B).", "“B”", r"$\mathbf{B}$"):
        assert same_value(text, "B", False) and not same_value(text, "C", False)
    assert not same_value("(A) or (B)", "B", False)
    assert not same_value("(1, 2]", "[1, 2)", False)
    assert not same_value("*", "", False)


def test_any_fraction_equals_its_decimal_and_not_its_neighbour():
    rng = random.Random(0)
    for _ in range(300):
        above, below = rng.randint(-999, 999), rng.randint(1, 99)
        text = rng.choice([f"{above}/{below}", rf"\boxed{{\frac{{{above}}}{{{below}}}}}"])
        assert same_value(text, str(float(Fraction(above, below))), True)
        assert not same_value(text, f"{above + 1}/{below}", True)


def test_any_text_gets_a_verdict_and_is_its_own_choice():
    rng = random.Random(0)
    pieces = [r"\boxed{", r"\frac", "{", "}", "1", "0", "/", ".", ",", "-", " ", "e", "$", "%", "9" * 400, "٣", "²"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randint(0, 7)))
        assert same_value(text, text, True) == (parse_number(text) is not None)
        assert same_value(text, text, False)


def test_all_are_judged_in_order_though_one_exits():
    programs = ["def solution(): return 1", "exit()", "def solution(): return 2"]
    predictions, examples = zip(*(pair(text, "1", place) for place, text in enumerate(programs)), strict=True)
    judged = judge_all(predictions, examples, flags("python"))
    assert [(p.place, p.shown["value"], p.scores["accuracy"]) for p in judged] == [
        (0, "1.0", 100),
        (1, None, 0),
        (2, "2.0", 0),
    ]
