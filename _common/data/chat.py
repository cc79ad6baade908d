"""A conversation as its chat template writes it, and where the assistant's replies are in that text."""

import json
import re
from dataclasses import dataclass

from ..errors import Mistake
from ..types import Row
from .chat_template import END_THINK, THINK, Template, parting
from .messages import calls_in_text, is_learnt, tool_schemas, without


@dataclass
class Reply:
    """A conversation's last turn, as text."""

    start: int  # how much of the prompt comes before it: all, unless the finished turn lacks the prompt's end
    text: str
    end: int | None = None  # the stop token that must follow, if the text has none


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
        self.prompt = template.render(self.turns, self.tools, prompted=True)
        if not template.shows_text:
            raise Mistake(
                f"the chat template of {template.name} doesn't show a turn's text; see --template alpaca --raw"
            )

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
        """A turn, rewritten so that this template leaves none of it out."""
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
        if template.doubles_reasoning and template.shows_reasoning and END_THINK in content:
            reasoning, _, content = content.partition(END_THINK)
            turn |= {"reasoning_content": reasoning.strip().removeprefix(THINK).strip(), "content": content.lstrip()}
        if "tool_calls" in turn and template.arguments is None:
            return calls_in_text(turn)
        if "tool_calls" in turn and template.arguments is str:
            return turn | {"tool_calls": [_with_text_arguments(call) for call in turn["tool_calls"]]}
        return turn

    def reply(self, turn: Row, finished: bool = True) -> Reply:
        """A reply that isn't `finished` stops at its last word."""
        template = self.template
        turn = self._fitted(turn)
        if not template.shows_reasoning and "reasoning_content" in turn:
            content = f"{THINK}\n{turn['reasoning_content']}\n{END_THINK}\n\n{turn['content']}"
            turn = without(turn, "reasoning_content") | {"content": content}

        whole = template.render([*self.turns, turn], self.tools)
        found_at = start = len(self.prompt)
        if not whole.startswith(self.prompt):
            # The finished turn lacks the end of the generation prompt, or has changed how earlier turns are written.
            places = Places(template, [*self.turns, turn], self.tools, whole, prompted=False)
            found_at, start = places.start(len(self.turns))
        text = whole[found_at:]
        if _spoils_reasoning(turn["content"], text):
            start, text = self._as_written(turn["content"])
        length = length_through_end(template, text, turn)
        if not finished:
            return Reply(start, _left_open(template, text[:length], turn))
        if length:
            return Reply(start, text[:length])
        end = template.end_of_call if "tool_calls" in turn else template.end_of_turn
        return Reply(start, text.rstrip(), template.tokenizer.eos_token_id if end is None else end)

    def _as_written(self, content: str) -> tuple[int, str]:
        """A reply that begins with reasoning, as the model would write it after the generation prompt."""
        lead = self.template.lead
        start = len(self.prompt)
        if self.template.opened_reasoning:
            return start, content.lstrip().removeprefix(THINK).lstrip() + self.template.closing
        empty_reasoning = re.search(f"{THINK}|{END_THINK}", lead)
        if empty_reasoning and self.prompt.endswith(lead):
            start -= len(lead) - empty_reasoning.start()
        return start, content + self.template.closing

    def spans(self) -> dict[int, tuple[int, int]]:
        """Where in the prompt each earlier reply that carries loss starts and ends, by its number in the row."""
        numbers = [number for number, turn in enumerate(self.turns) if is_learnt(turn)]
        if not numbers:
            return {}
        places = Places(self.template, self.turns, self.tools, self.prompt, prompted=True)
        return {number - self._added: places.span(number) for number in numbers if places.answers_something(number)}


def _with_text_arguments(call: Row) -> Row:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _left_open(template: Template, text: str, turn: Row) -> str:
    """An unfinished reply's text, without the marker that ends the turn or, if it stopped there, the reasoning."""
    closing = template.closing
    if not turn["content"] and "reasoning_content" in turn:
        closing = template.after_reasoning.rstrip()
    if closing and closing in text:
        return text[: text.rindex(closing)]
    return text


def _spoils_reasoning(content: str, text: str) -> bool:
    """Whether a template has dropped the reasoning that a reply begins with, or closed it while it is still open."""
    if not content.lstrip().startswith(THINK):
        return False
    reasoning = content.partition(END_THINK)[0].strip().removeprefix(THINK).strip()
    return reasoning not in text or END_THINK not in content


# --- Finding the replies ---
# A template may rewrite a reply, and writes it otherwise once later turns follow. So the other turns are marked, the
# conversation is written again, and each reply is sought between the marks. The marks never reach the model.

_MARK = re.compile(r"zq0(\d+)mark")


def length_through_end(template: Template, text: str, turn: Row) -> int | None:
    """How far a reply's stop token is from its start. The reply's own text may quote some stop tokens before that."""
    pattern = re.compile("|".join(map(re.escape, template.ends)))
    ends = [found.end() for found in pattern.finditer(text) if found[0]]
    if not ends:
        return None
    quoted = pattern.findall(json.dumps(turn, ensure_ascii=False, default=str))
    return ends[min(len(quoted), len(ends) - 1)]


class Places:
    """`text` is what the template makes of the turns and tools, with the generation prompt if `prompted`."""

    def __init__(
        self, template: Template, turns: list[Row], tools: list[Row] | None, text: str, prompted: bool
    ) -> None:
        self._template = template
        self._tools = tools
        self._text = text
        self._spans: dict[int, tuple[int, int]] = {}
        for share in (1, 0.5):  # Some templates look at how a turn ends, and then the mark goes in its middle.
            self._turns = [_with_mark(turn, number, share) for number, turn in enumerate(turns)]
            pieces = _MARK.split(template.render(self._turns, tools, prompted))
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
        """Whether a question or a tool's result comes before this reply. An opening greeting has neither."""
        return any(turn["role"] in ("user", "tool") for turn in self._turns[:number])

    def span(self, number: int) -> tuple[int, int]:
        """Where an earlier reply starts and ends, with the marker that closes it."""
        if number not in self._spans:
            self._spans[number] = self._find_span(number)
        return self._spans[number]

    def _find_span(self, number: int) -> tuple[int, int]:
        # Writing all earlier turns for each reply would take quadratic time. Two questions and the last call will do.
        question = self._last(number, "user")
        call = max(question + 1, self._last(self._last(number, "tool"), "assistant"))
        start, _ = self.start(
            number, self._turns[self._last(question, "user") : question + 1] + self._turns[call:number]
        )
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

    def _last(self, before: int, role: str) -> int:
        return next((number for number in reversed(range(before)) if self._turns[number]["role"] == role), 0)

    def start(self, number: int, earlier: list[Row] | None = None) -> tuple[int, int]:
        """Where the text first differs from a reply's generation prompt, as an offset into each of the two."""
        prompt = self._template.render(earlier or self._turns[:number], self._tools, prompted=True)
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
