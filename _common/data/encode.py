"""From a row to the token ids of its prompt and answer, truncated only by the context or a given maximum length."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

from ..errors import Mistake
from ..flags import UNLIMITED, DataArgs
from ..format_strings import template_fields
from ..types import Row
from .batch import Example, remove_middle
from .chat import Chat
from .chat_template import END_THINK
from .layouts import GROUP_FIELDS, MASKED, Reading, is_filled, read_row
from .messages import as_turns, calls_in_text, is_empty, is_learnt, with_numbers, without
from .prompt_formats import ALPACA_TEMPLATE, ASK_FOR_VALUE, OURS, alpaca_prompt, cot_prompt
from .token_ids import framed, ids_after, ids_of, shared_length
from .tokenizer import Tokens

Encode = Callable[[Row, bool, Counter[str]], list[Example]]

# Notes that stats.py interprets. It prints all other notes as they are.
READ, UNREAD, DOUBT = "read field ", "unread field ", "doubt: "
_LOST_REASONING = DOUBT + "the model would not get the reply's `reasoning_content`; remove it, or take another model"
TOTAL, KEPT, LOST_TO_CONTEXT = "answer tokens", "answer tokens kept", "answer tokens lost to the context"


@dataclass
class Encoder:
    """Turns a row into the token ids that the model will see at inference. An example's `row` can be encoded again."""

    model: Tokens
    args: DataArgs
    needs_answer: bool = True  # to train on a row
    needs_prompt: bool = False  # refuse rows of plain text

    def __call__(self, row: Row, training: bool, notes: Counter[str]) -> list[Example]:
        """The row's examples: one, or none if it is dropped, or a long text's pieces. `notes` counts what is lost."""
        reading = read_row(row, self.args, training and self.needs_answer)
        if "prompt" in reading.standard and self.model.has_rendered(reading.standard["prompt"]):
            reading.standard["raw"] = True
        notes.update(DOUBT + doubt for doubt in reading.doubts)
        finished = str(row.get("unfinished")).lower() != "true"
        if "text" in reading.standard:
            examples = self._pieces(reading, training, finished, notes)
        else:
            examples = self._answered(reading, training, finished, notes)

        columns = with_numbers(without(row, *reading.read))
        places = dict.fromkeys(GROUP_FIELDS, "group") | dict.fromkeys(template_fields(self.args.target), "answer")
        places |= dict.fromkeys(template_fields(self.args.template), "prompt") | reading.read
        for name, value in row.items():
            if name != MASKED and is_filled(value):
                notes[f"{READ}{name} → {places[name]}" if name in places else UNREAD + name] += 1
        if len(examples) > 1:  # Each piece of a long text would otherwise have a copy of any equally long field.
            columns = {name: value for name, value in columns.items() if len(str(value)) <= 1000}
        for example in examples:
            example.columns = columns
        return examples

    def _answered(self, reading: Reading, training: bool, finished: bool, notes: Counter[str]) -> list[Example]:
        composed = compose(reading, self.model, finished)
        example = composed.example
        learns = training and self.needs_answer
        if learns and not example.answer and not example.learned:
            notes["dropped for having no answer to learn"] += 1
            return []
        total = _tokens_with_loss(example) if learns else 1  # Where no reference is trained, each row counts as one.
        notes[TOTAL] += total

        if not self._fits(example):
            by_context = self._longest_prompt(example) < self.args.max_prompt_length
            cause = "the context" if by_context else "--max-prompt-length"
            kept = 0
            if not training or self.model.seq2seq:
                notes[f"with the prompt's middle removed to fit {cause}"] += 1
                share = self.model.context if self.model.seq2seq else self.model.context * 3 // 4
                room = max(1, min(share, self._longest_prompt(example)))
                remove_middle(example, room if by_context else self.args.max_prompt_length)
            elif shorter := self._first_turns(composed):
                notes[f"truncated at a turn to fit {cause}"] += 1
                composed, example = shorter, shorter.example
                kept = min(total, _tokens_with_loss(example))
            else:
                notes[f"dropped for a prompt that doesn't fit {cause}"] += 1
            if by_context:
                notes[LOST_TO_CONTEXT] += total - kept
            if training and not self._fits(example):
                return []

        capped = min(len(example.answer), self.args.max_answer_length)
        length = min(capped, max(1, self.model.room_after(example)))
        if length < len(example.answer):
            notes["with the answer truncated"] += 1
            notes[LOST_TO_CONTEXT] += capped - length if learns else round((capped - length) / capped)
            del example.answer[length:]
        if not example.answer and not example.references:
            notes["with no answer"] += 1
        notes.update(composed.notes)
        notes[KEPT] += _tokens_with_loss(example) * learns
        return [example]

    def _longest_prompt(self, example: Example) -> int:
        """The maximum length of a prompt. In a decoder-only model it must leave room for one token of the answer."""
        return min(self.args.max_prompt_length, self.model.context_for(example) - (not self.model.seq2seq))

    def _fits(self, example: Example) -> bool:
        return len(example.prompt) + len(example.cue) <= self._longest_prompt(example)

    def _first_turns(self, whole: Composed) -> Composed | None:
        """A conversation as far as its last reply whose prompt fits, which becomes the answer."""
        standard = whole.example.row
        turns = turns_of(standard, self.model)
        others = without(standard, "messages", "prompt", "instruction", "input", "system", "history", "value")
        for number, places in reversed(whole.replies.items()):
            reply = turns[number]
            if places.start > min(self.args.max_prompt_length, self.model.context) or is_empty(reply):
                continue
            reading = Reading({"messages": turns[:number]} | others, [reply["content"]], reply)
            composed = compose(reading, self.model)
            if self._fits(composed.example):
                return composed
        return None

    def _pieces(self, reading: Reading, training: bool, finished: bool, notes: Counter[str]) -> list[Example]:
        """Plain text, in pieces that fit the context. Every token but the first is a target in one piece."""
        if self.needs_prompt:
            raise Mistake("a row of plain `text` has no prompt to answer; try --columns prompt=text")
        model = self.model
        text, has_end = ends_once(model, "".join(reading.answers))
        ids = framed(ids_of(model.tokenizer, text), model.start_ids, [])
        if finished and not has_end:
            ids.append(model.tokenizer.eos_token_id)
        if not reading.answers or len(ids) < 2:
            notes["dropped for having no answer to learn"] += 1
            return []

        caps = [cap for cap in (self.args.max_prompt_length, self.args.max_answer_length) if cap < UNLIMITED]
        size = max(2, min(model.context, sum(caps) or UNLIMITED))
        pieces: list[Example] = []
        first = 1
        while first < len(ids):
            prompt = [ids[first - 1]]
            if pieces and len(model.start_ids) + 1 < size:
                prompt = model.start_ids + prompt
            answer = ids[first : first + size - len(prompt)]
            pieces.append(Example(prompt, answer, row=reading.standard))
            first += len(answer)
        if len(pieces) > 1:
            notes["long texts split into pieces"] += 1
        notes.update({TOTAL: len(ids) - 1, KEPT: (len(ids) - 1) * training})
        return pieces


