"""Reads a message's content as text, in the parts and blocks of any of the three chat APIs.

A client sends its whole history in every turn, and its user can't edit it. So what the model can't
read is replaced by a note that says so, since a refusal would end the conversation for good.
"""

import base64
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from remask.gateway.apis.fields import member, objects, wrong_type

_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/json)(?:;[\w=-]+)?;base64,")
_MOST_NAMED = 8  # types, in a warning


class PartReader:
    """For one request."""

    def __init__(self) -> None:
        self._unread: dict[str, str] = {}  # each type that has become a note, and its first place

    @property
    def warning(self) -> str | None:
        if not self._unread:
            return None
        kinds = ", ".join(list(self._unread)[:_MOST_NAMED])
        return f"the model can't read these, and was given a note in their place: {kinds}"

    def text(self, place: str, content: Any) -> str:
        """Of a string or a list of parts."""
        if content is None or isinstance(content, str):
            return content or ""
        return "\n".join(self.part(at, part) for at, part in objects(place, content))

    def part(self, at: str, part: Mapping[str, Any]) -> str:
        kind, text = member(part, f"{at}.type", str, "text"), None
        if kind in _TEXTS:
            text = member(part, f"{at}.text", str)
        elif kind == "refusal":
            text = member(part, f"{at}.refusal", str)
        elif kind == "tool_reference":
            text = f"You can now call {member(part, f'{at}.tool_name', str)}."
        elif kind in ("document", "search_result", "compaction"):
            text = self._document(at, part)
        elif kind in ("file", "input_file"):
            text = _text_file(member(part, f"{at}.file", dict, part))
        return self.note(at, kind) if text is None else text

    def note(self, at: str, kind: str) -> str:
        self._unread.setdefault(kind := kind[:40], at)
        return f"[Left out, because you can't read it: {kind}]"

    def chat_message(self, at: str, message: dict[str, Any]) -> dict[str, Any]:
        """With its content as a string, and its thinking parts as `reasoning_content`."""
        if not isinstance(message.get("content"), list):
            return message
        texts, thoughts = [], []
        for place, part in objects(f"{at}.content", message["content"]):
            if part.get("type") in _THOUGHTS:
                thoughts.append(self.text(place, part.get("thinking") or part.get("text")))
            else:
                texts.append(self.part(place, part))
        read = message | {"content": "\n".join(texts)}
        if any(thoughts) and not message.get("reasoning_content"):
            read["reasoning_content"] = "\n".join(thoughts)
        return read

    def refuse_lone_question(self, messages: Sequence[Mapping[str, Any]], has_tools: bool) -> None:
        """A single question about an image has no history to save, and no useful answer."""
        turns = [each for each in messages if each.get("role") not in ("system", "developer")]
        if self._unread and len(turns) == 1 and turns[0].get("role") == "user" and not has_tools:
            kind, at = next(iter(self._unread.items()))
            advice = "Remask serves text only, so send a description or a transcript"
            raise wrong_type(at, {"type": kind}, advice)

    def _document(self, at: str, part: Mapping[str, Any]) -> str | None:
        """None unless it is made of text."""
        source, content = part.get("source"), part.get("content")
        if isinstance(source, dict):
            content = source.get("data" if source.get("type") == "text" else "content")
        if isinstance(content, list):
            content = "\n".join(
                member(each, f"{place}.text", str, "") or self.note(place, str(each.get("type")))
                for place, each in objects(f"{at}.content", content)
            )
        if not isinstance(content, str):
            return None
        lines = (part.get("title"), source, part.get("context"), content)
        return "\n".join(line for line in lines if isinstance(line, str))


def _text_file(file: Mapping[str, Any]) -> str | None:
    """The name and the contents of a file that is given as a data URL, if it is text."""
    data = file.get("file_data")
    if isinstance(data, str) and (head := _TEXT_FILE.match(data)):
        with suppress(ValueError):
            contents = base64.b64decode(data[head.end() :]).decode("utf-8-sig")
            return f"{file['filename']}\n{contents}" if file.get("filename") else contents
    return None
