"""From what a row says to the ids of its prompt and answer, before any budget."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from ..aliases import Row
from ..errors import Mistake
from .chat import Chat
from .examples import Example
from .layouts import Reading, alpaca_prompt
from .spelling import framed, ids_after, ids_of, shared_length
from .template import END_THINK
from .tokens import Tokens
from .turns import calls_in_text, instruction_as_turns, is_learnt


@dataclass
class Composed:
    example: Example
    replies: dict[int, range] = field(default_factory=dict)  # the places of each earlier reply, by its turn's number
    notes: Counter[str] = field(default_factory=Counter)


def turns_of(standard: Row, model: Tokens) -> list[Row]:
    """A standard prompt as a conversation, if that is how the model reads it."""
    if "messages" in standard:
        return standard["messages"]
    if "instruction" in standard and model.tokenizer.chat_template:
        return instruction_as_turns(standard)
    return []


def compose(reading: Reading, model: Tokens, finished: bool = True) -> Composed:
    """An answer that isn't `finished` gets no end token."""
    turns = turns_of(reading.standard, model)
    if turns:
        composed = _compose_chat(reading, turns, model, finished)
    else:
        composed = Composed(_compose_plain(reading, model, finished))
    if reading.standard.get("value"):
        composed.example.references = [reading.standard["value"]]
    return composed


def ends_once(model: Tokens, text: str) -> tuple[str, bool]:
    """A text without the blank after an end token that it spells out, and whether it has one."""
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
    if not text.strip():
        raise Mistake("the prompt is empty; fill it in or remove the row")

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
    chat = Chat(model.template, turns, reading.standard.get("tools", ""))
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
            composed.notes["unread field reasoning_content"] += 1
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
        composed.notes["unread field reasoning_content"] += 1
    if "tool_calls" in turn or "reasoning_content" in turn or END_THINK in turn["content"]:
        example.references = [
            model.template.text_of_reply(reply.text),
            *example.references[1:],
        ]  # as a prediction would have it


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
    for turn in chat.turns:
        if turn["role"] == "system" and turn["content"].strip() not in chat.prompt:
            notes["with a system turn that the chat template leaves out"] = 1
        if turn.get("reasoning_content", "").strip() not in chat.prompt:
            notes["with earlier reasoning that the chat template leaves out"] = 1
