"""Warnings, errors, and text that is safe to print."""

import re
import sys

# Control characters, line breaks, marks that reverse the text, and the stand-ins for a file name's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Mistake(Exception):
    """Something for the user to put right."""


def visible(text: str) -> str:
    """The text with its control characters spelled out, so that a terminal shows them and doesn't obey them."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def warn(message: str) -> None:
    print(f"warning: {visible(message)}", file=sys.stderr)
