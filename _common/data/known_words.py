"""Most of tokenising is cutting a text into words. Where no token can span a space, a word's ids are remembered."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from ..aliases import Row

_WORD = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")  # It ends only where a space follows something that isn't blank.
_MOST_WORDS = 100_000
_LONGEST_WORD = 32

# Qwen's and Llama 3's. Like GPT-2's, they take a space only after a blank or at the start of a piece.
_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_OTHERS = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PATTERNS = [{"Regex": f"{_LETTERS}|{digits}|{_OTHERS}"} for digits in (r"\p{N}", r"\p{N}{1,3}")]


class KnownWords(dict[str, list[int]]):
    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __missing__(self, word: str) -> list[int]:
        ids = self._backend.encode_batch_fast([word], add_special_tokens=False)[0].ids
        if len(word) <= _LONGEST_WORD and len(self) < _MOST_WORDS:
            self[word] = ids
        return ids

    def ids(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self.__getitem__, _WORD.findall(text))))


known_words: dict[int, KnownWords] = {}  # by the id of a tokenizer


@contextmanager
def remembering_words(tokenizer: Any) -> Iterator[None]:
    """For a stretch in which nothing changes the tokenizer. One that isn't known to cut at spaces is left out."""
    if getattr(tokenizer, "is_fast", False) and _cuts_at_spaces(tokenizer.backend_tokenizer):
        known_words[id(tokenizer)] = KnownWords(tokenizer.backend_tokenizer)
    try:
        yield
    finally:
        known_words.pop(id(tokenizer), None)


def _steps(part: Any, plural: str) -> list[Row]:
    """The settings of each step of a normalizer or a pre-tokenizer."""
    if part is None:
        return []
    settings = json.loads(part.__getstate__())
    return settings.get(plural, [settings])


def _cuts_at_spaces(backend: Any) -> bool:
    if backend.truncation or backend.padding or getattr(backend.model, "dropout", None):
        return False
    if any(step["type"] != "NFC" for step in _steps(backend.normalizer, "normalizers")):
        return False
    if any(" " in token.content or token.rstrip for token in backend.get_added_tokens_decoder().values()):
        return False
    match [step for step in _steps(backend.pre_tokenizer, "pretokenizers") if step["type"] != "Digits"]:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return True
        case [{"type": "Split", "behavior": "Isolated"} as split, {"type": "ByteLevel", "add_prefix_space": False}]:
            return split["pattern"] in _PATTERNS
    return False
