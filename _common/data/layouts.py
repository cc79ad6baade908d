"""From a row as people have it to a prompt in a standard form, and its answers. Each layout has a reader.

A standard prompt doesn't depend on the model. It is one of: `prompt`, with any `system` and `raw`; `messages`, with any
`tools`; `instruction` and `input`, with any `system`, `history` and `asks_for_value`; or for plain text, `text`, empty.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ..errors import Mistake
from ..flags import DataArgs
from ..format_strings import as_text, fill_template, look_up, parsed_cell, template_fields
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
REASONING_FIELDS = ("answer_cot", "solution", "rationale", "reasoning")
COT_MARKER = "\nTherefore, the answer is: "

ANY_ANSWER = (*dict.fromkeys(chain(*ANSWER_FIELDS.values())), "label")
_KEPT_FIELDS = (*GROUP_FIELDS, "response_split")
_LONGEST_VALUE = 100  # characters
_ENDS_IN_VALUE = re.compile(rf"####[^\n#]{{1,{_LONGEST_VALUE}}}\s*$")

MASKED = "replies without loss"  # a field that lists their numbers, in a row that is on its way to the encoder
_PARTS_OF_A_TURN = ("image", "images", "audio", "video", "mask", "loss_mask", "reasoning_details")
_NO_FLAGS = DataArgs()


@dataclass
class Reading:
    """What a row says."""

    standard: Row  # the prompt, and the fields that weight, group or check the answer
    answers: list[str] = field(default_factory=list)
    reply: Row = field(default_factory=dict)  # a conversation's last turn, which may hold more than its text
    read: dict[str, str] = field(default_factory=dict)  # the fields that went into these, each with where it went
    doubts: list[str] = field(default_factory=list)  # what the user must decide before a new run trains on it


def label_word(answer: str, labels: Sequence[str], target: str = "") -> str:
    """The word of --labels for a class index, a boolean, or one of those words, with the spaces around --target."""
    indices = {"false": 0, "true": 1}
    for index in range(len(labels)):
        indices[str(index)] = indices[f"{index}.0"] = index
    for index, word in enumerate(labels):
        if not word.isdigit():
            indices.setdefault(word.lower(), index)
    index = indices.get(answer.strip().lower(), len(labels))
    if index >= len(labels):
        raise Mistake(f"the target {answer[:50]!r} is not an index into --labels {' '.join(labels)}")
    target = target.replace("\\n", "\n")
    return target.removesuffix(target.lstrip()) + labels[index] + target.removeprefix(target.rstrip())


def read_row(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    """With `needs_answer`, a row that lacks its answer's field is refused."""
    is_formatted = row.get("formatted") is True
    flags = _NO_FLAGS if is_formatted else args
    reading = _read_layout(row, flags, needs_answer)
    if not is_formatted and flags.target == "auto" and not flags.labels:
        _drop_bad_answer(reading, row, flags)
    if flags.labels:
        reading.answers = [label_word(answer, flags.labels, flags.target) for answer in reading.answers]
    if flags.system:
        _add_system(reading.standard, flags.system)
    if MASKED in row:
        _mask_replies(reading, row[MASKED])
    if "prompt" in reading.standard and (args.raw or row.get("raw") is True):
        reading.standard["raw"] = True
    if is_formatted or flags.labels or flags.system or flags.target != "auto" or flags.template != "auto":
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
    settings = ("weights", "unfinished", "formatted", "response_split", "chat_template_kwargs", MASKED)
    reading.read |= dict.fromkeys([*settings, *["raw"] * (row.get("raw") is True)], "setting")
    return reading


def is_filled(value: Any) -> bool:
    """A table has all its columns in every row, so there an empty cell stands for a missing field."""
    return value is not None and str(value).strip() not in ("", "[]", "{}")


