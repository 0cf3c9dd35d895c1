"""Reads the table in an Excel workbook."""

import io
import re
import warnings
from collections.abc import Collection
from datetime import datetime, time
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from remask.text.input_files.rows import Cell, LineError, Record, Row, names_any, table_rows
from remask_client import InvalidRequest


def workbook_rows(data: bytes, wanted: Collection[str]) -> list[Row]:
    """From the one visible sheet whose header names a `wanted` column."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and charts that it skips
            values, formulas = (_sheets(data, data_only) for data_only in (True, False))
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InvalidRequest(f"it is cut off, or is not an .xlsx workbook ({error})") from None
    sheets = {title: records for title, rows in values.items() if (records := _records(rows))}
    headers = {title: [cell.text for cell in records[0][1]] for title, records in sheets.items()}
    titles = [title for title in sheets if names_any(headers[title], wanted)]
    if len(titles) > 1:
        raise InvalidRequest(
            f"the sheets {', '.join(titles)} could each be meant: hide all but one of them"
        )
    if not sheets:
        return []
    title = next(iter(titles or sheets))
    _check_formulas(values[title], formulas[title])
    return table_rows(sheets[title], wanted, ",")


def _sheets(data: bytes, data_only: bool) -> dict[str, list[Any]]:
    """Each visible sheet's rows of cells, with either the formulas or their saved values."""
    book, sheets = load_workbook(io.BytesIO(data), read_only=True, data_only=data_only), {}
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some programs state too small a size
            sheets[sheet.title] = list(sheet.iter_rows())
    return sheets


def _check_formulas(values: list[Any], formulas: list[Any]) -> None:
    """A script that writes a formula doesn't compute it, and the cell would read as empty."""
    for value_row, formula_row in zip(values, formulas, strict=True):
        for saved, cell in zip(value_row, formula_row, strict=True):
            if cell.data_type == "f" and saved.value is None and saved.data_type == "n":
                fault = f"the formula in {cell.coordinate} has no saved value"
                raise LineError(cell.row, f"{fault}: open the file in a spreadsheet, and save it")


def _records(rows: list[Any]) -> list[Record]:
    """The rows that aren't empty, all of one width."""
    records = [(line, list(map(_cell, row))) for line, row in enumerate(rows, 1)]
    records = [record for record in records if any(cell.text.strip() for cell in record[1])]
    ends = (n for _, cells in records for n, cell in enumerate(cells, 1) if cell.text)
    width = max(ends, default=0)
    return [(line, (cells + [Cell("")] * width)[:width]) for line, cells in records]


def _cell(cell: Any) -> Cell:
    if cell.value is None or isinstance(cell.value, str):
        return Cell(unescape(cell.value or "").replace("\r\n", "\n"))
    return Cell(_as_text(cell.value, cell.number_format), cell.value, cell.number_format)


def _as_text(value: Any, number_format: str) -> str:
    """Dates are in ISO 8601. Of a number's format, only a percent sign or leading zeros count."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if not isinstance(value, int | float):
        return str(value)
    if number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    text = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel's precision
    return text.zfill(len(number_format)) if re.fullmatch("0+", number_format) else text