def _tokens_with_loss(example: Example) -> int:
    return len(example.learned) + len(example.answer)


# --- A row's token ids, before any truncation ---


@dataclass
class Composed:
    example: Example
    replies: dict[int, range] = field(default_factory=dict)  # the places of each earlier reply, by its turn's number
    notes: Counter[str] = field(default_factory=Counter)


def turns_of(standard: Row, model: Tokens) -> list[Row]:
    """A standard prompt as a conversation, if that is how the model reads it."""
    template = str(model.tokenizer.chat_template or "")
    if "messages" in standard or (standard.get("prompt", "").strip() and model.takes_as_turn(standard)):
        return as_turns(standard)
    if "instruction" not in standard or not template or ALPACA_TEMPLATE in template:
        return []
    turns = as_turns(standard)
    if "asks_for_value" in standard and OURS not in template:
        turns[-1]["content"] += f"\n\n{ASK_FOR_VALUE}"
    return turns


def compose(reading: Reading, model: Tokens, finished: bool = True) -> Composed:
    """An answer that isn't `finished` gets no stop token."""
    turns = turns_of(reading.standard, model)
    if turns:
        composed = _compose_chat(reading, turns, model, finished)
    else:
        composed = Composed(_compose_plain(reading, model, finished))
    if reading.standard.get("value"):
        composed.example.references = [reading.standard["value"]]
    return composed


def ends_once(model: Tokens, text: str) -> tuple[str, bool]:
    """The text, without any whitespace after a stop token at its end, and whether it ends in one."""
    trimmed = text.rstrip()
    if trimmed.endswith(tuple(model.template.ends)):
        return trimmed, True
    return text, False


def _target(model: Tokens, text: str, finished: bool) -> list[int]:
    """An encoder-decoder's answer."""
    text, _ = ends_once(model, text)
    ids = model.tokenizer(text_target=text, add_special_tokens=False, verbose=False)["input_ids"]
    end = model.answer_end_ids or [model.end_of_turn]
    if ids[-1:] == end[:1]:
        ids.pop()
    return framed(ids, model.forced_ids, end if finished else [])


