"""A model's tokenizer and end tokens, which is all that the data needs of it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from ..args import Args, ModelArgs
from ..errors import Mistake, blame


def _load_tokenizer(source: str, args: ModelArgs) -> tuple[Any, int]:
    """A tokenizer, and the special token with which its chat template closes a reply: for most, the end token."""
    with blame(f"can't load a tokenizer from {source} (see --tokenizer)", Exception):
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=args.trust_remote_code)
        if tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise Mistake("it is empty, or has no end token")
        chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\ue000"}]
        text = tokenizer.apply_chat_template(chat, tokenize=False) if tokenizer.chat_template else ""
    ids = tokenizer.encode(text.partition("\ue000")[2].strip(), add_special_tokens=False)[:1]
    return tokenizer, ids[0] if ids and not tokenizer.decode(ids, skip_special_tokens=True) else tokenizer.eos_token_id


class Tokens:
    """The base of `Model`. `base` is where the pretrained files are, if the folder `name` holds only a tuning."""

    def __init__(self, name: str, base: str, args: Args, *, trained: bool = True, seq2seq: bool = False) -> None:
        self.name, self.args, self.trained, self.seq2seq = name, args, trained, seq2seq
        own = name if Path(name, "tokenizer_config.json").exists() else base
        self.tokenizer, self.end_of_turn = _load_tokenizer(args.tokenizer or own, args)
        if args.tokenizer and not trained:  # A teacher whose own ids differ keeps them, so that the difference shows.
            with suppress(Mistake):
                tokenizer, end = _load_tokenizer(own, args)
                if not self.tokenizer.get_vocab().items() <= tokenizer.get_vocab().items():
                    self.tokenizer, self.end_of_turn = tokenizer, end
        self.stop_ids: list[int] = sorted({self.tokenizer.eos_token_id, self.end_of_turn})

    def decode(self, answer: Sequence[int]) -> str:
        ids = [token for token in answer if token not in self.stop_ids]
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def single_token(self, word: str, option: str) -> int:
        """The id of a word that the flag `option` needs to be one token."""
        ids = self.tokenizer.encode(word, add_special_tokens=False)
        if len(ids) != 1 or ids[0] == self.tokenizer.unk_token_id:
            pieces = self.tokenizer.convert_ids_to_tokens(ids)
            raise Mistake(f"{option}: {word!r} must be one token of {self.name}, but is {pieces}; choose another word")
        return ids[0]


def tokenizer_difference(teacher: Tokens, student: Tokens) -> str | None:
    """The first of the student's tokens that has another id for the teacher, in words."""
    theirs = teacher.tokenizer.get_vocab()
    for token, index in sorted(student.tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if theirs.get(token) != index:
            return f"{token!r} is id {index} to the student and {theirs.get(token, 'unknown')} to the teacher"
    return None
