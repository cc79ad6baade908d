"""Which of the columns that the model doesn't get look like a part of the task. Their content tells, not their name."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ..format_strings import parsed_cell
from ..types import Cell
from .batch import Example
from .layouts import ANY_ANSWER
from .messages import as_turns

_WORD = re.compile(r"[^\W\d]+")
_ANSWERED = re.compile(r"(?i)(\\boxed\{|\banswer( is\b|\W{0,3}:)|####).{0,100}\s*$")  # how a worked solution ends
_MEDIA_FILE = re.compile(r"(?i)(?!\w+://).*\.(jpe?g|png|webp|wav|mp3|flac|mp4)")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value.strip()


def _is_prose(text: str) -> bool:
    """Ids, links and numbers have no spaces, and dates are largely digits."""
    has_words = " " in text or "\n" in text or not text.isascii()
    return has_words and sum(map(str.isdigit, text)) < 0.3 * len(text) + (len(text) > 50) * len(text)


def _new_prose(cell: Any, asked: str, read: str) -> int:
    """Its characters, but for another answer, and for what the model gets anyway, as in a file of two layouts."""
    known = set(_WORD.findall(read.casefold()))
    texts = (text for text in _strings(cell) if _is_prose(text) and asked not in text and not _ANSWERED.search(text))
    return sum(len(text) for text in texts if not known.issuperset(_WORD.findall(text.casefold())))


def _is_chosen_from(cell: Any, answers: Sequence[str]) -> bool:
    """Whether the cell lists options, and an answer is one of them, or the number or the letter of one."""
    options = list(_strings(parsed_cell(Cell(cell)) if isinstance(cell, str) else cell))
    names = [*options, *map(str, range(len(options) + 1)), *"abcdefghij"[: len(options)]]
    return len(options) > 1 and not set(answers).isdisjoint(map(str.lower, names))


def beside_prompts(names: Sequence[str], examples: Sequence[Example]) -> list[str]:
    """Those with more text than the prompts have, those that the answers point to, and files of images or sound."""
    prose: Counter[str] = Counter()
    pointed: Counter[str] = Counter()  # at a column that lists the options
    picked: Counter[str] = Counter()  # at a column that is one of the options
    prompts = 0
    for example in examples:
        parts = [turn["content"].strip() for turn in as_turns(example.row)]
        prompts += sum(map(len, parts))
        read = "\n".join([*parts, *_strings(example.row), *example.references])
        answer = "".join(example.references[:1]).strip().lower() or "\0"
        keys = [answer] if example.references else [str(cell).lower() for cell in example.columns.values()]
        for name in names:
            cell = example.columns.get(name)
            prose[name] += name not in ANY_ANSWER and _new_prose(cell, max(parts, key=len, default="") or "\0", read)
            pointed[name] += _is_chosen_from(cell, keys) or any(map(_MEDIA_FILE.fullmatch, _strings(cell)))
            is_named = name == answer or (len(answer) == 1 and name.endswith(answer))
            picked[name] += is_named or (isinstance(cell, str) and cell.strip().lower() == answer)
    # Each row picks one of the options. A column that repeats the answers is picked by all.
    options = [name for name in names if picked[name] and (picked[name] < 0.9 * len(examples) or len(name) == 1)]
    if not 0.8 * len(examples) <= sum(picked[name] for name in options) <= 1.1 * len(examples):
        options = []
    return [name for name in names if prose[name] > prompts or pointed[name] >= 0.9 * len(examples) or name in options]


def beside_texts(names: Sequence[str], examples: Sequence[Example], texts: Sequence[str]) -> list[str]:
    """Those that may be answers to plain `text`: a layout's own, whole sentences, or the classes of short texts."""
    found = []
    for name in names:
        cells = [example.columns.get(name) for example in examples]
        different = len(set(map(str, cells)))
        has_sentences = sum(map(_new_prose, cells, texts, texts)) > 40 * len(texts) and different > len(texts) / 2
        has_classes = 1 < different <= len(texts) / 3 and sum(map(len, texts)) < 300 * len(texts)
        if name in ANY_ANSWER or has_sentences or has_classes:
            found.append(name)
    return found
