"""The rows that every kind of input file is read into."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Cell(NamedTuple):
    text: str
    value: Any = None  # of a workbook's cell that holds a number, a date or a boolean
    number_format: str = "General"


class Header(NamedTuple):
    titles: Sequence[str]  # as the file spells them
    separator: str


class Row(NamedTuple):
    line: int
    value: Any  # in a table: the text of each cell that has any, by `column_name`
    fault: str | None = None  # why it can't be read; `value` is then its text
    header: Header | None = None
    cells: Sequence[Cell] = ()

    @property
    def is_from_table(self) -> bool:
        return self.header is not None


class LineError(Exception):
    """Its arguments are a line's number, and what is wrong there."""


def column_name(title: str) -> str:
    """`Max Tokens` and `max-tokens` both name `max_tokens`."""
    return "_".join(title.lower().replace("-", " ").split())
