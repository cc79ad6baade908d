"""Rows as runs of format 1 encode them, so that those runs resume. It must never change, and no new run uses it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

from ..aliases import Row
from ..args import DataArgs
from ..errors import Mistake, blame
from ..fields import as_text, fill_template, look_up, template_fields
from .examples import Example, remove_middle
from .layouts import ANSWER_FIELDS, COT_MARKER, GROUP_FIELDS, alpaca_prompt, label_word

_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_MARKER = "\ue000\ue001"  # stands in for a reply, to show where the template puts it


def end_of_turn(tokenizer: Any) -> int:
    """The special token that follows a reply, or else the tokenizer's end token."""
    if not tokenizer.chat_template:
        return tokenizer.eos_token_id
    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
    with blame("the tokenizer's chat template refuses a conversation", Exception):
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    ids = tokenizer.encode(text.partition("\ue000")[2].strip(), add_special_tokens=False)[:1]
    if ids and not tokenizer.decode(ids, skip_special_tokens=True):
        return ids[0]
    return tokenizer.eos_token_id


def _turns(row: Row) -> list[Row]:
    found = row.get("messages") or row["conversations"]
    preamble = [as_text(row.get("system")), as_text(row.get("tools"))]
    system = "\n\n".join(text for text in preamble if text not in ("", "[]"))
    turns = [{"role": "system", "content": system}] if system else []
    for turn in json.loads(found) if isinstance(found, str) else found:
        turn = {name.strip().lower(): value for name, value in dict(turn).items()}
        role = as_text(turn.get("role") or turn["from"]).strip().lower()
        role = _ROLES.get(role, role)
        content = as_text(turn["content"] if "content" in turn else turn["value"])
        if role not in ("system", "user", "assistant", "tool") or turn.get("tool_calls"):
            raise Mistake(f"--row-format 1 can't read the turn by {role!r}")
        if as_text(turn.get("weight")) not in ("", "1"):
            raise Mistake("--row-format 1 can't read a turn's `weight`")
        turns.append({"role": role, "content": content.strip()})
    return turns


def _layout(row: Row, args: DataArgs) -> str:
    if template_fields(args.template):
        return "template"
    if row.get("messages") or row.get("conversations"):
        return "messages"
    answered = [name for name, answers in ANSWER_FIELDS.items() if name in row and row.keys() & answers]
    present = [name for name in (*answered, "text", *ANSWER_FIELDS) if name in row]
    if not present:
        raise Mistake(f"found the fields {list(row)}, but no prompt, instruction, question, source, text or messages")
    layout = present[0]
    if layout == "text" and (args.labels or "text" not in (template_fields(args.target) or ["text"])):
        raise Mistake("a row of `text` has no prompt for --target or --labels to answer; add --template '{text}'")
    has_value = "answer_value" in row or re.search(r"####[^\w\n]*\d[\d,.]*\s*$", str(row.get("answer")))
    return "cot" if layout == "question" and has_value else layout


def _standard_prompt(row: Row, layout: str, args: DataArgs) -> Row:
    if layout == "template":
        return {"prompt": fill_template(args.template, row)}
    if layout == "messages":
        with blame("a conversation is a list of turns with role and content", ValueError, LookupError, TypeError):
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
    if template_fields(args.target):
        return template_fields(args.target)
    if layout == "template":
        names = dict.fromkeys([*chain(*ANSWER_FIELDS.values()), "label"])
        return [name for name in names if name not in template_fields(args.template)]
    return ANSWER_FIELDS.get("question" if layout == "cot" else layout, [layout])


def _standardise(row: Row, args: DataArgs, needs_answer: bool) -> tuple[Row, list[str]]:
    """The order of the standard row's keys is part of a stored run's digest."""
    layout = _layout(row, args)
    standard = _standard_prompt(row, layout, args)
    names = _answer_names(layout, args)
    answer = next((row[name] for name in names if name in row), None)
    if layout == "messages":
        turns = standard["messages"]
        answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    elif not row.keys() & names:
        if needs_answer:
            raise Mistake(f"training needs an answer ({' or '.join(names)}), but found {list(row)}; see --target")
    elif template_fields(args.target):
        lone = re.fullmatch(r"\{([^{}]+)\}", args.target)
        answer = look_up(lone[1], row) if lone else fill_template(args.target, row)
    elif layout == "cot":
        reasoning, _, value = as_text(answer).rpartition("####")
        standard["value"] = value.strip()
        answer = (as_text(row.get("answer_cot")) or reasoning).strip()
        if answer and "def solution(" not in answer:
            answer += COT_MARKER + standard["value"]

    for name in (*GROUP_FIELDS, "response_split"):
        if as_text(row.get(name)):
            standard[name] = as_text(row[name])
    with blame("the field `weights` must be a number", ValueError):
        standard["weights"] = float(as_text(row.get("weights")) or 1)
    if layout == "text" or not isinstance(answer, list):
        answer = [answer]
    answers = [text for text in map(as_text, answer) if text.strip()]
    if args.labels:
        answers = [label_word(text, args.labels) for text in answers]
    return standard, answers


