"""From a row as people have it to a prompt in a standard form, and its answers. Each layout has a reader.

A standard prompt is `prompt`; or `messages`, with any `tools`; or `instruction` and `input`, with any `system` and
`history`; or for plain text, an empty `text`. It doesn't depend on the model.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ..aliases import Row
from ..args import DataArgs
from ..errors import Mistake
from ..fields import as_text, fill_template, look_up, template_fields
from .turns import instruction_as_turns, is_conversation, is_empty, is_learnt, read_turns, structured, tools_as_text

ANSWER_FIELDS = {  # each layout's prompt field and its answer's names, in order of precedence
    "prompt": ("completion", "response", "output"),
    "instruction": ("output", "response"),
    "question": ("answer_value", "answer"),
    "source": ("target",),
}
GROUP_FIELDS = ("task_name", "category", "topic")
COT_MARKER = "\nTherefore, the answer is: "

_ANY_ANSWER = (*dict.fromkeys(chain(*ANSWER_FIELDS.values())), "label")
_KEPT_FIELDS = (*GROUP_FIELDS, "response_split")
_MAY_MATTER = {
    *("system", "system_prompt", "history", "tools", "functions", "documents", "chat_template_kwargs"),
    *("instruction", "input", "context", "passage", "choices", "options", "image", "images", "audio", "video"),
    *("reasoning", "reasoning_content", "thinking", "chosen", "rejected", "completion", "output", "weight", "loss"),
    *("train", "mask", "loss_mask"),
}
_MAY_MATTER_IN_A_TURN = {"image", "images", "audio", "video", "mask", "loss_mask", "reasoning_details"}
_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_ENDS_IN_VALUE = re.compile(r"####[^\w\n]*\d[\d,.]*\s*$")
_NO_FLAGS = DataArgs()


@dataclass
class Reading:
    """What a row says."""

    standard: Row  # the prompt, and the fields that weigh, group or judge the answer
    answers: list[str] = field(default_factory=list)
    reply: Row = field(default_factory=dict)  # a conversation's last turn, which may hold more than its text
    read: set[str] = field(default_factory=set)  # the names of the fields that went into these


def alpaca_prompt(instruction: str, context: str, system: str = "", history: Sequence[Sequence[str]] = ()) -> str:
    parts = [system] if system else []
    parts.append(_ALPACA.format(", paired with an input that provides further context" if context else ""))
    for asked, answered in history:
        parts += [f"### Instruction:\n{asked}", f"### Response:\n{answered}"]
    parts.append(f"### Instruction:\n{instruction}")
    if context:
        parts.append(f"### Input:\n{context}")
    return "\n\n".join([*parts, "### Response:\n"])


def label_word(answer: str, labels: Sequence[str]) -> str:
    """The word of --labels for a class index, a boolean, or one of those words."""
    indices = {"false": 0, "true": 1}
    for index in range(len(labels)):
        indices[str(index)] = indices[f"{index}.0"] = index
    for index, word in enumerate(labels):
        if not word.isdigit():
            indices.setdefault(word.lower(), index)
    index = indices.get(answer.strip().lower(), len(labels))
    if index >= len(labels):
        raise Mistake(f"the target {answer[:50]!r} is not an index into --labels {' '.join(labels)}")
    return labels[index]


def read_row(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    """With `needs_answer`, a row that lacks its answer's field is refused."""
    is_formatted = row.get("formatted") is True
    flags = _NO_FLAGS if is_formatted else args
    reading = _read_layout(row, flags, needs_answer)
    if flags.labels:
        reading.answers = [label_word(answer, flags.labels) for answer in reading.answers]
    if is_formatted or flags.labels or flags.target != "auto" or flags.template != "auto":
        reading.standard["formatted"] = True  # so that the flags don't shape it twice, should it be read again

    for name in _KEPT_FIELDS:
        if name in row and as_text(row[name]):
            reading.standard[name] = as_text(row[name])
    try:
        reading.standard["weights"] = float(as_text(row.get("weights")) or 1)
    except ValueError as error:
        raise Mistake(f"the field `weights` must be a number: {error}") from None
    reading.read.update(_KEPT_FIELDS, ("weights", "unfinished", "formatted"))
    return reading


def unread_fields(reading: Reading, columns: Row, args: DataArgs) -> list[str]:
    """Those of a row's other fields, and of its turns', that look as if the model should have met them."""
    named = (*template_fields(args.template), *template_fields(args.target))
    fields = [(name, columns[name]) for name in _MAY_MATTER.intersection(columns).difference(named)]
    for turn in [*reading.standard.get("messages", ()), reading.reply]:
        fields += [(name, turn[name]) for name in _MAY_MATTER_IN_A_TURN.intersection(turn)]
    return sorted({name for name, value in fields if str(value).strip() not in ("", "None", "[]", "{}")})


