"""Reads a file of prompts or other rows, however an editor saved it."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from remask_client.chat import Message, read_messages
from remask_client.errors import InvalidRequest

_GAP = re.compile(r"[\s,\[\]\ufeff]*")
_ROW_END = re.compile(r"[ \t]*([\n,\]{\ufeff]|\Z)")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    line: int
    value: Any
    fault: str | None = None  # why it can't be read; `value` is then its text


class Prompt(NamedTuple):
    line: int
    messages: list[Message]


def read_rows(path: Path) -> list[Row]:
    """Lines of text, or JSON values: as lines or in an array. A bad row spoils no other."""
    if path.suffix.lower() in (".csv", ".tsv"):
        raise InvalidRequest(f"{path}: CSV and TSV are not read; save the rows as JSON Lines")
    text = _read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _starts_as_json(text):
        rows = list(_json_rows(text))
    else:
        lines = (line.lstrip("\ufeff").strip() for line in text.split("\n"))
        rows = [_checked(Row(number, s), s) for number, s in enumerate(lines, 1) if s]
    if not rows:
        raise InvalidRequest(f"{path} holds no prompts")
    return rows


def read_prompts(path: Path) -> list[Prompt]:
    """A prompt a line, or JSON objects with `prompt` or `messages`."""
    prompts = []
    for row in read_rows(path):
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
    if not isinstance(prompt, str):
        raise InvalidRequest('expected a "prompt" string or a "messages" list')
    return read_messages([{"role": "user", "content": prompt}])


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except OSError as error:
        raise InvalidRequest(f"can't read {path}: {error.strerror or error}") from None
    except (UnicodeDecodeError, EOFError, zlib.error):
        text = "\0"
    if "\0" in text:
        raise InvalidRequest(f"{path} is not a text file in UTF-8")
    return re.sub("\r\n?", "\n", text.removesuffix("\x1a"))


def _starts_as_json(text: str) -> bool:
    """A prompt can start with a brace too, but then more than JSON stands on its line."""
    return bool(re.match(r'\s*(\[\s*)?\{\s*("|\n)', text)) and not next(_json_rows(text)).fault


def _json_rows(text: str) -> Iterator[Row]:
    """Brackets and commas only part the values."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
            if not _ROW_END.match(text, end):
                raise json.JSONDecodeError("more follows a value", text, end)
            yield _checked(Row(line, value), text[start:end])
        except (ValueError, RecursionError) as error:
            end = _end_of_broken(text, start)
            yield Row(line, text[start:end], f"not valid JSON ({getattr(error, 'msg', 'too big')})")


def _end_of_broken(text: str, start: int) -> int:
    """A row goes on over the lines that are indented further, and those that close it."""
    column = start - text.rfind("\n", 0, start) - 1
    following = re.compile(rf"\n[ \t]{{0,{column}}}[^\s}}\]]").search(text, start)
    return following.start() if following else len(text)


def _checked(row: Row, text: str) -> Row:
    is_foreign = _NOT_UTF8.search(text)
    return Row(row.line, text, "not UTF-8; save the file as UTF-8") if is_foreign else row