def _compose_plain(reading: Reading, model: Tokens, finished: bool) -> Example:
    standard = reading.standard
    text = standard.get("prompt", "")
    if "instruction" in standard:
        earlier = standard.get("system", ""), standard.get("history", ())
        text = alpaca_prompt(standard["instruction"], standard["input"], *earlier)
        if "asks_for_value" in standard and not model.tokenizer.chat_template:
            text = cot_prompt(as_turns(standard), model.tokenizer.eos_token)
    if not text.strip():
        raise Mistake("the prompt is empty; fill it in or remove the row")
    if "prompt" in standard and "system" in standard:
        text = f"{standard['system']}\n\n{text}"

    ids = ids_of(model.tokenizer, text)
    prompt = framed(ids, model.start_ids, model.prompt_end_ids if model.seq2seq else [])
    example = Example(prompt, [], text=text, references=reading.answers, row=standard)
    if not reading.answers:
        return example
    if model.seq2seq:
        example.answer = _target(model, reading.answers[0], finished)
        return example

    answer, has_end = ends_once(model, reading.answers[0])
    example.answer = ids_after(model.tokenizer, text, ids, answer)
    if has_end:
        example.references = [model.template.text_of_reply(text.rstrip()) for text in reading.answers]
    elif finished:
        example.answer.append(model.end_token(example))
    return example


def _compose_chat(reading: Reading, turns: list[Row], model: Tokens, finished: bool) -> Composed:
    tokenizer = model.tokenizer
    template = model.template_with(reading.standard.get("chat_template_kwargs", {}))
    chat = Chat(template, turns, reading.standard.get("tools", ""))
    ids = ids_of(tokenizer, chat.prompt)
    example = Example(ids, [], text=chat.prompt, references=reading.answers, row=reading.standard)
    composed = Composed(example)
    _note_left_out(chat, composed.notes)
    turn = None
    if reading.answers:
        turn = {"role": "assistant"} | reading.reply | {"content": reading.answers[0]}

    if model.seq2seq:
        example.prompt = framed(ids, model.start_ids, model.prompt_end_ids)
        if turn:
            text = calls_in_text(turn)["content"]
            example.answer = _target(model, text, finished)
            example.references = [text, *reading.answers[1:]]
        if "reasoning_content" in reading.reply:
            composed.notes[_LOST_REASONING] = 1
        if any(earlier["role"] == "assistant" and is_learnt(earlier) for earlier in turns):
            composed.notes["with earlier replies, which an encoder-decoder reads but doesn't learn"] += 1
        return composed

    if turn:
        _add_reply(composed, chat, turn, model, finished)
    start = [] if tokenizer.chat_template else model.start_ids  # A template writes its own.
    example.prompt = framed(example.prompt, start, [])
    shift = len(example.prompt) + len(example.cue) - len(ids)
    for number, (first, last) in _token_spans(chat, ids).items():
        composed.replies[number] = range(first + shift, last + shift)
    example.learned = list(chain(*composed.replies.values()))
    return composed


def _add_reply(composed: Composed, chat: Chat, turn: Row, model: Tokens, finished: bool) -> None:
    example = composed.example
    ids = example.prompt
    reply = chat.reply(turn, finished)
    if reply.start == len(chat.prompt):
        example.answer = ids_after(model.tokenizer, chat.prompt, ids, reply.text)
    else:
        whole = ids_of(model.tokenizer, chat.prompt[: reply.start] + reply.text)
        shared = shared_length(ids, whole)
        example.prompt, example.cue, example.answer = ids[:shared], ids[shared:], whole[shared:]
        lacked = chat.prompt[reply.start :]
        composed.notes[f"whose answer lacks the generation prompt's {lacked!r} (see --chat-variables)"] += 1
    if reply.end is not None:
        example.answer.append(reply.end)

    if turn.get("reasoning_content", "").strip() not in reply.text:
        composed.notes[_LOST_REASONING] = 1
    if "tool_calls" in turn or "reasoning_content" in turn or END_THINK in turn["content"]:
        as_predicted = chat.template.text_of_reply(reply.text)
        example.references = [as_predicted, *example.references[1:]]


def _token_spans(chat: Chat, ids: list[int]) -> dict[int, tuple[int, int]]:
    """The tokens of each earlier reply. One that straddles a reply's start is the reply's."""
    spans = chat.spans()
    tokenizer = chat.template.tokenizer
    if not spans:
        return {}
    if not tokenizer.is_fast:

        def count(place: int) -> int:
            return shared_length(ids, ids_of(tokenizer, chat.prompt[:place]))

        return {number: (count(start), count(end)) for number, (start, end) in spans.items()}
    encoded = tokenizer(chat.prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = zip(*encoded["offset_mapping"], strict=True)
    return {number: (bisect_right(ends, start), bisect_left(starts, end)) for number, (start, end) in spans.items()}


def _note_left_out(chat: Chat, notes: Counter[str]) -> None:
    for number, turn in enumerate(chat.turns):
        is_shown = number == 0 and chat.template.shows_system  # though perhaps rewritten, as SmolLM3 does
        if turn["role"] == "system" and not is_shown and turn["content"].strip() not in chat.prompt:
            notes[DOUBT + "the chat template leaves the system turn out; put its text in the user's"] = 1
        if turn.get("reasoning_content", "").strip() not in chat.prompt:
            notes["with earlier reasoning that the chat template leaves out"] = 1