def _read_layout(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    if template_fields(args.template):
        reading = Reading({"prompt": fill_template(args.template, row)})
        names = [name for name in ANY_ANSWER if name not in template_fields(args.template)]
        _read_answers(reading, row, names, args, needs_answer)
        return reading
    for name in ("messages", "conversations"):
        if row.get(name):
            return _read_conversation(row, args, messages.read_turns(row[name]), [name])

    name = _prompt_field(row)
    if name == "text":
        return _read_text(row, args)
    if name == "prompt" and messages.is_conversation(row["prompt"]):
        return _read_conversational_prompt(row, args, needs_answer)
    if name in ("question", "problem") and _has_value(row):
        return _read_chain_of_thought(row, name, args, needs_answer)
    style = args.template
    if style == "auto" and name in ("prompt", "source") and (args.raw or not is_filled(row.get("history"))):
        style = "raw" if args.raw else "plain"
    reading = _read_question(row, name, style)
    is_unusual = row.keys().isdisjoint(ANSWER_FIELDS[name]) and row.keys() & {"answer", "response"}
    _read_answers(reading, row, ("answer", "response") if is_unusual else ANSWER_FIELDS[name], args, needs_answer)
    return reading


def _drop_bad_answer(reading: Reading, row: Row, args: DataArgs) -> None:
    """Preference data marks a bad answer with a false `kto_tag` or `label`. That is neither trained nor a reference."""
    marks = {name for name in ("label", "kto_tag") if name in row and str(row[name]).lower() == "false"}
    marks -= {*reading.read, *template_fields(args.template), *["label"] * (args.false_label == "keep")}
    if not marks or not row.keys() & {"prompt", "instruction", "messages", "conversations"}:
        return
    if "label" in marks and not args.false_label:
        ways = "give --false-label drop. If it is only a column like any other, give --false-label keep"
        reading.doubts.append(f"`label` is false. If that marks a bad answer, as in preference data, {ways}")
    reading.answers, reading.reply = [], {}
    reading.read |= dict.fromkeys(marks, "whether the answer is bad")
    if "messages" in reading.standard:
        reading.standard["messages"] = messages.without_loss(reading.standard["messages"])


def _add_system(standard: Row, text: str) -> None:
    """It goes before any that the row has."""
    if "text" in standard:
        raise Mistake("a row of `text` has no prompt for --system to go before; add --columns prompt=text")
    if "messages" not in standard:
        standard["system"] = f"{text}\n\n{standard.get('system', '')}".strip()
        return
    turns = standard["messages"]
    own = turns.pop(0)["content"] if turns and turns[0]["role"] == "system" else ""
    turns.insert(0, {"role": "system", "content": f"{text}\n\n{own}".strip()})


def _mask_replies(reading: Reading, numbers: list[int]) -> None:
    """Take the loss off these replies. If the last is one of them, the conversation ends at an earlier one."""
    standard = reading.standard
    turns, history = standard.get("messages", []), standard.get("history", [])
    places = [place for place, turn in enumerate(turns) if turn["role"] == "assistant"]
    last = len(places) + len(history)
    while last in numbers and last:
        last -= 1
        standard.pop("value", None)
        if history:
            standard["instruction"], answer = history.pop()
            standard["input"], reading.answers = "", [answer]
        else:
            reading.reply = turns[places[last]]
            reading.answers = [reading.reply["content"]] * messages.is_learnt(reading.reply)
            del turns[places[last] :]
    for number in (number for number in numbers if number < last):
        if history:
            history[number].append(False)
        else:
            turns[places[number]]["loss"] = False


def _prompt_field(row: Row) -> str:
    answered = [name for name, answers in ANSWER_FIELDS.items() if name in row and not row.keys().isdisjoint(answers)]
    present = [name for name in (*answered, "text", *ANSWER_FIELDS) if name in row]
    if present:
        return next((name for name in present if is_filled(row[name])), present[0])
    if row.keys() & {"messages", "conversations"}:
        raise Mistake("the conversation is empty; fill it in or remove the row")
    raise Mistake(
        f"found the fields {list(row)}, but no prompt, instruction, question, source, text or messages. "
        "Rename them with --columns NEW=OLD, or use --template and --target"
    )


def _read_answers(reading: Reading, row: Row, names: Sequence[str], args: DataArgs, needs_answer: bool) -> None:
    """From --target, or else from the first of `names` that the row has."""
    names = template_fields(args.target) or names
    present = [name for name in names if name in row]
    if not present and needs_answer:
        raise Mistake(f"training needs an answer ({' or '.join(names)}), but found {list(row)}; see --target")
    if not present:
        return
    if not template_fields(args.target):
        name = next((name for name in present if is_filled(row[name])), present[0])
        answer = row[name]
        reading.read[name] = "answer"
    elif re.fullmatch(r"\{[^{}]+\}", args.target):
        answer = look_up(args.target[1:-1], row)
    else:
        answer = fill_template(args.target, row)
    is_cell = isinstance(answer, str)
    if not (is_cell and args.answer_list == "json"):
        answer = parsed_cell(answer, takes_json=False)
    if isinstance(answer, dict) or (isinstance(answer, list) and args.answer_list == "json"):
        answer = json.dumps(messages.with_numbers(answer), ensure_ascii=False, default=str)
    texts = map(as_text, answer if isinstance(answer, list) else [answer])
    reading.answers = [text for text in texts if text.strip()]
    is_ambiguous = isinstance(answer, list) and (is_cell or len(set(reading.answers)) > 1)
    if is_ambiguous and needs_answer and not args.answer_list:
        ways = "give --answer-list references, and the first is trained. If it is one answer, give --answer-list json"
        reading.doubts.append(f"the answer is a list. If that holds several right answers, {ways}")


# --- The readers ---


def _read_text(row: Row, args: DataArgs) -> Reading:
    if args.labels or "text" not in (template_fields(args.target) or ["text"]):
        raise Mistake("a row of `text` has no prompt for --target or --labels to answer; add --template '{text}'")
    text = as_text(row["text"])
    if template_fields(args.target):
        text = fill_template(args.target, row)
    return Reading({"text": ""}, [text] if text.strip() else [], read={"text": "plain text"})


def _read_question(row: Row, name: str, style: str) -> Reading:
    """The prompt in the field `name`, in a style that is raw, plain, cot, alpaca, chat or auto."""
    question = as_text(row[name])
    if style == "cot":
        question = COT.format(question.strip()) if question.strip() else ""
    if style in ("raw", "cot"):
        return Reading({"prompt": question}, read={name: "prompt"})

    context_name = "input" if row.get("input") else "context"
    context = as_text(row.get(context_name)).strip()
    system = as_text(row.get("system")).strip()
    history = read_history(row.get("history"))
    standard: Row = {"instruction": question, "input": context}
    if style == "plain":  # Some files have a prompt beside the parts that it was made of.
        standard = {"prompt": question if context in question else f"{question}\n\n{context}"}
        system = "" if system in question and not row.get("formatted") else system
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
        standard = {"messages": messages.as_turns(standard)}
    read = dict.fromkeys([name, "input", context_name, "system", "history"], "prompt")
    return Reading(standard, read=read | {"asks_for_value": "setting"})


def read_history(given: Any) -> list[list[Any]]:
    """Alpaca's earlier exchanges."""
    shape = "`history` is a list of [instruction, response] pairs"
    pairs = given or []
    if isinstance(given, str):
        pairs = messages.structured(given, shape) or [] if given.strip() else []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and p[1:] and p[2:] in ([], [False]) for p in pairs):
        raise Mistake(shape)
    return [[as_text(asked), as_text(answered), *mask] for asked, answered, *mask in pairs]


