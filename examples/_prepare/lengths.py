"""Whether a text is within a limit, in a tokenizer's tokens or else in words."""

import re
from collections.abc import Callable

from .reading import InputError

Fits = Callable[[str], bool]  # is this text within the length limit?

WORDS = re.compile(r"[^\W\u3040-\u9fff]+|\S")  # a word, a mark, or one Chinese or Japanese character


def length_check(tokenizer_name: str | None, limit: int) -> Fits:
    if tokenizer_name is None:
        print(f"No --tokenizer: the length limit of {limit} counts words, marks and Chinese characters.")
        return lambda text: len(WORDS.findall(text)) <= limit
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    except (ImportError, OSError, ValueError) as error:
        on_one_line = " ".join(str(error).split())
        raise InputError(f"--tokenizer {tokenizer_name}: {on_one_line}") from None
    return lambda text: len(tokenizer.encode(text, verbose=False)) <= limit
