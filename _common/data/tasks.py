"""What kind of task a file is, by its references. That decides how all its answers are judged, and by which metric."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from ..types import Row
from .batch import Example
from .chat_template import END_THINK, THINK
from .layouts import COT_MARKER

# "value" is a final number, letter or word, which we read ourselves. "maths" has LaTeX too, for math-verify.
Kind = Literal["", "document", "text", "short", "json", "value", "maths"]

NUMBER = r"[-+−]?[$€£¥₹]?(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?(?:/\d+)?"
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"


@dataclass(frozen=True)
class Task:
    kind: Kind = ""  # none without references
    classes: frozenset[str] = frozenset()  # if the answers are a few that recur

    @property
    def metric(self) -> str:
        return {"": "loss", "document": "loss", "text": "rougeL"}.get(self.kind, "accuracy")

    def __str__(self) -> str:
        kinds = {
            "": "no references",
            "document": "plain text",
            "text": "free text",
            "short": "short answers",
            "json": "JSON",
        }
        kinds |= {"value": "final values", "maths": "final values in LaTeX"}
        return f"{len(self.classes):,} classes" if self.classes else kinds[self.kind]


def words(text: str) -> list[str]:
    """Split at spaces; but Chinese, Japanese, Thai and their like, which have none, by character."""
    return re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", text)


def normalise(text: str) -> str:
    """One case, single spaces, and no punctuation, in any script. What a number or a formula needs stays."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("−", "-").strip()
    bare = re.sub(r"(?<=\d),(?=\d{3}(?!\d))|(?<=[^\W\d])-(?=[^\W\d])|^\*+(?=\w)|\*+(?=\W*$)", "", text)
    brackets = r"[()\[\]{}]|!(?==)" if re.search(r"[+*/=^<>]", bare) else r"[(\[](?=-?\d)|(?<=\d)[)\]]"
    bare = re.sub(rf"(\d\W(?=\d)|(?<![\w.])\.\d|{brackets}|[-#%&*/@\\])|\W", _unless_punctuation, bare)
    return " ".join((bare.strip() or text).split())  # The answers ? and ! are not the same.


def _unless_punctuation(found: re.Match[str]) -> str:
    return found[0] if found[1] or not unicodedata.category(found[0]).startswith("P") else ""


def without_reasoning(text: str) -> str:
    """What follows the reasoning between <think> and </think>. If that never ends, there is no answer."""
    if END_THINK not in text and text.lstrip().startswith(THINK):
        return ""
    return text.rpartition(END_THINK)[2]


def last_box(text: str) -> str | None:
    r"""What the last \boxed{} holds."""
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for place, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:place]
    return None


def stated_value(reference: str) -> str | None:
    """The value that a worked solution ends in."""
    ending = re.search(rf"(?:####|{COT_MARKER.strip()})([^\n#]{{1,100}})$", reference.rstrip()[-200:])
    return ending[1].strip() if ending else last_box(reference)


def as_json(text: str) -> Row | list[Any] | None:
    """An object or an array, which may stand in Markdown's fence."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text.strip().removeprefix("```json").strip("`"))
        if isinstance(value, dict | list):
            return value
    return None


def task_of(examples: Sequence[Example], args: Any, trained: Task | None = None) -> Task:
    """A few dev rows can't show that they are classes, so they may take the task that is `trained`."""
    if examples and all("text" in example.row for example in examples):
        return Task("document")
    examples = [example for example in examples if example.references]
    answers = [without_reasoning(example.references[0]).strip() for example in examples]
    if not answers:
        return Task()

    def share(test: Callable[[str], Any]) -> float:
        return sum(map(bool, map(test, answers))) / len(answers)

    values = [e.row.get("value") or stated_value(answer) for e, answer in zip(examples, answers, strict=True)]
    rule = getattr(args, "answer", None)
    if rule != "text" and (rule or sum(map(bool, values)) > len(values) / 2):
        golds = [value or answer for value, answer in zip(values, answers, strict=True) if value or rule]
        is_plain = all(re.fullmatch(rf"{NUMBER}%?|[^\d\\^=+]*", gold) for gold in golds)
        return Task("value" if is_plain or args.paper_scoring or rule in ("choice", "python") else "maths")

    classes = frozenset(answers)
    rows = len({(example.text, answer) for example, answer in zip(examples, answers, strict=True)})
    if trained and trained.classes and share(trained.classes.__contains__) >= 0.9:
        return Task(trained.kind, trained.classes | classes)
    if not args.labels and not 1 < len(classes) <= rows / 3:
        classes = frozenset()
    if not rule and share(lambda answer: re.fullmatch(rf"{NUMBER}|[A-J]|(?=.*\\[a-z]).{{1,100}}", answer)) >= 0.9:
        return Task("maths" if share(lambda answer: "\\" in answer) else "value", classes)
    if not rule and share(lambda answer: as_json(answer) is not None) >= 0.9:
        return Task("json", classes)
    return Task("short" if rule or classes or share(lambda answer: len(words(answer)) <= 3) >= 0.9 else "text", classes)
