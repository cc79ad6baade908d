"""From a row as people have it to a prompt in a standard form, and its answers. Each layout has a reader.

A standard prompt doesn't depend on the model. It is one of: `prompt`; `messages`, with any `tools`; `instruction` and
`input`, with any `system`, `history` and `asks_for_value`; or for plain text, an empty `text`.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ..errors import Mistake
from ..flags import DataArgs
from ..format_strings import as_text, fill_template, look_up, template_fields
from ..types import Row
from . import messages
from .prompt_formats import COT, alpaca_prompt

ANSWER_FIELDS = {  # each layout's prompt field and its answer's names, in order of precedence
    "prompt": ("completion", "response", "output"),
    "instruction": ("output", "response"),
    "question": ("answer_value", "answer", "solution"),
    "problem": ("answer", "solution"),
    "source": ("target",),
}
GROUP_FIELDS = ("task_name", "category", "topic")
COT_MARKER = "\nTherefore, the answer is: "

_ANY_ANSWER = (*dict.fromkeys(chain(*ANSWER_FIELDS.values())), "label")
_KEPT_FIELDS = (*GROUP_FIELDS, "response_split")
_ASKING_FIELDS = ("prompt", "instruction", "question", "problem", "input", "context")
_REASONING_FIELDS = ("answer_cot", "solution", "rationale", "reasoning")
_LONGEST_VALUE = 100  # characters
_ENDS_IN_VALUE = re.compile(rf"####[^\n#]{{1,{_LONGEST_VALUE}}}\s*$")

# Fields that hold a part of the task. A row that has one which isn't read is refused.
_PARTS_OF_A_PROMPT = {
    *("system", "system_prompt", "history", "tools", "functions", "documents", "instruction", "input", "context"),
    *("passage", "text", "choices", "options", "image", "images", "audio", "video"),
}
_PARTS_OF_AN_ANSWER = {*_REASONING_FIELDS, "reasoning_content", "thinking", "chosen", "completion", "output"}
_PARTS_OF_A_TURN = {"image", "images", "audio", "video", "mask", "loss_mask", "reasoning_details"}
_NO_FLAGS = DataArgs()


@dataclass
class Reading:
    """What a row says."""

    standard: Row  # the prompt, and the fields that weight, group or check the answer
    answers: list[str] = field(default_factory=list)
    reply: Row = field(default_factory=dict)  # a conversation's last turn, which may hold more than its text
    read: set[str] = field(default_factory=set)  # the names of the fields that went into these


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
    if not is_formatted and flags.target == "auto" and not flags.labels:
        _drop_bad_answer(reading, row, flags)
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
    if row.get("chat_template_kwargs"):
        variables = messages.structured(row["chat_template_kwargs"], "`chat_template_kwargs` is not JSON")
        if not isinstance(variables, dict):
            raise Mistake('`chat_template_kwargs` is an object, such as {"enable_thinking": false}')
        reading.standard["chat_template_kwargs"] = variables
    reading.read.update(("weights", "unfinished", "formatted", "response_split", "chat_template_kwargs"))
    return reading


def unread_fields(reading: Reading, columns: Row, args: DataArgs) -> list[str]:
    """The fields that look like part of the task but would not reach the model. A format string may leave any out."""
    names = set()
    if not template_fields(args.template) and "formatted" not in columns:
        names |= _PARTS_OF_A_PROMPT
    if not template_fields(args.target):
        names |= _PARTS_OF_AN_ANSWER
        if "text" in reading.standard:
            names |= {*_ANY_ANSWER, "labels", "summary", "highlights", "translation"}
    fields = [(name, columns[name]) for name in names.intersection(columns).difference(template_fields(args.template))]
    for turn in [*reading.standard.get("messages", ()), reading.reply]:
        fields += [(name, turn[name]) for name in _PARTS_OF_A_TURN.intersection(turn)]
    fields = [(name, value) for name, value in fields if _is_filled(value) and name not in template_fields(args.target)]
    if fields and "text" not in reading.standard:  # Many files have the same text in two layouts.
        texts = [*reading.standard.values(), *reading.answers]
        texts += [turn["content"] for turn in reading.standard.get("messages", ())]
        read = "\n".join(text for text in texts if isinstance(text, str))
        asked = next((text for text in texts if isinstance(text, str) and text.strip()), "").strip()
        fields = [(name, value) for name, value in fields if str(value).strip() not in read]
        fields = [(name, value) for name, value in fields if name != "text" or asked not in str(value)]
    return sorted({name for name, _ in fields})


def _is_filled(value: Any) -> bool:
    """A table has all its columns in every row, so there an empty cell stands for a missing field."""
    return value is not None and str(value).strip() not in ("", "[]", "{}")


def prompt_parts(row: Row, args: DataArgs) -> list[str]:
    """What makes two rows the same question, whatever the template, the tokenizer and the maximum lengths.

    A conversation has a part for each reply: the text since the reply before, that one included.
    """
    if "query" in row and not row.keys().isdisjoint(("document", "pos", "neg")):
        return [str(row["query"]).strip()]
    parts = [[row.get(name) for name in sorted(set(template_fields(args.template)))]]
    if not template_fields(args.template):
        parts = [[row.get("system")]]
        with suppress(Mistake):  # Encoding the row will name it.
            for role, content in _turns_before_answer(row):
                parts += [[]] * (role == "assistant")
                parts[-1].append(content)
    texts = [" ".join(" ".join(map(str, filter(_is_filled, part))).split()) for part in parts]
    return texts if any(texts) else [str(row.get("text") or row.get("source") or row).strip()]


def _turns_before_answer(row: Row) -> list[tuple[str, Any]]:
    conversation = row.get("messages") or row.get("conversations") or row.get("prompt")
    if messages.is_conversation(conversation):
        turns = [(turn["role"], turn["content"]) for turn in messages.read_turns(conversation)]
        return turns[:-1] if turns[-1][0] == "assistant" else turns
    earlier = [turn for pair in _history(row.get("history")) for turn in zip(("user", "assistant"), pair, strict=True)]
    return earlier + [("user", row.get(name)) for name in _ASKING_FIELDS]


def _read_layout(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    if template_fields(args.template):
        reading = Reading({"prompt": fill_template(args.template, row)})
        names = [name for name in _ANY_ANSWER if name not in template_fields(args.template)]
        _read_answers(reading, row, names, args, needs_answer)
        return reading
    for name in ("messages", "conversations"):
        if row.get(name):
            return _read_conversation(row, args, messages.read_turns(row[name]), {name})

    name = _prompt_field(row)
    if name == "text":
        return _read_text(row, args)
    if name == "prompt" and messages.is_conversation(row["prompt"]):
        return _read_conversational_prompt(row, args, needs_answer)
    if name in ("question", "problem") and _has_value(row):
        return _read_chain_of_thought(row, name, args, needs_answer)
    style = "plain" if name in ("prompt", "source") else "instruction"
    reading = _read_question(row, name, style if args.template == "auto" else args.template)
    is_unusual = row.keys().isdisjoint(ANSWER_FIELDS[name]) and row.keys() & {"answer", "response"}
    _read_answers(reading, row, ("answer", "response") if is_unusual else ANSWER_FIELDS[name], args, needs_answer)
    return reading


def _drop_bad_answer(reading: Reading, row: Row, args: DataArgs) -> None:
    """Preference data marks a bad answer with a `label` that is false. That is neither trained nor a reference."""
    marks = {name for name in ("label", "kto_tag") if name in row and str(row[name]).lower() == "false"}
    marks -= {*reading.read, *template_fields(args.template)}
    if marks and row.keys() & {"prompt", "instruction", "messages", "conversations"}:
        reading.answers, reading.reply = [], {}
        reading.read |= marks
        if "messages" in reading.standard:
            reading.standard["messages"] = messages.without_loss(reading.standard["messages"])


def _prompt_field(row: Row) -> str:
    answered = [name for name, answers in ANSWER_FIELDS.items() if name in row and not row.keys().isdisjoint(answers)]
    present = [name for name in (*answered, "text", *ANSWER_FIELDS) if name in row]
    if present:
        return next((name for name in present if _is_filled(row[name])), present[0])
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
        name = next((name for name in present if _is_filled(row[name])), present[0])
        answer = row[name]
        reading.read.add(name)
    elif re.fullmatch(r"\{[^{}]+\}", args.target):
        answer = look_up(args.target[1:-1], row)
    else:
        answer = fill_template(args.target, row)
    texts = map(as_text, answer if isinstance(answer, list) else [answer])
    reading.answers = [text for text in texts if text.strip()]


# --- The readers ---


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
        return Reading({"prompt": COT.format(question.strip()) if question.strip() else ""}, read={name})

    context_name = "input" if row.get("input") else "context"
    context = as_text(row.get(context_name)).strip()
    system = as_text(row.get("system")).strip()
    history = _history(row.get("history"))
    standard: Row = {"instruction": question, "input": context}
    if system:
        standard["system"] = system
    if history:
        standard["history"] = history
    if row.get("asks_for_value") is True:
        standard["asks_for_value"] = True
    if not (question + context).strip():
        standard = {"prompt": ""}
    elif style == "alpaca":
        standard = {"prompt": alpaca_prompt(question, context, system, history)}
    elif style == "chat":
        standard = {"messages": messages.instruction_as_turns(standard)}
    return Reading(standard, read={name, "input", context_name, "system", "history", "asks_for_value"})


def _history(given: Any) -> list[list[str]]:
    """Alpaca's earlier exchanges."""
    shape = "`history` is a list of [instruction, response] pairs"
    if isinstance(given, str):
        given = messages.structured(given.strip() or "[]", shape)
    pairs = given or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Mistake(shape)
    return [[as_text(asked), as_text(answered)] for asked, answered in pairs]


