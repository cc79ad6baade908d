"""A row's fields as text, and format strings over them."""

import ast
import json
import string
from contextlib import suppress
from functools import cache
from typing import Any

from .errors import Mistake
from .types import Cell, Row

_USUAL_FLAGS = "--template or --target"


def as_text(value: Any) -> str:
    """A field as text. A list of sentences is joined by spaces."""
    if value is None:
        return ""
    if isinstance(value, dict):
        raise Mistake(f"found the nested fields {list(value)} where text belongs; see --template")
    if isinstance(value, list):
        return " ".join(map(as_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    text = str(value)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Mistake(f"the text is not valid Unicode: {error}") from None
    return text


def parsed_cell(value: Any, takes_json: bool = True) -> Any:
    """The list or the object that a table's cell spells, in JSON or as pandas writes it. Anything else as it is."""
    if isinstance(value, Cell) and value.startswith(("[", "{")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            if "'" in value and repr(literal := ast.literal_eval(value)) == value:
                return json.loads(json.dumps(literal))  # with only the types that JSON has
        with suppress(ValueError, RecursionError):
            return json.loads(value) if takes_json else value
    return value


@cache
def template_fields(template: str) -> list[str]:
    """The fields that a format string reads: `choices` for `{Choices[text][0]}`."""
    return [name.split("[")[0].strip().lower() for _, name, _, _ in string.Formatter().parse(template) if name]


def formatted_fields(template: str) -> list[str]:
    """The fields that carry a format, as in `{score:.2f}` or `{name!r}`, which `fill_template` doesn't apply."""
    return [str(name) for _, name, form, conversion in string.Formatter().parse(template) if form or conversion]


def look_up(name: str, row: Row, option: str = _USUAL_FLAGS) -> Any:
    """The value of a template's field, such as `question` or `choices[text][0]`."""
    first, *keys = name.replace("]", "").split("[")
    try:
        value = row[first.strip().lower()]
        for key in keys:
            value = parsed_cell(value)
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        raise Mistake(f"{option} asks for {{{name}}}, but the fields are {list(row)}") from None
    return value


def fill_template(template: str, row: Row, option: str = _USUAL_FLAGS) -> str:
    """A format string over a row's fields, which go in as the file has them. A typed \\n is a new line.

    `option` is the flag that gave the template, for errors to name.
    """
    pieces = []
    for text, name, _, _ in string.Formatter().parse(template.replace("\\n", "\n")):
        pieces.append(text)
        if name is not None:
            pieces.append(as_text(look_up(name, row, option)))
    return "".join(pieces)
