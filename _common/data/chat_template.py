"""A chat template, and what it does with each part of a conversation, which is found by trying it."""

import json
import re
from contextlib import suppress
from datetime import date
from typing import Any

from ..errors import Mistake
from ..flags import DataArgs
from ..format_strings import as_text
from ..types import Row
from .messages import without
from .prompt_formats import PLAIN_TEMPLATE
from .token_ids import ids_of, shared_length

THINK, END_THINK = "<think>", "</think>"

_DATE_CODES = ("Y", "y", "m", "-m", "d", "-d", "e", "B", "b", "A", "a", "j", "F", "D", "x", "H", "M", "S", "T")

# Each text of these turns is one that no template holds, so it shows where the template puts it.
_SYSTEM = {"role": "system", "content": "zq9system"}
_ASKED = {"role": "user", "content": "zq1asked"}
_REPLY = {"role": "assistant", "content": "zq2reply"}
_NEXT = {"role": "user", "content": "zq3next"}
_REASONING = "zq4reasoning"
_RESULT = {"role": "tool", "name": "zq5tool", "tool_call_id": "zq6callid", "content": "zq7result"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "zq5tool", "description": "x", "parameters": _PARAMETERS}}]


def _call(arguments: Any) -> Row:
    call = {"type": "function", "id": "zq6callid", "function": {"name": "zq5tool", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _after(text: str, marker: str, until: str = "\0") -> str:
    return text.partition(marker)[2].partition(until)[0]


def parting(first: str, second: str) -> int:
    """The length of two texts' common prefix, which never ends inside a marker such as <think> or </think>."""
    shared = shared_length(first, second)
    for marker in re.finditer(r"<[^<>\s]+>", first):
        if marker.start() < shared < marker.end():
            return marker.start()
    return shared


def _variables(pairs: tuple[str, ...]) -> Row:
    """A value is JSON if it can be, so that `false` is false."""
    variables = {}
    for pair in pairs:
        name, _, text = pair.partition("=")
        variables[name.strip()] = text
        with suppress(ValueError):
            variables[name.strip()] = json.loads(text.lower() if text in ("True", "False") else text)
    return variables


def _clock(day: str) -> str:
    """Jinja that replaces the `strftime_now` which transformers gives to templates with one for a fixed date."""
    fixed = date.fromisoformat(day) if day else date.today()
    filters = [f' | replace("%{code}", "{fixed.strftime("%" + code)}")' for code in _DATE_CODES]
    return "{% macro strftime_now(form) %}{{ form" + "".join(filters) + " }}{% endmacro %}\n"


class Template:
    """`name` is the model's, for messages. `end_ids` are the known stop tokens, and `variables` a row's own."""

    def __init__(self, name: str, tokenizer: Any, args: DataArgs, end_ids: list[int], variables: Row) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.variables = _variables(args.chat_variables) | variables
        self._clock = _clock(args.template_date)
        added = tokenizer.added_tokens_decoder.items()
        self._markers = {index: token.content for index, token in added if token.content.strip()}
        if tokenizer.unk_token_id not in end_ids:  # GPT-2 has one token for both.
            self._markers.pop(tokenizer.unk_token_id, None)
        self.end_ids = [index for index in end_ids if index in self._markers]
        self.shows_system = _SYSTEM["content"] in self._try([_SYSTEM, _ASKED], prompted=True)
        self._try_a_reply()
        self._try_reasoning()
        self._try_tools()
        self.ends = [self._markers[index] for index in self.end_ids]  # as text

    def source(self, tools: list[Row] | None = None) -> str:
        source = PLAIN_TEMPLATE
        if self.tokenizer.chat_template:
            source = self.tokenizer.get_chat_template(tools=tools)
        return self._clock + source if "strftime_now" in source else source

    def render(self, turns: list[Row], tools: list[Row] | None = None, prompted: bool = False) -> str:
        """`prompted` adds the generation prompt."""
        messages = []
        for turn in turns:
            message = without(turn, "loss")
            if "reasoning_content" in turn:
                message["thinking"] = turn["reasoning_content"]  # gpt-oss's name for it
            messages.append(message)
        try:
            options = {"tools": tools, "chat_template": self.source(tools), "add_generation_prompt": prompted}
            return as_text(self.tokenizer.apply_chat_template(messages, tokenize=False, **options, **self.variables))
        except Exception as error:
            raise Mistake(f"the chat template of {self.name} refuses this conversation: {error}") from None

    def _try(self, turns: list[Row], tools: list[Row] | None = None, prompted: bool = False) -> str:
        with suppress(Mistake):
            return self.render(turns, tools, prompted)
        return ""

    def _markers_in(self, text: str) -> list[int]:
        return [index for index in ids_of(self.tokenizer, text) if index in self._markers]

    def _through(self, text: str, index: int | None) -> str:
        """The text up to and including a marker. Without a marker, the text without trailing whitespace."""
        if index is None:
            return text.rstrip()
        before, marker, _ = text.partition(self._markers[index])
        return before + marker

    def _try_a_reply(self) -> None:
        prompt = self._try([_ASKED], prompted=True)
        finished = self._try([_ASKED, _REPLY])
        self.shows_text = _ASKED["content"] in prompt and _REPLY["content"] in finished
        self.head = prompt.partition(_ASKED["content"])[0]  # what comes before the user's first word
        self.lead = _after(prompt, _ASKED["content"])  # from the user's last word to where sampling starts
        before_reply = _after(finished, _ASKED["content"], _REPLY["content"])
        self.opening = before_reply[parting(self.lead, before_reply) :]  # what a reply has before its text

        last = _after(finished, _REPLY["content"])
        earlier = _after(self._try([_ASKED, _REPLY, _NEXT]), _REPLY["content"], _NEXT["content"])
        closers = self._markers_in(last)
        shared = self._markers_in(last[: shared_length(last, earlier)])
        if shared and last != self.lead:  # Some close a turn twice. Some always add the next turn's header.
            closers = shared[-1:]
        self._next_turn_closes = not last.strip()
        if self._next_turn_closes:  # GLM's reply ends with <|user|>.
            closers = self._markers_in(earlier)
        self.end_of_turn: int | None = closers[0] if closers else None
        self.closing = self._through(last, self.end_of_turn)  # what a reply has after its text
        self._add_end(self.end_of_turn)

        # An earlier reply may end otherwise than the last one does.
        self.earlier_closing = self.closing if earlier.startswith(self.closing) else ""
        self._earlier_end = None
        if self.closing and not self.earlier_closing and self._markers_in(earlier):
            self._earlier_end = self._markers_in(earlier)[0]
            self.earlier_closing = self._through(earlier, self._earlier_end)

    def _add_end(self, index: int | None) -> None:
        if index is not None and index not in self.end_ids:
            self.end_ids.append(index)

    def _try_reasoning(self) -> None:
        text = self._try([_ASKED, _REPLY | {"reasoning_content": _REASONING}])
        self.shows_reasoning = _REASONING in text
        self.before_reasoning = _after(text, _ASKED["content"], _REASONING).removeprefix(self.lead)
        self.after_reasoning = _after(text, _REASONING, _REPLY["content"])
        if self._earlier_end not in self._markers_in(self.after_reasoning):
            self._add_end(self._earlier_end)  # In gpt-oss it also ends reasoning, and sampling must go on.

        self.opened_reasoning = ""  # the end of the generation prompt, if that opens reasoning
        if self.lead.rstrip().endswith(THINK):
            self.opened_reasoning = self.lead[self.lead.rindex(THINK) :]
        content = f"{THINK}\n{_REASONING}\n{END_THINK}\n\n{_REPLY['content']}"
        text = _after(self._try([_ASKED, _REPLY | {"content": content}]), _ASKED["content"])
        self.doubles_reasoning = text.count(END_THINK) > 1

    def _try_tools(self) -> None:
        self.shows_tools = "zq5tool" in self._try([_ASKED], _TOOLS, prompted=True)
        self.arguments = None  # the type in which the template takes a call's arguments, if it shows calls
        call = _REPLY
        for arguments in ('{"x": "zq8value"}', {"x": "zq8value"}):
            if "zq8value" in self._try([_ASKED, _call(arguments)], _TOOLS):
                self.arguments = type(arguments)
                call = _call(arguments)
        answered = self._try([_ASKED, call, _RESULT], _TOOLS, prompted=True)
        self.shows_results = _RESULT["content"] in answered

        self.end_of_call = self.end_of_turn
        last = _after(self._try([_ASKED, call], _TOOLS), "zq8value")
        closers = self._markers_in(last)
        if not self.arguments or not set(closers).isdisjoint(self.end_ids):
            return
        closers = closers[-1:] if self.end_of_turn is not None else []
        if self._next_turn_closes:
            closers = self._markers_in(_after(answered, "zq8value")[len(last) :])
        if closers:
            self.end_of_call = closers[0]
            self._add_end(closers[0])

    def text_of_reply(self, text: str) -> str:
        """What a model wrote, without the template's markers. If the generation prompt had <think>, it is put back."""
        closing = self.closing
        for end in self.ends:
            closing = closing.replace(end, "")
            text = text.removesuffix(end)
        if closing.strip():
            text = text.removesuffix(closing)
        if self.opening.strip() and text.startswith(self.opening):
            return text.removeprefix(self.opening)
        if END_THINK in text and THINK not in text:
            return self.opened_reasoning + text
        return text

    def turn_of(self, text: str) -> Row:
        """A reply's text as a turn. Reasoning in markers that only this template knows gets a field of its own."""
        is_marked = self.shows_reasoning and self.before_reasoning.strip() and END_THINK not in self.after_reasoning
        if not is_marked or not text.startswith(self.before_reasoning):
            return {"role": "assistant", "content": text}
        reasoning, _, content = text.removeprefix(self.before_reasoning).partition(self.after_reasoning)
        return {"role": "assistant", "content": content, "reasoning_content": reasoning}

    def behaviour(self) -> list[Any]:
        """Everything that affects how a conversation is written, for comparing and hashing templates."""
        return [self.source(), self.source(_TOOLS), self.variables, self.sample()]

    def sample(self) -> str:
        """The prompt of a short conversation."""
        return self._try([_ASKED, _REPLY, _NEXT], prompted=True)