def _has_value(row: Row) -> bool:
    """Whether a question has a short final answer, besides the reasoning that leads to it."""
    answer = str(row.get("answer") or "")
    if "answer_value" in row or _ENDS_IN_VALUE.search(answer[-2 * _LONGEST_VALUE :]):
        return True
    return not row.keys().isdisjoint(_REASONING_FIELDS) and "answer" in row and len(answer) <= _LONGEST_VALUE


def _read_chain_of_thought(row: Row, name: str, args: DataArgs, needs_answer: bool) -> Reading:
    """The model is trained on the reasoning, and evaluated on the final value."""
    style = "instruction" if args.template == "auto" else args.template
    reading = _read_question(row | {"asks_for_value": True}, name, style)
    if template_fields(args.target):
        _read_answers(reading, row, (), args, needs_answer)
        return reading
    name = "answer_value" if "answer_value" in row else "answer"
    source = next((source for source in _REASONING_FIELDS if _is_filled(row.get(source))), "answer_cot")
    reasoning, _, value = as_text(row[name]).rpartition("####")
    reasoning = (as_text(row.get(source)) or reasoning).strip()
    reading.standard["value"] = value.strip()
    reading.read.update((name, source))
    if "def solution(" in reasoning:  # A program's value comes from running it.
        reading.standard["is_program"] = True
        reading.answers = [reasoning]
    elif reasoning or (name == "answer" and value.strip()):
        reading.answers = [(reasoning + COT_MARKER + value.strip()).lstrip() if value.strip() else reasoning]
    return reading