def _read_layout(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    if template_fields(args.template):
        return _read_format_string(row, args, needs_answer)
    for name in ("messages", "conversations"):
        if row.get(name):
            return _read_conversation(row, args, read_turns(row[name]), {name})

    name = _prompt_field(row)
    if name == "text":
        return _read_text(row, args)
    if name == "prompt" and is_conversation(row["prompt"]):
        return _read_conversational_prompt(row, args, needs_answer)
    if name == "question" and ("answer_value" in row or _ENDS_IN_VALUE.search(str(row.get("answer")))):
        return _read_chain_of_thought(row, args, needs_answer)
    style = "instruction" if name in ("instruction", "question") else "plain"
    reading = _read_question(row, name, style if args.template == "auto" else args.template)
    _read_answers(reading, row, ANSWER_FIELDS[name], args, needs_answer)
    return reading


def _prompt_field(row: Row) -> str:
    for name, answer_names in ANSWER_FIELDS.items():
        if name in row and not row.keys().isdisjoint(answer_names):
            return name
    for name in ("text", *ANSWER_FIELDS):
        if name in row:
            return name
    if row.keys() & {"messages", "conversations"}:
        raise Mistake("the conversation is empty; fill it in or remove the row")
    raise Mistake(
        f"found the fields {list(row)}, but no prompt, instruction, question, source, text or messages. "
        "Rename them with --columns NEW=OLD, or use --template and --target"
    )


def _read_answers(reading: Reading, row: Row, names: Sequence[str], args: DataArgs, needs_answer: bool) -> None:
    """From --target, or else from the first of `names` that the row has. A list is a list of references."""
    names = template_fields(args.target) or names
    present = [name for name in names if name in row]
    if not present and needs_answer:
        raise Mistake(f"training needs an answer ({' or '.join(names)}), but found {list(row)}; see --target")
    if not present:
        return
    if not template_fields(args.target):
        answer = row[present[0]]
        reading.read.add(present[0])
    elif re.fullmatch(r"\{[^{}]+\}", args.target):
        answer = look_up(args.target[1:-1], row)
    else:
        answer = fill_template(args.target, row)
    texts = map(as_text, answer if isinstance(answer, list) else [answer])
    reading.answers = [text for text in texts if text.strip()]


# --- The readers ---


def _read_format_string(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    reading = Reading({"prompt": fill_template(args.template, row)})
    names = [name for name in _ANY_ANSWER if name not in template_fields(args.template)]
    _read_answers(reading, row, names, args, needs_answer)
    return reading


def _read_text(row: Row, args: DataArgs) -> Reading:
    if args.labels or "text" not in (template_fields(args.target) or ["text"]):
        raise Mistake("a row of `text` has no prompt for --target or --labels to answer; add --template '{text}'")
    text = as_text(row["text"])
    if template_fields(args.target):
        text = fill_template(args.target, row)
    return Reading({"text": ""}, [text] if text.strip() else [], read={"text"})


def _read_question(row: Row, name: str, style: str) -> Reading:
    """The prompt in the field `name`, in a style that is plain, cot, alpaca, chat or instruction."""
    question = as_text(row[name])
    if style == "plain":
        return Reading({"prompt": question}, read={name})
    if style == "cot":
        prompt = f"Question:\n{question.strip()}\nAnswer reasoning:\n"
        return Reading({"prompt": prompt if question.strip() else ""}, read={name})

    context_name = "input" if row.get("input") else "context"
    context = as_text(row.get(context_name)).strip()
    system = as_text(row.get("system")).strip()
    history = _history(row.get("history"))
    standard: Row = {"instruction": question, "input": context}
    if system:
        standard["system"] = system
    if history:
        standard["history"] = history
    if not (question + context).strip():
        standard = {"prompt": ""}
    elif style == "alpaca":
        standard = {"prompt": alpaca_prompt(question, context, system, history)}
    elif style == "chat":
        standard = {"messages": instruction_as_turns(standard)}
    return Reading(standard, read={name, "input", context_name, "system", "history"})


def _history(given: Any) -> list[list[str]]:
    """Alpaca's earlier exchanges."""
    shape = "`history` is a list of [instruction, response] pairs"
    if isinstance(given, str):
        given = structured(given.strip() or "[]", shape)
    pairs = given or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Mistake(shape)
    return [[as_text(asked), as_text(answered)] for asked, answered in pairs]


def _read_chain_of_thought(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    """Reasoning is learnt, and the value at its end is judged."""
    reading = _read_question(row, "question", "cot" if args.template == "auto" else args.template)
    if template_fields(args.target):
        _read_answers(reading, row, (), args, needs_answer)
        return reading
    name = "answer_value" if "answer_value" in row else "answer"
    reasoning, _, value = as_text(row[name]).rpartition("####")
    reasoning = (as_text(row.get("answer_cot")) or reasoning).strip()
    reading.standard["value"] = value.strip()
    reading.read.update((name, "answer_cot"))
    if "def solution(" in reasoning:  # A program's value comes from running it.
        reading.answers = [reasoning]
    elif reasoning:
        reading.answers = [reasoning + COT_MARKER + value.strip()]
    return reading


def _read_conversation(row: Row, args: DataArgs, turns: list[Row], read: set[str]) -> Reading:
    """The last turn, if it is the assistant's, is the answer."""
    system = as_text(row.get("system"))
    if system.strip() and turns[:1] != [{"role": "system", "content": system}]:
        turns.insert(0, {"role": "system", "content": system})
    reading = Reading({"messages": turns}, read={*read, "system", "tools"})
    tools = tools_as_text(row.get("tools"))
    if tools:
        reading.standard["tools"] = tools

    if turns and turns[-1]["role"] == "assistant":
        last = turns.pop()
        if is_learnt(last) and not is_empty(last):
            reading.reply = last
            reading.answers = [last["content"]]
    if template_fields(args.target) and not row.keys().isdisjoint(template_fields(args.target)):
        reading.reply = {}
        _read_answers(reading, row, (), args, needs_answer=False)
    return reading


def _read_conversational_prompt(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    """As in TRL, only the completion carries loss."""
    turns = read_turns(row["prompt"])
    for turn in turns:
        if turn["role"] == "assistant":
            turn["loss"] = False
    for name in ANSWER_FIELDS["prompt"]:
        if is_conversation(row.get(name)):
            return _read_conversation(row, args, turns + read_turns(row[name]), {"prompt", name})
    reading = _read_conversation(row, args, turns, {"prompt"})
    _read_answers(reading, row, ANSWER_FIELDS["prompt"], args, needs_answer)
    return reading
