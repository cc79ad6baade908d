"""A conversation as its chat template writes it, and where the assistant's parts stand in that text."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from ..aliases import Row
from ..errors import Mistake
from .spelling import shared_length
from .template import END_THINK, THINK, Template
from .turns import calls_in_text, is_learnt, tool_schemas, without

_MARK = re.compile(r"zq0(\d+)mark")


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
        self.added = 0  # turns at the start that the row doesn't have
        if tools and not self.tools:
            self._put_in_system_turn(tools)
        self.prompt = template.render(self.turns, self.tools, cued=True)
        if not template.shows_text:
            raise Mistake(f"the chat template of {template.name} doesn't show a turn's text; see --template alpaca")

    def _put_in_system_turn(self, tools: str) -> None:
        if self.turns[0]["role"] == "system":
            self.turns[0] = self.turns[0] | {"content": f"{self.turns[0]['content']}\n\n{tools}"}
        else:
            self.turns.insert(0, {"role": "system", "content": tools})
            self.added = 1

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

    # --- The last reply ---

    def reply(self, turn: Row, finished: bool = True) -> Reply:
        template = self.template
        turn = self._fitted(turn)
        if template.opens_thought and not template.shows_thoughts and "reasoning_content" in turn:
            content = f"{THINK}\n{turn['reasoning_content']}\n{END_THINK}\n\n{turn['content']}"
            turn = without(turn, "reasoning_content") | {"content": content}

        whole = template.render([*self.turns, turn], self.tools)
        start, text = self._split(whole, turn)
        if _spoils_thought(turn["content"], text):
            start, text = self._as_written(turn["content"])
        length = self._length_through_end(text, turn)
        if not finished:
            return Reply(start, text[:length].rstrip().removesuffix(template.closing) if template.closing else text)
        if length:
            return Reply(start, text[:length])
        end = template.end_of_call if "tool_calls" in turn else template.end_of_turn
        return Reply(start, text.rstrip(), template.tokenizer.eos_token_id if end is None else end)

    def _split(self, whole: str, turn: Row) -> tuple[int, str]:
        """How much of the prompt stands before the reply, and the text from there on."""
        if whole.startswith(self.prompt):
            return len(self.prompt), whole[len(self.prompt) :]

        # The finished turn lacks the end of the generation prompt, or it has changed how earlier turns are written.
        found_at, start = self._start_of(len(self.turns), *self._marked([*self.turns, turn], whole, cued=False))
        return start, whole[found_at:]

    def _as_written(self, content: str) -> tuple[int, str]:
        """A reply that begins with a thought, as the model would write it after the generation prompt."""
        lead = self.template.lead
        start = len(self.prompt)
        if self.template.opens_thought:
            return start, content.lstrip().removeprefix(THINK).lstrip() + self.template.closing
        empty_thought = re.search(f"{THINK}|{END_THINK}", lead)
        if empty_thought and self.prompt.endswith(lead):
            start -= len(lead) - empty_thought.start()
        return start, content + self.template.closing

    def _length_through_end(self, text: str, turn: Row) -> int | None:
        """Where a reply's end token ends. The reply's own text may quote some before it."""
        if not self.template.ends:
            return None
        pattern = re.compile("|".join(map(re.escape, self.template.ends)))
        ends = [found.end() for found in pattern.finditer(text)]
        quoted = len(pattern.findall(json.dumps(turn, ensure_ascii=False, default=str)))
        return ends[min(quoted, len(ends) - 1)] if ends else None

    # --- Earlier replies ---

    def spans(self) -> dict[int, tuple[int, int]]:
        """Where in the prompt each earlier reply that carries loss starts and ends, by its number among the turns."""
        numbers = [number for number, turn in enumerate(self.turns) if number > self.added - 1 and is_learnt(turn)]
        if not numbers:
            return {}
        marked, marks = self._marked(self.turns, self.prompt, cued=True)[::2]
        spans = {}
        for number in numbers:
            if not any(earlier < number for earlier in marks):  # A greeting answers nothing.
                continue
            start, _ = self._start_of(number, marked, self.prompt, marks)
            limit = min([place for later, place in marks.items() if later > number], default=len(self.prompt))
            spans[number - self.added] = start, start + self._length_of(self.turns[number], self.prompt[start:limit])
        return spans

    def _length_of(self, turn: Row, text: str) -> int:
        """`text` runs from a reply's start into the next turn."""
        length = self._length_through_end(text, turn)
        if length:
            return length
        closing = self.template.earlier_closing
        if closing and closing in text:
            return text.rindex(closing) + len(closing)
        content = turn["content"].strip()
        if content not in text:
            raise Mistake(f"can't find where the chat template of {self.template.name} puts an earlier reply")
        return text.index(content) + len(content)

    def _marked(self, turns: list[Row], text: str, cued: bool) -> tuple[list[Row], str, dict[int, int]]:
        """The turns with a mark in each that isn't a reply; their true `text`; and where in it the marks would be."""
        for share in (1, 0.5):  # Some templates look at how a turn ends, and then the mark goes in its middle.
            marked = [_with_mark(turn, number, share) for number, turn in enumerate(turns)]
            pieces = _MARK.split(self.template.render(marked, self.tools, cued))
            if "".join(pieces[::2]) != text:
                continue
            marks = {}
            place = 0
            for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
                place += len(piece)
                marks[int(number)] = place
            return marked, text, marks
        raise Mistake(f"can't find where the chat template of {self.template.name} puts the replies")

    def _start_of(self, number: int, marked: list[Row], text: str, marks: dict[int, int]) -> tuple[int, int]:
        """Where a reply starts in `text`, which is where the two part ways, and in its own generation prompt."""
        prompt = self.template.render(marked[:number], self.tools, cued=True)
        anchors = [found for found in _MARK.finditer(prompt) if int(found[1]) in marks]
        if not anchors:
            raise Mistake(f"can't find where the chat template of {self.template.name} puts a reply")
        place = marks[int(anchors[-1][1])]
        lead = prompt[anchors[-1].end() :]
        if marked[number - 1]["role"] == "assistant":  # Skip the replies between, which may be written otherwise now.
            turn = marked[number - 1]
            place = self._start_of(number - 1, marked, text, marks)[0]
            place += self._length_of(turn, text[place:])
            lead = lead[max(lead.rfind(end) + len(end) for end in self.template.ends or [""]) :]
        shared = shared_length(lead, text[place : place + len(lead)])
        shared = _outside_markers(lead, shared)
        return place + shared, len(_MARK.sub("", prompt)) - len(lead) + shared


def _outside_markers(text: str, place: int) -> int:
    """<think> and </think> begin alike, but nothing starts within them."""
    for marker in re.finditer(r"<[^<>\s]+>", text):
        if marker.start() < place < marker.end():
            return marker.start()
    return place


def _with_mark(turn: Row, number: int, share: float) -> Row:
    if turn["role"] == "assistant":
        return turn
    content = turn["content"]
    place = int(len(content.rstrip()) * share)
    return turn | {"content": f"{content[:place]}zq0{number}mark{content[place:]}"}


def _with_text_arguments(call: Row) -> Row:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _spoils_thought(content: str, text: str) -> bool:
    """Whether a template has dropped the thought that a reply begins with, or closed one that is still open."""
    if not content.lstrip().startswith(THINK):
        return False
    thought = content.partition(END_THINK)[0].strip().removeprefix(THINK).strip()
    return thought not in text or END_THINK not in content
