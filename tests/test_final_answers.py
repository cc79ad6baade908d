"""Values are read as a person would read them, or with --paper-scoring as ReFT's code does. Programs are run."""

import os
import random
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from fractions import Fraction
from types import SimpleNamespace

import pytest
from helpers import ROOT

import common
from _common.evaluation.final_answers import judge, judge_all, parse_number, run_program, same_value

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
        ("I make it 18 or so", "18", None, True, False),
        ("18", "18", None, True, True),
        ("nan", "18", None, False, False),
        (f"{MARKER}'B'", "b", None, True, True),
        (f"{MARKER}c", "b", "choice", False, False),
        ("def solution():\n    return 18", "18", "python", True, True),
        ("def solution():\n    return 'A'", "a", "python", True, True),
        ("def solution():\n    return 0.1 + 0.2", "0.3", "python", True, True),
        (r"\boxed{4}", "4", None, True, False),
        (r"Not \boxed{3}, so it is $\boxed{\frac{1}{2}}$.", "0.5", None, True, False),
        (r"Not \boxed{4} but \boxed{3}", "4", None, False, False),
        (r"It is \boxed{4", "4", None, True, False),
        (r"So \boxed{\text{(B)}}", "B", None, True, False),
        ("0.5", "1/2", None, True, False),
        ("(B)", "B", None, True, False),
        ("0.009", "0.001", None, False, True),
    ],
)
def test_judging(text, value, answer, right, in_papers):
    assert judge(*pair(text, value), flags(answer)).scores["accuracy"] == 100 * right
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


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\n#### 18", "18"),
        ("The answer is 18.", "18"),
        ("<think>The answer is 20.</think>18", "18"),
        ("#### Step 1\nThere are 9 eggs.\n#### Step 2\nShe makes $18 a day.", "18"),
        ("So she makes **$1,234.50** in all.", "1234.5"),
        (r"In all \$1{,}200.", "1200"),
        ("The answer is 18 eggs for 2 days. Check: 9 * 2.", "18"),
        ("The answer is 3 + 15 = 18 eggs, for 2 days.", "18"),
        ("**Final Answer:**\n\n18\n\nIt took 3 steps.", "18"),
        ("Answer: She has 16 eggs. She sells 9 of them, so she makes $18.", "18"),
        ("Answer: 16 - 7 = 9 eggs.\n9 * 2 = 18 dollars.", "18"),
        (r"So $\boxed{18 \text{ dollars}}$ on each of 7 days.", "18"),
        (r"That leaves \frac{1}{2} of it.", "0.5"),
        ("It fell to -5 degrees.", "-5"),
        ("Read pages 10-12.", "12"),
        ("It is not A.\nThe answer is (B). It has 3 sides.", "B"),
    ],
)
def test_a_value_is_read_as_a_person_would(text, value):
    assert judge(*pair(text, value), flags()).scores == {"accuracy": 100, "no_value": 0, "length": 1}


@pytest.mark.parametrize(
    ("text", "value"), [("I don't know.", "18"), ("", "18"), ("<think>It is 18", "18"), ("Let me see.\nHmm.", "B")]
)
def test_an_answer_with_no_value_is_wrong_and_counted(text, value):
    assert judge(*pair(text, value), flags()).scores == {"accuracy": 0, "no_value": 1, "length": 1}


@pytest.mark.parametrize("piece", ["0", "#", " ", "1,", "1 ", "answer", r"\boxed{", r"\frac{", r"\text{", "."])
def test_reading_a_value_takes_linear_time(piece):
    start = time.process_time()
    for value in ("18", "B"):
        assert judge(*pair(f"a {piece * 100_000} x y", value), flags()).scores["accuracy"] == 0
    assert time.process_time() - start < 1


PROGRAM = "def solution():\n    return 18"


def test_programs_that_are_not_run_give_no_accuracy():
    prediction, example = pair("18", "18")
    example.row["is_program"] = True
    assert judge(prediction, example, flags()).scores == {"length": 1}
    assert common.mean_scores([judge(*pair(text, "18"), flags()) for text in (PROGRAM, PROGRAM, "18")]) == {"length": 1}


def test_a_stray_program_among_other_answers_is_wrong():
    means = common.mean_scores([judge(*pair(text, "18"), flags()) for text in (PROGRAM, "18", "18", "18")])
    assert (means["accuracy"], means["no_value"]) == (75, 0.25)


# --- Running programs ---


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


@pytest.mark.slow
@pytest.mark.parametrize("body", ["while True: pass", "import time; time.sleep(600)"])
def test_a_program_that_never_ends_is_ended(tmp_path, body):
    program = f"import os\nopen({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid()))\n{body}"
    assert run_program(program, 1.5) is None
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_a_limit_beyond_the_systems_is_no_limit():
    assert run_program("def solution(): return 1", 1e30) == "1.0"


@pytest.mark.slow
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