def _ids(model: Any, text: str, special: bool = False) -> list[int]:
    return model.tokenizer.encode(text, add_special_tokens=special)


def _prompt(model: Any, args: DataArgs, row: Row) -> tuple[Example, int]:
    """The example without its answer, and the token that is to end the answer."""
    tokenizer = model.tokenizer
    end = tokenizer.eos_token_id
    turns = row.get("messages", [])
    if "instruction" in row and (tokenizer.chat_template or args.template == "chat"):
        turns = [{"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()}]
    if not turns:
        text = alpaca_prompt(row["instruction"], row["input"]) if "instruction" in row else row.get("prompt", "")
        return Example(_ids(model, text, special=True), [], text=text, row=row), end

    replies = [turn["content"] for turn in turns if turn["role"] == "assistant"]
    marked = [turn | {"content": _MARKER} if turn["role"] == "assistant" else turn for turn in turns]
    if tokenizer.chat_template:
        with blame("the tokenizer's chat template refuses this conversation", Exception):
            frame = tokenizer.apply_chat_template(marked, tokenize=False, add_generation_prompt=True)
        end = model.end_of_turn
    else:
        frame = "".join(f"<|{turn['role']}|>\n{turn['content']}\n" for turn in marked) + "<|assistant|>\n"
        frame = frame.replace("\ue001", "\ue001" + tokenizer.eos_token)
    text, *gaps = frame.split(_MARKER)
    if len(gaps) != len(replies):
        raise Mistake("the tokenizer's chat template leaves out or repeats a reply")

    ids = _ids(model, text, special=not tokenizer.chat_template)
    learned: list[int] = []
    for reply, gap in zip(replies, gaps, strict=True):
        reply_ids = _ids(model, reply)
        gap_ids = _ids(model, gap)
        closing = gap_ids.index(end) + 1 if end in gap_ids[:2] else 0
        learned += range(len(ids), len(ids) + len(reply_ids) + closing)
        ids += reply_ids + gap_ids
        text += reply + gap
    if model.seq2seq:
        ids, learned = _ids(model, text, special=True), []
    return Example(ids, [], learned, text, row=row), end


def encode(encoder: Any, row: Row, training: bool, notes: Counter[str]) -> list[Example]:
    """What calling an `Encoder` gives."""
    model, args = encoder.model, encoder.args
    needs_answer = training and encoder.needs_answer
    standard, answers = _standardise(row, args, needs_answer)
    example, end = _prompt(model, args, standard)
    budget = args.max_new_tokens
    if answers:
        example.answer = _ids(model, answers[0])
        example.answer += [] if row.get("unfinished") is True else [end]
    if "text" in standard:
        if encoder.needs_prompt:
            raise Mistake("a row of plain `text` has no prompt to answer; try --columns prompt=text")
        ids = _ids(model, "".join(answers), special=True)
        if ids[-1:] != [end]:
            ids.append(end)
        example.prompt, example.answer = ids[:1], ids[1:]
        budget += args.max_prompt_length - 1
    elif not example.text.strip():
        raise Mistake("the prompt is empty; fill it in or remove the row")
    else:
        example.references = [standard["value"]] if standard.get("value") else answers
    if needs_answer and not example.answer and not example.learned:
        notes["dropped for an empty answer"] += 1
        return []

    if len(example.prompt) > args.max_prompt_length:
        if training and not model.seq2seq:
            notes[f"dropped for a prompt over --max-prompt-length {args.max_prompt_length}"] += 1
            return []
        notes["with the prompt shortened"] += 1
        remove_middle(example, args.max_prompt_length)
    if len(example.answer) > budget:
        notes["with the answer cut"] += 1
        del example.answer[budget:]
    if not example.answer and not example.references:
        notes["with no answer"] += 1
    return [example]