def _read_conversation(row: Row, args: DataArgs, turns: list[Row], read: set[str]) -> Reading:
    """The last turn, if it is the assistant's, is the answer."""
    system = as_text(row.get("system"))
    if system.strip() and turns[:1] != [{"role": "system", "content": system}]:
        turns.insert(0, {"role": "system", "content": system})
    reading = Reading({"messages": turns}, read={*read, "system", "tools"})
    tools = messages.tools_as_text(row.get("tools"))
    if tools:
        reading.standard["tools"] = tools

    if turns and turns[-1]["role"] == "assistant":
        last = turns.pop()
        if messages.is_learnt(last) and not messages.is_empty(last):
            reading.reply = last
            reading.answers = [last["content"]]
    elif not template_fields(args.target):  # The prompts of reinforcement learning come with a gold answer.
        _read_answers(reading, row, ("answer",), args, needs_answer=False)
        if len(reading.answers) == 1 and re.fullmatch(r"[-+\d.,/ ]+", reading.answers[0]):
            reading.standard["value"] = reading.answers[0].strip()
    if template_fields(args.target) and not row.keys().isdisjoint(template_fields(args.target)):
        reading.reply = {}
        _read_answers(reading, row, (), args, needs_answer=False)
    return reading


def _read_conversational_prompt(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    """As in TRL, only the completion carries loss."""
    turns = messages.without_loss(messages.read_turns(row["prompt"]))
    for name in ANSWER_FIELDS["prompt"]:
        if messages.is_conversation(row.get(name)):
            return _read_conversation(row, args, turns + messages.read_turns(row[name]), {"prompt", name})
    reading = _read_conversation(row, args, turns, {"prompt"})
    _read_answers(reading, row, ANSWER_FIELDS["prompt"], args, needs_answer and not reading.answers)
    return reading
