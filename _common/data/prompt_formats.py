"""The prompts that we write where a model has no chat template, and the same as templates to save with it."""

import json
import string
from collections.abc import Sequence

from ..types import Row

COT = "Question:\n{}\nAnswer reasoning:\n"  # ReFT's
ASK_FOR_VALUE = 'Reason step by step, and end with "Therefore, the answer is:" and the final value.'  # of a chat model
OURS = "{# plainkd #}"  # stands in each template that a run has saved with its model

_TASK = "Below is an instruction that describes a task"
_WITH_INPUT = ", paired with an input that provides further context"
_REQUEST = ". Write a response that appropriately completes the request."


def alpaca_prompt(instruction: str, context: str, system: str = "", history: Sequence[Sequence[str]] = ()) -> str:
    parts = [system] if system else []
    parts.append(_TASK + (_WITH_INPUT if context else "") + _REQUEST)
    for asked, answered, *_ in history:
        parts += [f"### Instruction:\n{asked}", f"### Response:\n{answered}"]
    parts.append(f"### Instruction:\n{instruction}")
    if context:
        parts.append(f"### Input:\n{context}")
    return "\n\n".join([*parts, "### Response:\n"])


# The same text from a conversation. A user's message may have an `input` beside its `content`.
ALPACA_TEMPLATE = (
    "{% if messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
    + (_TASK + "{% if asked and asked[-1].input %}" + _WITH_INPUT + "{% endif %}" + _REQUEST)
    + "{% for turn in messages if turn.role != 'system' %}{% if turn.role == 'assistant' %}"
    "{{ turn.content }}{{ eos_token if loop.last }}{% else %}{{ '\\n\\n' }}### Instruction:\n{{ turn.content }}"
    "{{ '\\n\\n### Input:\\n' + turn.input if turn.input }}\n\n### Response:\n{% endif %}{% endfor %}"
)

# Tulu's, for conversations.
PLAIN_TEMPLATE = (
    "{% for turn in messages %}<|{{ turn.role }}|>\n{{ turn.content | trim }}"
    "{{ eos_token if turn.role == 'assistant' }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def cot_prompt(turns: Sequence[Row], eos_token: str) -> str:
    """What `template_of(COT)` writes."""
    forms = {"system": "{}\n\n", "user": COT, "assistant": "{}" + eos_token}
    return "".join(forms[turn["role"]].format(turn["content"]) for turn in turns)


def literal(text: str) -> str:
    """Jinja that prints a text, whatever it holds."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def template_of(format_string: str) -> str:
    """A format string as a chat template. With one field, that is a message's `content`; with more, its fields."""
    parts = list(string.Formatter().parse(format_string.replace("\\n", "\n")))
    names = {name for _, name, _, _ in parts} - {None}
    prompt = ""
    for text, name, _, _ in parts:
        prompt += literal(text)
        if name is not None:
            keys = name.replace("]", "").split("[") if len(names) > 1 else ["content"]
            prompt += "{{ turn" + "".join(f"[{key if key.isdecimal() else json.dumps(key)}]" for key in keys) + " }}"
    others = "{% elif turn.role == 'system' %}{{ turn.content }}\n\n{% else %}" + prompt
    reply = "{% if turn.role == 'assistant' %}{{ turn.content }}{{ eos_token }}"
    return "{% for turn in messages %}" + reply + others + "{% endif %}{% endfor %}"
