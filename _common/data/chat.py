"""A conversation as its chat template writes it, and where the assistant's parts stand in that text."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from ..aliases import Row
from ..errors import Mistake
from .locating import Places, length_through_end
from .template import END_THINK, THINK, Template
from .turns import calls_in_text, is_learnt, tool_schemas, without


@dataclass
class Reply:
    """A conversation's last turn, as text."""

    start: int  # how much of the prompt comes before it: all, unless the finished turn lacks the prompt's end
    text: str
    end: int | None = None  # the end token that must follow, if the text has none


class Chat:
    """The turns before an answer. `tools` is text, which may be JSON."""

    def __init__(self, template: Template, turns: list[Row], tools: str = "") -> None:
        self.template = template
        self.tools = None
        if tools and template.shows_tools:
            self.tools = tool_schemas(tools) or None
        self.turns = [self._fitted(turn) for turn in turns]
        self._added = 0  # turns at the start that the row doesn't have
        if tools and not self.tools:
            self._put_in_text(tools)
        self.prompt = template.render(self.turns, self.tools, cued=True)
        if not template.shows_text:
            raise Mistake(f"the chat template of {template.name} doesn't show a turn's text; see --template alpaca")

    def _put_in_text(self, tools: str) -> None:
        first = self.turns[0]
        if first["role"] == "system":
            self.turns[0] = first | {"content": f"{first['content']}\n\n{tools}"}
        elif self.template.shows_system:
            self.turns.insert(0, {"role": "system", "content": tools})
            self._added = 1
        else:
            self.turns[0] = first | {"content": f"{tools}\n\n{first['content']}"}

    def _fitted(self, turn: Row) -> Row:
        """A turn in the form in which the template shows all of it."""
        template = self.template
        if turn["role"] == "tool" and not template.shows_results:
            return turn | {"role": "user"}
        if turn["role"] != "assistant":
            return turn
        content = turn["content"]
        for end in template.ends:  # The template closes the turn itself.
            if content.rstrip().endswith(end):
                content = content.rstrip().removesuffix(end)
        turn = turn | {"content": content}
        if template.doubles_thoughts and template.shows_thoughts and END_THINK in content:
            thought, _, content = content.partition(END_THINK)
            turn |= {"reasoning_content": thought.strip().removeprefix(THINK).strip(), "content": content.lstrip()}
        if "tool_calls" in turn and template.arguments is None:
            return calls_in_text(turn)
        if "tool_calls" in turn and template.arguments is str:
            return turn | {"tool_calls": [_with_text_arguments(call) for call in turn["tool_calls"]]}
        return turn

    def reply(self, turn: Row, finished: bool = True) -> Reply:
        """A reply that isn't `finished` stops at its last word."""
        template = self.template
        turn = self._fitted(turn)
        if template.opened_thought and not template.shows_thoughts and "reasoning_content" in turn:
            content = f"{THINK}\n{turn['reasoning_content']}\n{END_THINK}\n\n{turn['content']}"
            turn = without(turn, "reasoning_content") | {"content": content}

        whole = template.render([*self.turns, turn], self.tools)
        start, text = self._split(whole, turn)
        if _spoils_thought(turn["content"], text):
            start, text = self._as_written(turn["content"])
        length = length_through_end(template, text, turn)
        if not finished:
            return Reply(start, _left_open(template, text[:length], turn))
        if length:
            return Reply(start, text[:length])
        end = template.end_of_call if "tool_calls" in turn else template.end_of_turn
        return Reply(start, text.rstrip(), template.tokenizer.eos_token_id if end is None else end)

    def _split(self, whole: str, turn: Row) -> tuple[int, str]:
        """How much of the prompt stands before the reply, and the text from there on."""
        if whole.startswith(self.prompt):
            return len(self.prompt), whole[len(self.prompt) :]

        # The finished turn lacks the end of the generation prompt, or it has changed how earlier turns are written.
        places = Places(self.template, [*self.turns, turn], self.tools, whole, cued=False)
        found_at, start = places.start(len(self.turns))
        return start, whole[found_at:]

    def _as_written(self, content: str) -> tuple[int, str]:
        """A reply that begins with a thought, as the model would write it after the generation prompt."""
        lead = self.template.lead
        start = len(self.prompt)
        if self.template.opened_thought:
            return start, content.lstrip().removeprefix(THINK).lstrip() + self.template.closing
        empty_thought = re.search(f"{THINK}|{END_THINK}", lead)
        if empty_thought and self.prompt.endswith(lead):
            start -= len(lead) - empty_thought.start()
        return start, content + self.template.closing

    def spans(self) -> dict[int, tuple[int, int]]:
        """Where in the prompt each earlier reply that carries loss starts and ends, by its number in the row."""
        numbers = [number for number, turn in enumerate(self.turns) if is_learnt(turn)]
        if not numbers:
            return {}
        places = Places(self.template, self.turns, self.tools, self.prompt, cued=True)
        return {number - self._added: places.span(number) for number in numbers if places.answers_something(number)}


def _with_text_arguments(call: Row) -> Row:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _left_open(template: Template, text: str, turn: Row) -> str:
    """A reply's text without what closes it, or closes its thought if it got no further."""
    closing = template.closing
    if not turn["content"] and "reasoning_content" in turn:
        closing = template.after_thought.rstrip()
    if closing and closing in text:
        return text[: text.rindex(closing)]
    return text


def _spoils_thought(content: str, text: str) -> bool:
    """Whether a template has dropped the thought that a reply begins with, or closed one that is still open."""
    if not content.lstrip().startswith(THINK):
        return False
    thought = content.partition(END_THINK)[0].strip().removeprefix(THINK).strip()
    return thought not in text or END_THINK not in content
