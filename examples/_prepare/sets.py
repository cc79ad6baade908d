"""One function per set: a native record in, its rows out. None stands for a dropped row."""

import re
import string
from collections.abc import Iterator, Sequence
from typing import Any

from .lengths import Fits
from .reading import Row, get, get_texts

_NUMERALS = "一二三四五六七八九十"


def self_instruct(record: Any) -> Iterator[Row]:
    """Self-Instruct's seed tasks and user-oriented instructions."""
    for instance in get(record, "instances", list):
        row = {
            "instruction": get(record, "instruction"),
            "input": get(instance, "input", default=""),
            "output": get(instance, "output"),
        }
        if "motivation_app" in record:
            row["category"] = get(record, "motivation_app")
        yield row


# --- Multiple choice. `keys` are a set's own names for the choices, and `answer` is one of them. ---


def _answer_mark(marks: str, choices: list[str], answer: object, keys: Sequence[object]) -> str:
    """The letter or numeral, out of `marks`, that stands before the right choice."""
    keys = list(keys)
    if len(keys) != len(choices) or len(choices) > len(marks):
        raise ValueError(f"{len(choices)} choices with {len(keys)} labels; expected one each, at most {len(marks)}")
    if answer not in keys:
        raise ValueError(f"the answer {answer!r} is not one of {keys}")
    return marks[keys.index(answer)]


def _lettered(question: str, choices: list[str], answer: object, keys: Sequence[object]) -> Row:
    text = question
    for letter, choice in zip(string.ascii_uppercase, choices, strict=False):
        text += f"\n{letter}. {choice}"
    return {
        "instruction": "Answer with the letter of the best option.",
        "input": text,
        "output": _answer_mark(string.ascii_uppercase, choices, answer, keys),
    }


def _numbered(question: str, passage: str, choices: list[str], answer: object, keys: Sequence[object]) -> Row:
    listed = ""
    for numeral, choice in zip(_NUMERALS, choices, strict=False):
        listed += f"{numeral}、{choice}；"
    return {
        "source": f"{question}选项：{listed}文章：{passage}",
        "target": _answer_mark(_NUMERALS, choices, answer, keys),
    }


def arc(record: Any) -> Iterator[Row]:
    """ARC science questions, in AI2's layout or the Hub's."""
    question = get(record, "question", str, dict)
    if isinstance(question, dict):
        stem = get(question, "stem")
        choices = get(question, "choices", list)
        texts = [get(choice, "text") for choice in choices]
        labels = [get(choice, "label") for choice in choices]
    else:
        stem = question
        choices = get(record, "choices", dict)
        texts = get_texts(choices, "text")
        labels = get_texts(choices, "label")
    answer = get(record, "answerKey")
    yield _lettered(stem, texts, answer, labels)


def piqa(record: Any) -> Iterator[Row]:
    """PIQA goals and solutions, with their labels file."""
    goal = get(record, "goal")
    solutions = [get(record, "sol1"), get(record, "sol2")]
    yield _lettered(goal, solutions, record["label"], keys="01")


def c3(record: Any) -> Iterator[Row]:
    """C3 reading comprehension."""
    if not isinstance(record, list) or len(record) < 2:
        raise ValueError(f"expected [passage parts, questions, ...], found {record!r:.60}")
    parts = {"passage": record[0], "questions": record[1]}
    passage = " ".join(get_texts(parts, "passage"))
    for item in get(parts, "questions", list):
        choices = get_texts(item, "choice")
        question = "问题：" + get(item, "question")
        answer = get(item, "answer")
        yield _numbered(question, passage, choices, answer, keys=choices)


def ccpm(record: Any) -> Iterator[Row]:
    """CCPM: match a modern translation to its line of classical poetry."""
    choices = get_texts(record, "choices")
    translation = get(record, "translation")
    answer = get(record, "answer", int)
    indices = range(len(choices))
    yield _numbered("", translation, choices, answer, indices)


# --- Generation ---


def math23k(record: Any) -> Iterator[Row]:
    """Math23K word problems."""
    problem = get(record, "text")
    equation = get(record, "equation")
    expression = re.sub(r"^\s*[xX]\s*=\s*", "", equation)
    yield {"source": problem, "target": expression}


def _feature(pair: Any) -> str:
    match pair:
        case [str() | int() | float() as key, str() | int() | float() as value]:
            return f"{key}：{value}"
    raise ValueError(f"'feature' should hold [key, value] pairs, found {[pair]!r:.60}")


def adgen(record: Any) -> Iterator[Row]:
    """AdGen: advertising text from a product's features."""
    pairs = get(record, "feature", list)
    features = [_feature(pair) for pair in pairs]
    tags = get_texts(record, "tags", optional=True)
    title = get(record, "title")
    source = ""
    for group in (title, "，".join(tags), "，".join(features)):
        if group:
            source += f"{group}；"
    yield {"source": source, "target": get(record, "desc")}


def _dialogue_row(history: list[str], facts: list[str], response: str) -> Row:
    said = " ".join(history)
    known = "；".join(facts)
    return {"source": f"历史：{said} 图谱：{known}", "target": response}


def _fact(triple: Any) -> str:
    parts = [get(triple, part) for part in ("name", "attrname", "attrvalue")]
    return "，".join(parts)


def kdconv(record: Any) -> Iterator[Row]:
    """KdConv dialogues: the native files, or CPM-2's history/kg/response lines."""
    if isinstance(record, dict) and "messages" not in record:
        history = get_texts(record, "history")
        facts = get_texts(record, "kg", optional=True)
        yield _dialogue_row(history, facts, get(record, "response"))
        return
    history = []
    for turn in get(record, "messages", list):
        message = get(turn, "message")
        if history:  # The opening turn answers nothing.
            triples = get(turn, "attrs", list, default=[])
            facts = [_fact(triple) for triple in triples]
            yield _dialogue_row(history, facts, message)
        history.append(message)


# --- Ranking ---


def _spaced(record: Any, field: str) -> str:
    """A text, with ordinary spaces for its ideographic ones."""
    return get(record, field).replace("\u3000", " ")


def _candidate(record: Any, query: str, document: Any) -> Row:
    row = {
        "query_id": get(record, "query_id", str, int),
        "query": query,
        "document_id": get(document, "sogou_id", str, int),
        "document": _spaced(document, "title"),
    }
    if "label" in document:
        row["label"] = get(document, "label", int, float)
    return row


def sogou_log(record: Any, fits: Fits) -> Iterator[Row | None]:
    """Sogou-Log: pairs of titles to train on, or each query's candidates to rank."""
    query = _spaced(record, "query")
    if "doc" in record:  # None is dropped, since that would change the scores.
        for document in get(record, "doc", list):
            yield _candidate(record, query, document)
        return
    pos = _spaced(record, "pos_doc")
    neg = _spaced(record, "neg_doc")
    garbled = "\ufffd" in query or "锟斤拷" in query
    start = f"查询：{query}标题："
    if pos != neg and not garbled and fits(start + pos) and fits(start + neg):
        yield {"query": query, "pos": pos, "neg": neg}
    else:
        yield None
