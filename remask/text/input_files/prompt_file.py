"""Reads a file of prompts or other rows: JSON, JSON Lines, a table, or a prompt a line."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from remask.text.input_files.rows import LineError, Row, delimited_rows
from remask_client.chat import Message, read_messages
from remask_client.errors import InvalidRequest

PROMPT_COLUMNS = ("prompt", "question")

_GZIP, _ZIP, _OLD_EXCEL = b"\x1f\x8b", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_BETWEEN_ROWS = re.compile(r"[\s,\[\]\ufeff]*")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*("|\n)')
# JSON whose rows span lines, perhaps after comments or a Markdown fence.
_DOCUMENT_START = re.compile(r"\s*([#/`].*\n\s*)*+(\[|\{.*[,\[{]\n[ \t]*\"|\{\s*\n)")


class Prompt(NamedTuple):
    line: int
    messages: list[Message]


def read_rows(
    path: Path, encoding: str | None = None, columns: Collection[str] = PROMPT_COLUMNS
) -> list[Row]:
    """A table must have one of `columns`. A bad row of a table or JSON Lines gets a `fault`."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(_GZIP) else data
        rows = _rows(data, Path(path.name.lower().removesuffix(".gz")).suffix, encoding, columns)
    except LineError as error:
        raise InvalidRequest("{}, line {}: {}".format(path, *error.args)) from None
    except (OSError, EOFError, zlib.error, InvalidRequest) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidRequest(f"can't read {path}: {reason}") from None
    if not rows:
        raise InvalidRequest(f"{path} holds no prompts")
    return rows


def read_prompts(path: Path, encoding: str | None = None) -> list[Prompt]:
    """A prompt a line, or rows with `prompt` or `messages`."""
    prompts = []
    for row in read_rows(path, encoding):
        try:
            prompts.append(Prompt(row.line, as_messages(row)))
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}, line {row.line}: {error}") from None
    return prompts


def as_messages(row: Row) -> list[Message]:
    """A chat's closing answer is dropped: the model gives its own."""
    if row.fault:
        raise InvalidRequest(row.fault)
    if isinstance(row.value, dict) and row.value.get("messages") is not None:
        messages = read_messages(row.value["messages"])
        return messages[:-1] if messages[1:] and messages[-1]["role"] == "assistant" else messages
    prompt = row.value.get("prompt") if isinstance(row.value, dict) else row.value
    if row.is_from_table and not prompt:
        raise InvalidRequest("the row has nothing in a column named prompt")
    if not isinstance(prompt, str):
        raise InvalidRequest('expected a "prompt" string or a "messages" list')
    return read_messages([{"role": "user", "content": prompt}])


def _rows(data: bytes, suffix: str, encoding: str | None, columns: Collection[str]) -> list[Row]:
    if data.startswith(_OLD_EXCEL):
        raise InvalidRequest("it is an .xls workbook, or has a password: save it as a plain .xlsx")
    if data.startswith(_ZIP):
        # Imported late, since openpyxl would slow every command's start.
        from remask.text.input_files.workbooks import workbook_rows

        return workbook_rows(data, columns)
    text = _decoded(data, encoding or json.detect_encoding(data))
    if suffix in (".json", ".jsonl", ".ndjson") or _starts_as_json(text):
        return _json_rows(text)
    if (table := delimited_rows(text, suffix, columns)) is not None:
        return table
    return [Row(number, line) for number, line in _lines(text)]


def _decoded(data: bytes, encoding: str) -> str:
    fault = (
        f"not {encoding.upper().removesuffix('-SIG')} text: save the file as UTF-8, "
        "or name its encoding, as in --encoding cp1252"
    )
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        raise LineError(data.count(b"\n", 0, getattr(error, "start", 0)) + 1, fault) from None
    if "\0" in text:
        raise InvalidRequest(fault)
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _lines(text: str) -> list[tuple[int, str]]:
    stripped = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
    return [(number, line) for number, line in enumerate(stripped, 1) if line]


def _starts_as_json(text: str) -> bool:
    """A plain prompt can start with a brace too, but its line is then not valid JSON."""
    rows: list[Row] = []
    try:
        rows.extend(islice(_json_values(text), 2 if _JSON_START.match(text) else 0))
    except LineError as error:
        return bool(rows and error.args[0] > rows[0].line)
    return bool(rows)


def _json_rows(text: str) -> list[Row]:
    try:
        return list(_json_values(text))
    except LineError:
        if _DOCUMENT_START.match(text):
            raise
    rows: list[Row] = []
    for number, line in _lines(text):
        try:
            rows += [row._replace(line=number) for row in list(_json_values(line))]
        except LineError as error:
            rows.append(Row(number, line, error.args[1]))
    return rows


def _json_values(text: str) -> Iterator[Row]:
    """An array's items, or values that follow each other."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    open_arrays = 0
    while gap := _BETWEEN_ROWS.match(text, end):
        open_arrays += gap[0].count("[") - gap[0].count("]")
        if (start := gap.end()) == len(text):
            break
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise LineError(error.lineno, f"not valid JSON ({error.msg})") from None
        except (ValueError, RecursionError):
            raise LineError(line, "not valid JSON (too big)") from None
        yield Row(line, value)
    if open_arrays > 0:
        last = text.rstrip().count("\n") + 1
        raise LineError(last, "not valid JSON (the array has no closing ], so it may be cut off)")
