"""Names for the plain types that all modules pass around."""

from typing import Any, TypeVar

T = TypeVar("T")
Row = dict[str, Any]  # named fields, such as a line of a data file
Scores = dict[str, float]


class Numeral(str):
    """A JSON number as the file spells it, so that 1.50 stays 1.50 where it is text."""


class Cell(str):
    """A table's cell. It is text, but where a list or an object is needed, it may spell one."""
