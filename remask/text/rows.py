"""What the readers of input files give."""

from typing import Any, NamedTuple


class Row(NamedTuple):
    line: int
    value: Any
    fault: str | None = None  # why it can't be read; `value` is then its text
    is_from_table: bool = False  # so its values are all text


class LineError(Exception):
    """Its arguments are a line's number, and what is wrong there."""