def _has_value(row: Row) -> bool:
    """Whether a question has a short final answer, besides the reasoning that leads to it."""
    answer = str(row.get("answer") or "")
    if "answer_value" in row or _ENDS_IN_VALUE.search(answer[-2 * _LONGEST_VALUE :]):
        return True
    return not row.keys().isdisjoint(REASONING_FIELDS) and "answer" in row and len(answer) <= _LONGEST_VALUE


def _read_chain_of_thought(row: Row, name: str, args: DataArgs, needs_answer: bool) -> Reading:
    """The model is trained on the reasoning, and evaluated on the final value."""
    reading = _read_question(row | {"asks_for_value": True}, name, args.template)
    if template_fields(args.target):
        _read_answers(reading, row, (), args, needs_answer)
        return reading
    name = "answer_value" if "answer_value" in row else "answer"
    source = next((source for source in REASONING_FIELDS if is_filled(row.get(source))), "answer_cot")
    reasoning, value = "", as_text(row[name])
    if not is_filled(row.get(source)) or _ENDS_IN_VALUE.search(value):  # Otherwise "####" is a Markdown heading.
        reasoning, _, value = value.rpartition("####")
    reasoning = (as_text(row.get(source)) or reasoning).strip()
    reading.standard["value"] = value.strip()
    reading.read |= dict.fromkeys((name, source), "answer")
    if "def solution(" in reasoning:  # A program's value comes from running it.
        reading.standard["is_program"] = True
        reading.answers = [reasoning]
    elif reasoning or (name == "answer" and value.strip()):
        reading.answers = [(reasoning + COT_MARKER + value.strip()).lstrip() if value.strip() else reasoning]
    return reading


