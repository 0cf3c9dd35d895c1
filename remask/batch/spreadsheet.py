"""Writes a batch's results as CSV, TSV or a workbook: the input's columns, then the answers."""

import csv
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from remask.batch.items import as_text
from remask.batch.results import holds_results
from remask.bundle.files import replacing
from remask.gateway.apis.fields import Object
from remask.text.input_files.rows import Cell, Row, column_name
from remask_client import InvalidRequest

log = logging.getLogger(__name__)

_SUFFIXES = (".csv", ".tsv", ".xlsx")
_OTHER_SPREADSHEETS = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers")
_ADDED_COLUMNS = ("answer", "finish_reason", "warning", "error")
_LONGEST_CELL = 32_767  # Excel's limit
_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[-+]\d[\d.,]*%?")
# What XML can't hold, and an underscore that would read as the start of such an escape.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def results_path(output: Path) -> Path:
    """Where the JSON Lines go. A spreadsheet has them beside it, since a resume needs them."""
    if output.suffix.lower() in _OTHER_SPREADSHEETS:
        raise InvalidRequest(f"--output can't be {output.suffix}: use {', '.join(_SUFFIXES)}")
    is_spreadsheet = output.suffix.lower() in _SUFFIXES
    return output.with_name(f"{output.name}.jsonl") if is_spreadsheet else output


def protect_existing(output: Path) -> None:
    """Makes sure that writing the spreadsheet `output` destroys nothing."""
    results = results_path(output)
    if not (output.exists() and output.stat().st_size):
        return
    if not results.exists():
        if not holds_results(output):
            raise InvalidRequest(f"{output} is not from an earlier run: choose another --output")
        output.rename(results)  # an earlier run's JSON Lines, under a spreadsheet's name
    elif (changed := output.stat().st_mtime) > results.stat().st_mtime:
        kept = output.rename(output.with_stem(f"{output.stem}.edited-{changed:.0f}"))
        log.warning("%s was changed after the last run, so it is kept as %s", output, kept.name)


def write_spreadsheet(output: Path, rows: Sequence[Row], results: Sequence[Object | None]) -> None:
    """`results` has one for each row, or None where the run has not come to it."""
    titles, table = _input_columns(rows)
    for title in _ADDED_COLUMNS:
        while title in map(column_name, titles):
            title = f"model_{title}"
        titles.append(title)
    for cells, result in zip(table, results, strict=True):
        cells += map(Cell, _added_cells(result))
    table.insert(0, list(map(Cell, titles)))
    suffix, header = output.suffix.lower(), rows[0].header
    with replacing(output) as partial:
        if suffix == ".xlsx":
            _write_workbook(partial, table)
        elif suffix == ".tsv":
            _write_csv(partial, table, "\t")
        else:  # Excel wants semicolons in the locales where it writes them
            _write_csv(partial, table, ";" if header and header.separator == ";" else ",")
    results_path(output).touch()  # so that a newer spreadsheet is one that the user has edited


def _input_columns(rows: Sequence[Row]) -> tuple[list[str], list[list[Cell]]]:
    if header := rows[0].header:
        width = len(header.titles)
        return list(header.titles), [[*row.cells, *[Cell("")] * width][:width] for row in rows]
    objects = [row.value if isinstance(row.value, dict) else {"prompt": row.value} for row in rows]
    titles = list(dict.fromkeys(key for each in objects for key in each))
    return titles, [[Cell(as_text(each.get(key))) for key in titles] for each in objects]


def _added_cells(result: Object | None) -> list[str]:
    if result is None or result["error"]:
        return ["", "", "", result["error"]["message"] if result else "not answered yet"]
    body = result["response"]["body"]
    if "choices" in body:
        answers = [_answer_of(choice) for choice in body["choices"]]
        reasons = [choice.get("finish_reason") or "" for choice in body["choices"]]
    else:  # the Responses API
        messages = [item for item in body["output"] if item["type"] == "message"]
        calls = [item for item in body["output"] if item["type"].endswith("_call")]
        answers = [calls or "".join(p.get("text", "") for m in messages for p in m["content"])]
        reasons = [(body.get("incomplete_details") or {}).get("reason") or body["status"]]
    answer = answers[0] if len(answers) == 1 else answers
    return [as_text(answer), ", ".join(reasons), as_text(body.get("warning")), ""]


def _answer_of(choice: Object) -> object:
    message = choice.get("message") or {"content": choice.get("text")}
    return message.get("tool_calls") or message.get("content")


def _write_csv(path: Path, table: list[list[Cell]], separator: str) -> None:
    def as_inert(text: str) -> str:
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text

    # Without the byte-order mark, Excel reads UTF-8 in the system's code page.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerows([as_inert(cell.text) for cell in cells] for cells in table)


def _write_workbook(path: Path, table: list[list[Cell]]) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"

    def written(cell: Cell) -> object:
        if cell.value is not None:
            made = WriteOnlyCell(sheet, cell.value)
            made.number_format = cell.number_format
            return made
        if not cell.text:
            return None
        made = WriteOnlyCell(sheet, _escaped(cell.text))
        made.data_type, made.quotePrefix = "s", True  # never a formula, even once it is edited
        return made

    for cells in table:
        if any(len(_escaped(cell.text)) > _LONGEST_CELL for cell in cells):
            note = f"a cell was cut at Excel's limit of {_LONGEST_CELL:,} characters"
            log.warning("In the workbook, %s. The .jsonl file has every answer whole", note)
            *others, warning, error = cells
            cells = [*others, Cell("; ".join(filter(None, (warning.text, note)))), error]
        sheet.append(list(map(written, cells)))
    book.save(path)


def _escaped(text: str) -> str:
    return _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
