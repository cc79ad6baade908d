"""Where the replies stand in the text that a chat template has written.

A template may rewrite a reply, and writes it otherwise once later turns follow. So the other turns are marked, the
conversation is written again, and each reply is sought between the marks. The marks never reach the model.
"""

from __future__ import annotations

import json
import re

from ..aliases import Row
from ..errors import Mistake
from .template import Template, parting

_MARK = re.compile(r"zq0(\d+)mark")


def length_through_end(template: Template, text: str, turn: Row) -> int | None:
    """How far a reply's end token is from its start. The reply's own text may quote some end tokens before that."""
    if not template.ends:
        return None
    pattern = re.compile("|".join(map(re.escape, template.ends)))
    ends = [found.end() for found in pattern.finditer(text)]
    if not ends:
        return None
    quoted = pattern.findall(json.dumps(turn, ensure_ascii=False, default=str))
    return ends[min(len(quoted), len(ends) - 1)]


class Places:
    """`text` is what the template makes of the turns and tools, with the generation prompt if `cued`."""

    def __init__(self, template: Template, turns: list[Row], tools: list[Row] | None, text: str, cued: bool) -> None:
        self._template = template
        self._tools = tools
        self._text = text
        for share in (1, 0.5):  # Some templates look at how a turn ends, and then the mark goes in its middle.
            self._turns = [_with_mark(turn, number, share) for number, turn in enumerate(turns)]
            pieces = _MARK.split(template.render(self._turns, tools, cued))
            if "".join(pieces[::2]) == text:
                break
        else:
            raise self._refusal()

        self._marks: dict[int, int] = {}  # where in `text` each turn's mark would be
        place = 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            place += len(piece)
            self._marks[int(number)] = place

    def _refusal(self) -> Mistake:
        return Mistake(f"can't find where the chat template of {self._template.name} puts this conversation's replies")

    def answers_something(self, number: int) -> bool:
        """A greeting that opens the conversation doesn't."""
        return any(turn["role"] in ("user", "tool") for turn in self._turns[:number])

    def span(self, number: int) -> tuple[int, int]:
        """Where an earlier reply starts, and where what closes it ends."""
        start, _ = self.start(number)
        later = [place for other, place in self._marks.items() if other > number and place > start]
        stretch = self._text[start : min(later, default=None)]
        turn = self._turns[number]

        length = length_through_end(self._template, stretch, turn)
        if length:
            return start, start + length
        content = turn["content"].strip()
        closing = self._template.earlier_closing
        if content in stretch:
            length = stretch.index(content) + len(content)
            if closing in stretch[length:]:
                length = stretch.index(closing, length) + len(closing)
            return start, start + length
        if closing and closing in stretch:  # The template has rewritten the content.
            return start, start + stretch.index(closing) + len(closing)
        raise self._refusal()

    def start(self, number: int) -> tuple[int, int]:
        """Where the text and a reply's own generation prompt part ways: in the one, and in the other."""
        prompt = self._template.render(self._turns[:number], self._tools, cued=True)
        marks = [found for found in _MARK.finditer(prompt) if int(found[1]) in self._marks]
        if not marks:
            raise self._refusal()
        place = self._marks[int(marks[-1][1])]
        lead = prompt[marks[-1].end() :]
        if self._turns[number - 1]["role"] == "assistant":  # Go on from the end of that reply.
            _, place = self.span(number - 1)
            closings = [*self._template.ends, self._template.earlier_closing]
            ends = [lead.rindex(closing) + len(closing) for closing in closings if closing and closing in lead]
            lead = lead[max(ends, default=0) :]

        shared = parting(lead, self._text[place : place + len(lead)])
        return place + shared, len(_MARK.sub("", prompt)) - len(lead) + shared


def _with_mark(turn: Row, number: int, share: float) -> Row:
    if turn["role"] == "assistant":
        return turn
    content = turn["content"]
    place = int(len(content.rstrip()) * share)
    return turn | {"content": f"{content[:place]}zq0{number}mark{content[place:]}"}