def _read_conversation(row: Row, args: DataArgs, turns: list[Row], read: list[str]) -> Reading:
    """The last turn, if it is the assistant's, is the answer."""
    system = as_text(row.get("system"))
    if system.strip() and turns[:1] != [{"role": "system", "content": system}]:
        turns.insert(0, {"role": "system", "content": system})
    reading = Reading({"messages": turns}, read=dict.fromkeys([*read, "system", "tools"], "conversation"))
    tools = messages.tools_as_text(row.get("tools"))
    if tools:
        reading.standard["tools"] = tools

    if turns and turns[-1]["role"] == "assistant":
        last = turns.pop()
        if messages.is_learnt(last) and not messages.is_empty(last):
            reading.reply = last
            reading.answers = [last["content"]]
    elif not template_fields(args.target):  # The prompts of reinforcement learning come with a gold answer.
        gold = parsed_cell(row.get("reward_model"))  # in verl's layout
        if isinstance(gold, dict) and "answer" not in row:
            row, reading.read["reward_model"] = row | {"answer": gold.get("ground_truth")}, "answer"
        _read_answers(reading, row, ("answer",), args, needs_answer=False)
        if len(reading.answers) == 1 and re.fullmatch(r"[-+\d.,/ ]+", reading.answers[0]):
            reading.standard["value"] = reading.answers[0].strip()
    if any(turn["role"] == "user" and not turn["content"].strip() for turn in turns):
        reading.doubts.append("a user's turn is empty; fill it in or remove the row")
    for name in _PARTS_OF_A_TURN:
        if any(is_filled(turn.get(name)) for turn in [*turns, reading.reply]):
            reading.doubts.append(f"a turn has `{name}`, which the model would not get; remove it")
    if template_fields(args.target) and not row.keys().isdisjoint(template_fields(args.target)):
        reading.reply = {}
        _read_answers(reading, row, (), args, needs_answer=False)
    return reading


def _read_conversational_prompt(row: Row, args: DataArgs, needs_answer: bool) -> Reading:
    """As in TRL, only the completion carries loss."""
    turns = messages.without_loss(messages.read_turns(row["prompt"]))
    for name in ANSWER_FIELDS["prompt"]:
        if messages.is_conversation(row.get(name)):
            return _read_conversation(row, args, turns + messages.read_turns(row[name]), ["prompt", name])
    reading = _read_conversation(row, args, turns, ["prompt"])
    _read_answers(reading, row, ANSWER_FIELDS["prompt"], args, needs_answer and not reading.answers)
    return reading
