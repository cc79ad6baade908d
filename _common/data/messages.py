"""Reads conversations in the common layouts into one form, and sets the size limits of a row.

A turn has `role` (system, user, assistant or tool) and `content`, which is text. A reply may have `reasoning_content`,
`tool_calls`, and `loss: False`. Its other fields go to the chat template as they are.
"""

import json
import re
from contextlib import suppress
from itertools import groupby
from typing import Any

from ..errors import Mistake
from ..format_strings import as_text, parsed_cell
from ..types import Numeral, Row

MAX_ROW_CHARACTERS = 4_000_000
MAX_JSON_CHARACTERS = 500_000_000  # of a file that is one JSON document, and so is parsed whole
MAX_DEPTH = 100  # of lists and objects in a row
MAX_TURNS = 2000
MAX_REPLIES_IN_A_ROW = 100

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "function_call"),
    "tool": ("tool", "observation", "function", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_LOSS_FIELDS = ("loss", "weight", "loss_weight", "train")
_READ = {"role", "from", "content", "value", "tool_calls", "function_call", *_REASONING_FIELDS, *_LOSS_FIELDS}
_SHAPE = "a conversation is a list of turns with role and content"
_LIKE_TURNS = re.compile(r"""\s*\[\s*\{.*['"](role|from)['"]\s*:\s*['"](user|human|assistant|gpt)['"]""", re.S | re.I)


def structured(value: Any, what: str) -> Any:
    """A field that holds JSON, whether as such or in a string, as a table's cell must."""
    value = parsed_cell(value, takes_json=False)
    if not isinstance(value, str):
        return with_numbers(value)
    try:
        return json.loads(value, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise Mistake(f"{what}: {error}") from None


def without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    """A JSON object. Of a key that is given twice, `json` would keep the last value without a word."""
    found = dict(pairs)
    for key, value in pairs if len(found) < len(pairs) else ():
        if value is not found[key] and value != found[key]:
            raise Mistake(f"the key {key[:80]!r} is given twice in one object")
    return found


def with_numbers(value: Any) -> Any:
    """The files' readers keep JSON numbers as text, which is wrong within a tool call."""
    if isinstance(value, Numeral):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: with_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    return value


def _parsed_or_text(value: Any) -> Any:
    """For fields that may be JSON or free text."""
    with suppress(Mistake):
        return structured(value, "")
    return value


def is_conversation(value: Any) -> bool:
    """Text that begins like a list of turns counts as one, so that broken JSON is refused and not trained on."""
    if isinstance(value, str):
        return bool(_LIKE_TURNS.match(value))
    if not isinstance(value, list) or not value or not isinstance(value[0], dict):
        return False
    return not {"role", "from"}.isdisjoint(name.strip().lower() for name in value[0])


def read_turns(conversation: Any) -> list[Row]:
    """Turns in OpenAI's or ShareGPT's layout."""
    if isinstance(conversation, str):
        conversation = structured(conversation, "a conversation in a string must be JSON")
    if not isinstance(conversation, list):
        raise Mistake(_SHAPE)
    turns: list[Row] = []
    for given in conversation:
        if not isinstance(given, dict):
            raise Mistake(f"{_SHAPE}, but one is {str(given)[:50]!r}")
        fields = {name.strip().lower(): value for name, value in given.items()}
        turn = _read_turn(fields)
        calls = turns[-1].get("tool_calls", []) if turns else []
        if turn["role"] == "tool" and "from" in fields and len(calls) == 1:
            turn.setdefault("name", calls[0]["function"]["name"])  # ShareGPT doesn't say whose result it is.
        turns.append(turn)
    return _within_limits(turns)


def _within_limits(turns: list[Row]) -> list[Row]:
    if len(turns) > MAX_TURNS:
        raise Mistake(f"the conversation has {len(turns):,} turns, over the limit of {MAX_TURNS:,}; split it")
    for role, run in groupby(turn["role"] for turn in turns):
        if role == "assistant" and len(list(run)) > MAX_REPLIES_IN_A_ROW:
            raise Mistake(f"the conversation has over {MAX_REPLIES_IN_A_ROW} replies in a row; join them")
    return turns


def _read_turn(fields: Row) -> Row:
    speaker = as_text(fields.get("role") or fields.get("from")).strip().lower()
    if not speaker or not fields.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise Mistake(f"{_SHAPE}, but one has {list(fields)}")
    if speaker not in _ROLE_OF:
        raise Mistake(f"can't read the turn by {speaker!r}; give text by system, user, assistant or tool")
    role = _ROLE_OF[speaker]
    content = fields.get("content")
    if content is None:
        content = fields.get("value")
    if isinstance(content, list) and role == "assistant":
        reasoning = [part for part in content if isinstance(part, dict) and part.get("type") in _REASONING_FIELDS]
        content = [part for part in content if part not in reasoning]
        if reasoning:
            fields["reasoning_content"] = "".join(_text_of_part(part | {"type": "text"}) for part in reasoning)

    turn: Row = {"role": role, "content": _content(content, role)}
    if speaker == "function_call":
        with suppress(Mistake):  # A call that isn't JSON stays text.
            turn |= {"tool_calls": _read_calls(turn["content"]), "content": ""}
    if role == "assistant":
        turn |= _reply_fields(fields)
    for name, value in fields.items():
        if name not in _READ and value is not None:
            turn[name] = with_numbers(value)
    return turn


def _content(content: Any, role: str) -> str:
    """Text, or a list of text parts, which are joined with nothing between as chat templates join them."""
    is_parts = isinstance(content, list) and any(isinstance(part, dict) and "type" in part for part in content)
    if is_parts and (role != "tool" or all(map(_is_text_part, content))):
        return "".join(map(_text_of_part, content))
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(with_numbers(content), ensure_ascii=False, default=str)
    return as_text(content)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("text", "input_text", "output_text")


def _text_of_part(part: Any) -> str:
    if not isinstance(part, dict):
        return as_text(part)
    names = [name for name in ("text", "value", *_REASONING_FIELDS) if part.get(name) is not None]
    if not _is_text_part(part) or not names:
        raise Mistake(f"a turn has a part of type {part.get('type')!r} with {list(part)}, and only text can be read")
    return as_text(part[names[0]])


def _reply_fields(fields: Row) -> Row:
    found: Row = {}
    for name in _REASONING_FIELDS:
        if as_text(fields.get(name)).strip():
            found.setdefault("reasoning_content", as_text(fields[name]))
    calls = _read_calls(fields.get("tool_calls") or fields.get("function_call") or [])
    if calls:
        found["tool_calls"] = calls
    for name in _LOSS_FIELDS:
        value = as_text(fields.get(name)).strip().lower()
        if value in ("0", "0.0", "false"):
            found["loss"] = False
        elif value not in ("", "1", "1.0", "true"):
            raise Mistake(f"a turn's `{name}` is {value[:50]}, but a reply is trained or not: write 1 or 0")
    return found


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_function(item: Any) -> Row | None:
    """A tool or a call inside the `function` wrapper that chat templates expect, and that many files leave out."""
    if not isinstance(item, dict):
        return None
    if not isinstance(item.get("function"), dict):
        item = {"type": "function", "function": item}
    if not isinstance(item["function"].get("name"), str):
        return None
    return {name: value for name, value in item.items() if value is not None}


def _read_calls(given: Any) -> list[Row]:
    calls = []
    for item in _as_list(structured(given, "`tool_calls` is not JSON")):
        call = _as_function(item)
        if call is None:
            raise Mistake(f"a tool call needs a `name` and `arguments`, but one is {str(item)[:100]}")
        function = call["function"]
        arguments = _parsed_or_text(function.get("arguments", function.get("parameters")) or {})
        calls.append(call | {"function": {"name": function["name"], "arguments": arguments}})
    return calls


def tools_as_text(tools: Any) -> str:
    """A row's `tools`, or nothing if it lists none."""
    tools = parsed_cell(tools, takes_json=False)
    if tools and isinstance(tools, dict | list):
        return json.dumps(with_numbers(tools), ensure_ascii=False, default=str)
    text = as_text(tools or "")
    return "" if text.strip() in ("", "[]", "null") else text


def tool_schemas(text: str) -> list[Row]:
    """The tools that a text lists, or none if it is free text."""
    schemas = [_as_function(item) for item in _as_list(_parsed_or_text(text))]
    return [] if None in schemas else list(filter(None, schemas))


def as_turns(standard: Row) -> list[Row]:
    """A standard prompt as a conversation. An exchange of `history` has a third item if its reply carries no loss."""
    if "messages" in standard:
        return standard["messages"]
    turns: list[Row] = []
    if "system" in standard:
        turns.append({"role": "system", "content": standard["system"]})
    for asked, answered, *mask in standard.get("history", []):
        reply = {"role": "assistant", "content": answered} | ({"loss": False} if mask else {})
        turns += [{"role": "user", "content": asked}, reply]
    question = standard["prompt"] if "prompt" in standard else f"{standard['instruction']}\n\n{standard['input']}"
    return _within_limits([*turns, {"role": "user", "content": question.strip()}])


def calls_in_text(turn: Row) -> Row:
    """A reply whose calls follow its content, as a line of JSON each."""
    lines = [turn["content"]] if turn["content"] else []
    for call in turn.get("tool_calls", []):
        lines.append(json.dumps(call["function"], ensure_ascii=False, default=str))
    return without(turn, "tool_calls") | {"content": "\n".join(lines)}


def without(fields: Row, *names: str) -> Row:
    return {name: value for name, value in fields.items() if name not in names}


def without_loss(turns: list[Row]) -> list[Row]:
    return [turn | {"loss": False} if turn["role"] == "assistant" else turn for turn in turns]


def is_empty(turn: Row) -> bool:
    return not (turn["content"].strip() or "tool_calls" in turn or "reasoning_content" in turn)


def is_learnt(turn: Row) -> bool:
    return turn["role"] == "assistant" and turn.get("loss", True)
