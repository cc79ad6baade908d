"""From a row as people have it to a prompt in a standard form, and its answers."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from itertools import chain

from ..aliases import Row
from ..args import DataArgs
from ..errors import Mistake, blame
from ..fields import as_text, fill_template, look_up, template_fields

ANSWER_FIELDS = {  # each layout's prompt field and its answer's names, in order of precedence
    "prompt": ("completion", "response", "output"),
    "instruction": ("output", "response"),
    "question": ("answer_value", "answer"),
    "source": ("target",),
}


GROUP_FIELDS = ("task_name", "category", "topic")


_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."


COT_MARKER = "\nTherefore, the answer is: "


def alpaca_prompt(instruction: str, context: str) -> str:
    head = _ALPACA.format(", paired with an input that provides further context" if context else "")
    middle = f"### Input:\n{context}\n\n" if context else ""
    return f"{head}\n\n### Instruction:\n{instruction}\n\n{middle}### Response:\n"


def _turns(row: Row) -> list[Row]:
    """A conversation in OpenAI's or ShareGPT's layout, as role and content."""
    with blame("a conversation is a list of turns with role and content", ValueError, LookupError, TypeError):
        found = row.get("messages") or row["conversations"]
        preamble = [as_text(row.get("system")), as_text(row.get("tools"))]
        system = "\n\n".join(text for text in preamble if text not in ("", "[]"))
        turns = [{"role": "system", "content": system}] if system else []
        for turn in json.loads(found) if isinstance(found, str) else found:
            turn = {name.strip().lower(): value for name, value in dict(turn).items()}
            role = as_text(turn.get("role") or turn["from"]).strip().lower()
            content = as_text(turn["content"] if "content" in turn else turn["value"]).strip()
            if _ROLES.get(role, role) not in ("system", "user", "assistant", "tool") or turn.get("tool_calls"):
                raise Mistake(f"can't read the turn by {role!r}; give text by system, user, assistant or tool")
            if as_text(turn.get("weight")) not in ("", "1"):
                raise Mistake("a turn has a `weight`, but every assistant turn carries loss here; remove it")
            turns.append({"role": _ROLES.get(role, role), "content": content})
    return turns


def _label_word(answer: str, labels: Sequence[str]) -> str:
    words = {"false": 0, "true": 1} | {name: i for i in range(len(labels)) for name in (str(i), f"{i}.0")}
    words |= {word.lower(): i for i, word in enumerate(labels) if word.lower() not in words and not word.isdigit()}
    if words.get(answer.strip().lower(), len(labels)) >= len(labels):
        raise Mistake(f"the target {answer[:50]!r} is not an index into --labels {' '.join(labels)}")
    return labels[words[answer.strip().lower()]]


def _layout(row: Row, args: DataArgs) -> str:
    """How to read a row: template, messages, text, cot, or the name of its prompt's field."""
    if template_fields(args.template):
        return "template"
    if row.get("messages") or row.get("conversations"):
        return "messages"
    answered = [name for name, answers in ANSWER_FIELDS.items() if name in row and row.keys() & answers]
    layout = next((name for name in (*answered, "text", *ANSWER_FIELDS) if name in row), None)
    if layout is None:
        raise Mistake(
            f"found the fields {list(row)}, but no prompt, instruction, question, source, text or messages. "
            "Rename them with --columns NEW=OLD, or use --template and --target"
        )
    if layout == "text" and (args.labels or "text" not in (template_fields(args.target) or ["text"])):
        raise Mistake("a row of `text` has no prompt for --target or --labels to answer; add --template '{text}'")
    has_value = "answer_value" in row or re.search(r"####[^\w\n]*\d[\d,.]*\s*$", str(row.get("answer")))
    return "cot" if layout == "question" and has_value else layout


def _prompt_of(row: Row, layout: str, args: DataArgs) -> Row:
    """Any layout's prompt as `prompt`, as `messages`, as `instruction` and `input`, or for plain text, as `text`."""
    if layout == "template":
        return {"prompt": fill_template(args.template, row)}
    if layout == "messages":
        return {"messages": _turns(row)}
    if layout == "text":
        return {"text": ""}
    question = as_text(row["question" if layout == "cot" else layout])
    context = as_text(row.get("input") or row.get("context")).strip()
    if not (question + context).strip():
        return {"prompt": ""}
    if args.template == "cot" or (args.template == "auto" and layout == "cot"):
        return {"prompt": f"Question:\n{question.strip()}\nAnswer reasoning:\n"}
    if args.template == "alpaca":
        return {"prompt": alpaca_prompt(question, context)}
    if args.template == "chat" or layout in ("instruction", "question"):
        return {"instruction": question, "input": context}
    return {"prompt": question}


def _answer_names(layout: str, args: DataArgs) -> Sequence[str]:
    """The fields that may hold a layout's answer, the first one found being it."""
    if layout == "template":
        names = dict.fromkeys([*chain(*ANSWER_FIELDS.values()), "label"])
        return [name for name in names if name not in template_fields(args.template)]
    return ANSWER_FIELDS.get("question" if layout == "cot" else layout, [layout])


def standardise(row: Row, args: DataArgs, needs_answer: bool) -> tuple[Row, list[str]]:
    """A row's prompt in a standard form, with the fields that weigh, group or judge its answer; and its answers."""
    layout = _layout(row, args)
    standard = _prompt_of(row, layout, args)
    names = template_fields(args.target) or _answer_names(layout, args)
    answer = next((row[name] for name in names if name in row), None)
    if layout == "messages":
        turns = standard["messages"]
        answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    elif not row.keys() & names:
        if needs_answer:
            raise Mistake(f"training needs an answer ({' or '.join(names)}), but found {list(row)}; see --target")
    elif template_fields(args.target):
        lone = re.fullmatch(r"\{([^{}]+)\}", args.target)  # A lone field may be a list of references.
        answer = look_up(lone[1], row) if lone else fill_template(args.target, row)
    elif layout == "cot":
        reasoning, _, value = as_text(answer).rpartition("####")
        reasoning, standard["value"] = (as_text(row.get("answer_cot")) or reasoning).strip(), value.strip()
        in_words = reasoning and "def solution(" not in reasoning
        answer = reasoning + COT_MARKER + standard["value"] if in_words else reasoning
    standard |= {name: as_text(row.get(name)) for name in (*GROUP_FIELDS, "response_split") if as_text(row.get(name))}
    with blame("the field `weights` must be a number", ValueError):
        standard["weights"] = float(as_text(row.get("weights")) or 1)
    answers = map(as_text, answer if isinstance(answer, list) and layout != "text" else [answer])
    return standard, [_label_word(text, args.labels) if args.labels else text for text in answers if text.strip()]
