"""Reads the rows of a CSV or TSV file."""

import csv
import io
import re
from collections.abc import Iterator
from typing import Any

from remask.text.rows import LineError, Row

_SEPARATORS = ",;\t|"
_PROMPT_COLUMNS = {"prompt", "question"}
_OTHER_COLUMNS = {"text", "input", "instruction", "messages", "prompts", "query"}
_LONGEST_HEADER = 2**16  # characters


def table_rows(text: str) -> list[Row] | None:
    """None if the text is no table, but a prompt on each line."""
    lines = list(io.StringIO(text))
    if not (header := _find_header(lines)):
        filled = [line.strip() for line in lines if line.strip()] or [""]
        has_columns = len(filled) > 1 and len({line.count(",") for line in filled}) == 1
        has_cells = re.search(r'\S[,;]\S|\t|^"', text, re.MULTILINE)  # prose has a space there
        if has_cells or (has_columns and "," in text) or filled[0].lower() in _OTHER_COLUMNS:
            raise LineError(1, "a CSV file needs a header row with a column named prompt")
        return None
    number, separator, names = header
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise LineError(number, f"two columns are named {twice}")
    try:
        return list(_rows(lines, number, names, delimiter=separator))
    except LineError:
        if separator != "\t":
            raise
    return list(_rows(lines, number, names, delimiter="\t", quoting=csv.QUOTE_NONE))  # plain TSV


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """Its line, its separator and its names. Rows of one cell may stand above it, as titles."""
    above: list[str] = []
    for number, line in enumerate(lines, 1):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            names = _names(_cells(line, separator))
            if _PROMPT_COLUMNS & set(names):
                widths = (sum(map(bool, _cells(each, separator))) for each in above)
                widest = max(widths, default=0)
                return (number, separator, names) if widest < min(len(names), 2) else None
        above += [line] if line.strip() and not line.startswith("#") else []
    return None


def _names(cells: list[str]) -> list[str]:
    """`Max Tokens` and `max-tokens` both name `max_tokens`."""
    return ["_".join(cell.lower().replace("-", " ").split()) for cell in cells]


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True))


def _rows(lines: list[str], header: int, names: list[str], **dialect: Any) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    is_padded = f"{dialect['delimiter']} " in lines[header - 1]
    reader = csv.reader(lines[header:], skipinitialspace=is_padded, strict=True, **dialect)
    number = header + 1
    try:
        for cells in reader:
            if "".join(cells[len(names) :]).strip():
                fault = "more cells than columns: put quotes around a text that has the separator"
                yield Row(number, dialect["delimiter"].join(cells), fault)
            elif "".join(cells).strip() and _names(cells) != names:
                fields = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
                yield Row(number, fields, is_from_table=True)
            number = header + reader.line_num + 1
    except csv.Error as error:
        raise LineError(number, f"not valid CSV ({error})") from None
