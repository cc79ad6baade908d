"""Errors that are the user's to put right."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Mistake(Exception):
    """Something for the user to put right. `launch` shows it once, with no traceback, and exits with status 2."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class only for its own allocator on a GPU. The CPU, CUDA's driver and cuBLAS say it in words."""
    words = ("allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)


@contextmanager
def blame(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report a Mistake, or an error of the given kinds, as a Mistake about `what`."""
    kinds = (Mistake, *kinds)
    try:
        yield
    except kinds as error:
        text = str(error).strip()
        text = text.replace("the argument `trust_remote_code=True`", "--trust-remote-code")
        raise Mistake(f"{what}: {text[:800]}") from None
