"""Text as a tokenizer's ids, with no token that the text doesn't call for."""

import json
import os
from collections.abc import Collection
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

_CONTEXT = 64  # characters: how much of a prompt can change the ids of what follows it


def shared_length(first: Any, second: Any) -> int:
    """The length of the common prefix of two texts, or of two lists of ids."""
    return len(os.path.commonprefix([first, second]))


def ids_of(tokenizer: Any, text: str) -> list[int]:
    """Without start or stop tokens. The backend gives the same ids sooner, unless it is set to truncate or pad."""
    backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
    if backend is None or backend.truncation or backend.padding:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def ids_after(tokenizer: Any, prompt: str, prompt_ids: list[int], answer: str) -> list[int]:
    """The ids of `answer` where it goes on from `prompt`, whose own ids stay as they are.

    On its own, an answer would get the mark that many tokenizers put at the start of a text, which decodes as a space.
    """
    if len(prompt) > 2 * _CONTEXT:
        prompt = prompt[-_CONTEXT:]
        prompt_ids = ids_of(tokenizer, prompt)
    ids = _rest(tokenizer, prompt_ids, prompt + answer)
    for stand_in in ("\n", "\x00", "=", "0"):  # A token straddles the two, so try what is unlikely to join the answer.
        if ids is None:
            ids = _rest(tokenizer, ids_of(tokenizer, stand_in), stand_in + answer)
    return ids_of(tokenizer, answer) if ids is None else ids


def _rest(tokenizer: Any, start: list[int], text: str) -> list[int] | None:
    if not start or start[-1] == tokenizer.unk_token_id:  # An unknown token may swallow what follows it.
        return None
    ids = ids_of(tokenizer, text)
    return ids[len(start) :] if ids[: len(start)] == start else None


def bytes_of_tokens(tokenizer: Any, not_text: Collection[int]) -> list[bytes] | None:
    """By id, or None unless it is byte-level BPE. `decode` would ruin a token that holds part of a character."""
    decoder = tokenizer.backend_tokenizer.decoder if tokenizer.is_fast else None
    settings = json.loads(decoder.__getstate__()) if decoder else {"type": None}
    if [step["type"] for step in settings.get("decoders", [settings])] != ["ByteLevel"]:
        return None
    alphabet = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = tokenizer.get_vocab()
    added = tokenizer.get_added_vocab()
    spellings = [b""] * (max(vocabulary.values()) + 1)
    for token, index in vocabulary.items():
        if index in not_text:
            continue
        if token in added or not set(token) <= alphabet.keys():
            spellings[index] = token.encode()
        else:
            spellings[index] = bytes(map(alphabet.__getitem__, token))
    return spellings


def frame_of(tokenizer: Any, side: str) -> tuple[list[int], list[int]]:
    """The tokens that a tokenizer puts before and after a text. `side` is text, or text_target."""
    bare = tokenizer(**{side: "a"}, add_special_tokens=False)["input_ids"]
    framed = tokenizer(**{side: "a"})["input_ids"]
    for start in range(len(framed)):
        if framed[start : start + len(bare)] == bare:
            return framed[:start], framed[start + len(bare) :]
    return [], []


def framed(ids: list[int], start: list[int], end: list[int]) -> list[int]:
    """Add the start and stop tokens, unless the text has them already."""
    if ids[: len(start)] != start:
        ids = start + ids
    if end and ids[-len(end) :] != end:
        ids = ids + end
    return ids
