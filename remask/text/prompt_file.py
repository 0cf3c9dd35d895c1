"""Reads a file of prompts, however an editor saved it."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from remask_client.chat import Message, read_messages
from remask_client.errors import InvalidRequest


class Prompt(NamedTuple):
    line: int
    messages: list[Message]


def read_prompts(path: Path) -> list[Prompt]:
    """A prompt a line, or JSON objects with `prompt` or `messages`: as lines or in an array."""
    text = _read_text(path)
    is_json = path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*(\[\s*)?\{\s*"', text)
    lines = enumerate(text.split("\n"), 1)
    rows = _json_rows(path, text) if is_json else [(n, s.strip()) for n, s in lines if s.strip()]
    prompts = []
    for line, row in rows:
        try:
            prompts.append(Prompt(line, _as_messages(row)))
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}, line {line}: {error}") from None
    if not prompts:
        raise InvalidRequest(f"{path} holds no prompts")
    return prompts


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"can't read {path}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise InvalidRequest(f"{path} is not a text file in UTF-8")
    return re.sub("\r\n?", "\n", text.removesuffix("\x1a"))


def _json_rows(path: Path, text: str) -> list[tuple[int, Any]]:
    """Values in a row, with the line that each starts on. Brackets and commas only part them."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,\[\]\ufeff]*")
    rows, line, counted, end = [], 1, 0, 0
    while (match := gap.match(text, end)) and (start := match.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InvalidRequest(f"{path}, line {line}: not valid JSON ({error.msg})") from None
        rows.append((line, value))
    return rows


def _as_messages(row: Any) -> list[Message]:
    """A chat's closing answer is dropped: the model gives its own."""
    if isinstance(row, dict) and "messages" in row:
        messages = read_messages(row["messages"])
        return messages[:-1] if messages[1:] and messages[-1]["role"] == "assistant" else messages
    prompt = row.get("prompt") if isinstance(row, dict) else row
    if not isinstance(prompt, str):
        raise InvalidRequest('expected a "prompt" string or a "messages" list')
    return read_messages([{"role": "user", "content": prompt}])
