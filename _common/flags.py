"""From a dataclass to a command line and its --help."""

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, field, fields
from types import UnionType
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

from .aliases import Row, T
from .errors import Mistake

_LARGEST_WHOLE_NUMBER = 2**63 - 1  # that torch and numpy take


def flag(default: Any, help: str, low: float = 0, high: float = math.inf, free: bool = False) -> Any:
    """A dataclass field that is a flag. Numbers lie in [low, high]. A free flag may change when a run resumes."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, "free": free})


def declared_flags(kind: type) -> dict[str, Mapping[str, Any]]:
    """What `flag` was told about each field. A subclass may change a default without repeating the rest."""
    declared: dict[str, Mapping[str, Any]] = {}
    for parent in reversed(kind.__mro__[:-1]):
        for member in fields(parent):
            if member.metadata:
                declared[member.name] = member.metadata
    return declared


def option(name: str) -> str:
    """A field's name as it is typed."""
    return "--" + name.replace("_", "-")


def parse_flags(kind: type[T], argv: Sequence[str] | None = None, description: str | None = None) -> T:
    """Fill a dataclass of flags from the command line."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = _Parser(description=description, usage="%(prog)s FLAGS", allow_abbrev=False, formatter_class=layout)
    hints = get_type_hints(kind)
    declared = declared_flags(kind)
    for heading, names in _by_heading(kind).items():
        group = parser.add_argument_group(heading)
        for name in names:
            default = getattr(kind, name, MISSING)
            text = _help(declared[name]["help"], default)
            required = default is MISSING
            group.add_argument(option(name), default=default, required=required, help=text, **_typed(hints[name]))

    values = vars(parser.parse_args(argv))
    for name, value in values.items():
        if isinstance(value, list):
            values[name] = tuple(value)
        _check_range(name, values[name], declared[name])
    return kind(**values)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Mistake(f"{message} (see --help)")


def _by_heading(kind: type) -> dict[str, list[str]]:
    """Each flag under the `_heading` of the class that first declares it. The script's own come first."""
    groups: dict[str, list[str]] = {"this script": []}
    seen: set[str] = set()
    for parent in reversed(kind.__mro__[:-1]):
        heading = vars(parent).get("_heading", "this script")
        names = [name for name in declared_flags(parent) if name not in seen]
        groups.setdefault(heading, []).extend(names)
        seen.update(names)
    return groups


def _typed(hint: Any) -> Row:
    """How argparse is to read a field of this type."""
    options: Row = {}
    if type(None) in get_args(hint) or isinstance(hint, UnionType):
        hint = get_args(hint)[0]
    if get_origin(hint) is tuple:
        members = get_args(hint)
        options["nargs"] = "+" if ... in members else len(members)
        hint = members[0]
    if get_origin(hint) is Literal:
        options["choices"] = get_args(hint)
    elif hint is bool:
        options["action"] = "store_true"
    else:
        options["type"] = hint
    return options


def _help(text: str, default: Any) -> str:
    if default is MISSING:
        text += " (required)"
    elif "(default: " not in text:
        text += f" (default: {_as_typed(default) or 'none'})"
    return text.replace("%", "%%")


def _as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "off" if value is False else str(value)


def _check_range(name: str, value: Any, about: Mapping[str, Any]) -> None:
    low, high = about["low"], about["high"]
    numbers = value if isinstance(value, tuple) else [value]
    for number in numbers:
        if type(number) is int and number > _LARGEST_WHOLE_NUMBER:
            raise Mistake(f"{option(name)} is {number}, which is too large")
        if type(number) not in (int, float):
            continue
        if low <= number <= high and math.isfinite(number):
            continue
        limit = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise Mistake(f"{option(name)} is {number}, but must be {limit}")
