"""A row's fields as text, and format strings over them."""

from __future__ import annotations

import string
from functools import cache
from typing import Any

from .aliases import Row
from .errors import Mistake, blame


def as_text(value: Any) -> str:
    """A field as text. A list of sentences is joined by spaces."""
    if isinstance(value, dict):
        raise Mistake(f"found the nested fields {list(value)} where text belongs; see --template")
    if isinstance(value, list):
        return " ".join(map(as_text, value))
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    with blame("the text holds half of a character", UnicodeEncodeError):
        return text.encode().decode()


@cache
def template_fields(template: str) -> list[str]:
    return [name.split("[")[0].strip().lower() for _, name, _, _ in string.Formatter().parse(template) if name]


def look_up(name: str, row: Row) -> Any:
    """The value of a template's field, such as `question` or `choices[text][0]`."""
    first, *keys = name.replace("]", "").split("[")
    try:
        value = row[first.strip().lower()]
        for key in keys:
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        raise Mistake(f"--template or --target asks for {{{name}}}, but the fields are {list(row)}") from None
    return value


def fill_template(template: str, row: Row) -> str:
    """A format string over a row's fields. A typed \\n is a new line."""
    parts = string.Formatter().parse(template.replace("\\n", "\n"))
    return "".join(text + ("" if name is None else as_text(look_up(name, row))) for text, name, _, _ in parts)
