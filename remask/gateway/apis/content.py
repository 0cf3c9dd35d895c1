"""Converts between chat messages and the parts, items and blocks of the three chat APIs."""

import base64
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from remask.gateway.apis.fields import Object, member, objects, wrong_type
from remask_client import Update
from remask_client.chat import IMAGE_TYPES, LONGEST_NAME, read_image

_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_TEXT_KEYS = dict.fromkeys(_TEXTS, "text") | {"refusal": "refusal"}  # by a part's type
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/json)(?:;[\w=-]+)?;base64,")
_MOST_NAMED = 8  # types, in a warning
_IMAGE_MARK = uuid.uuid4().hex

_SEPARATORS = {"content": "\n\n", "reasoning_content": ""}

Kind = Literal["reasoning", "text", "call"]


class PartReader:
    """Reads one request's content parts as text.

    A part that the model can't read, such as audio, becomes a note that says so. Clients resend
    their whole history and users can't edit it, so a refusal would end the conversation for good.

    An image that the model can read is written into the text, between two `_IMAGE_MARK`s. So a
    history is joined and stored as text, and `with_images` makes parts of it again.
    """

    def __init__(self) -> None:
        self.reads_images = False
        self._unread: dict[str, str] = {}  # each type that has become a note, and its first place

    @property
    def warning(self) -> str | None:
        if not self._unread:
            return None
        kinds = ", ".join(list(self._unread)[:_MOST_NAMED])
        return f"the model can't read these, and was given a note in their place: {kinds}"

    def text(self, place: str, content: Any) -> str:
        """The text of a string, or of a list of parts."""
        if content is None or isinstance(content, str):
            return content or ""
        return join("\n", [self.part(at, part) for at, part in objects(place, content)])

    def part(self, at: str, part: Mapping[str, Any]) -> str:
        kind, text = member(part, f"{at}.type", str, "text"), None
        if kind in _TEXT_KEYS:
            text = member(part, f"{at}.{_TEXT_KEYS[kind]}", str)
        elif kind in IMAGE_TYPES and self.reads_images:
            image = read_image(at, part)["image_url"]
            text = f"{_IMAGE_MARK}{image['detail']} {image['url']}{_IMAGE_MARK}"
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
        """Flatten a message's content to a string, and move thinking to `reasoning_content`."""
        if not isinstance(message.get("content"), list):
            return message
        texts, thoughts = [], []
        for place, part in objects(f"{at}.content", message["content"]):
            if part.get("type") in _THOUGHTS:
                thoughts.append(self.text(place, part.get("thinking") or part.get("text")))
            else:
                texts.append(self.part(place, part))
        read = message | {"content": join("\n", texts)}
        if any(thoughts) and not message.get("reasoning_content"):
            read["reasoning_content"] = "\n".join(thoughts)
        return read

    def with_images(self, message: Object) -> Object:
        """Only users and tools can show images. Any other becomes a note."""
        changed = dict(message)
        for key in _SEPARATORS:
            if not (isinstance(text := message.get(key), str) and _IMAGE_MARK in text):
                continue
            pieces = text.split(_IMAGE_MARK)
            if self.reads_images and message.get("role") in ("user", "tool"):
                changed[key] = [_as_part(each, n % 2) for n, each in enumerate(pieces) if each]
            else:
                changed[key] = self.note("messages", "image").join(pieces[::2])
        return changed

    def refuse_lone_question(self, messages: Sequence[Mapping[str, Any]], has_tools: bool) -> None:
        """Refuse a one-message chat with an unreadable part: a note would only waste an answer."""
        turns = [each for each in messages if each.get("role") not in ("system", "developer")]
        if self._unread and len(turns) == 1 and turns[0].get("role") == "user" and not has_tools:
            kind, at = next(iter(self._unread.items()))
            readable = "text and images" if self.reads_images else "text"
            advice = f"this model reads {readable} only, so send a description or a transcript"
            if self.reads_images and kind == "image":
                advice = "an image must be in a user's message or a tool's result"
            raise wrong_type(at, {"type": kind}, advice)

    def _document(self, at: str, part: Mapping[str, Any]) -> str | None:
        """A document's text, or None if it isn't a text document."""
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


def join(separator: str, texts: Sequence[str]) -> str:
    """With nothing between an image and the text beside it, as in chat templates."""
    pieces = list(texts[:1])
    for before, text in pairwise(texts):
        is_beside_image = before.endswith(_IMAGE_MARK) or text.startswith(_IMAGE_MARK)
        pieces += "" if is_beside_image else separator, text
    return "".join(pieces)


def _as_part(piece: str, is_image: int) -> Object:
    if not is_image:
        return {"type": "text", "text": piece}
    detail, _, url = piece.partition(" ")
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def _text_file(file: Mapping[str, Any]) -> str | None:
    """The name and the contents of a file that is given as a data URL, if it is text."""
    data = file.get("file_data")
    if isinstance(data, str) and (head := _TEXT_FILE.match(data)):
        with suppress(ValueError):
            contents = base64.b64decode(data[head.end() :]).decode("utf-8-sig")
            return f"{file['filename']}\n{contents}" if file.get("filename") else contents
    return None


class History:
    """Builds a chat's messages from Responses items or Anthropic blocks.

    A turn's texts are kept as a list and joined at the end, so that the work stays linear.
    """

    def __init__(self, *earlier: Object) -> None:
        self._turns = [
            message | {key: [message[key]] for key in _SEPARATORS if key in message}
            for message in earlier
        ]
        calls = (call for message in earlier for call in message.get("tool_calls", ()))
        self._names = {call["id"]: call["function"]["name"] for call in calls}

    def messages(self) -> list[Object]:
        return list(map(_joined, self._turns))

    def say(self, role: str, text: str) -> None:
        if role in ("assistant", "system"):  # most templates take only one of these in a row
            self._turn_of(role)["content"].append(text)
        else:
            self._turns.append({"role": role, "content": [text]})

    def think(self, text: str) -> None:
        if text:
            self._turn_of("assistant").setdefault("reasoning_content", []).append(text)

    def call(self, id_: str, name: str, arguments: str) -> None:
        self._names[id_] = name = name[:LONGEST_NAME]  # each of its results has a copy
        call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").setdefault("tool_calls", []).append(call)

    def result(self, id_: str, text: str) -> None:
        """Some templates write the function's name, which these dialects give only in the call."""
        name = self._names.get(id_)
        self._turns.append({"role": "tool", "tool_call_id": id_, "name": name, "content": [text]})

    def _turn_of(self, role: str) -> Object:
        if not self._turns or self._turns[-1]["role"] != role:
            self._turns.append({"role": role, "content": []})
        return self._turns[-1]


def _joined(turn: Object) -> Object:
    keys = turn.keys() & _SEPARATORS.keys()
    return turn | {key: _SEPARATORS[key].join(filter(None, turn[key])) for key in keys}


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of a call's function
    text: str = ""  # or a call's arguments
    is_cut: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])


class Change(NamedTuple):
    what: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


class Blocks:
    """Divides an answer into blocks of reasoning, text and tool calls. One is open at a time."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self._calls: dict[int, Block] = {}
        self._blank = ""  # white space around calls makes no block of its own

    def add(self, update: Update) -> Iterator[Change]:
        calls = Update.join([update]).tool_calls
        for call in calls:  # the rest of an open call was written before any new text
            if call.number in self._calls:
                yield from self._extend(self._calls[call.number], call.arguments)
        if update.reasoning:
            yield from self._write("reasoning", update.reasoning)
        text, self._blank = self._blank + update.text, ""
        is_all = update.finish_reason and not calls and not self._calls
        if text.strip() or self._is_open("text") or is_all:
            yield from self._write("text", text)
        else:
            self._blank = text
        for call in calls:
            if call.number not in self._calls:
                yield from self._start("call", call.name)
                self._calls[call.number] = self.all[-1]
                yield from self._extend(self.all[-1], call.arguments)
        if update.finish_reason and self.all:
            self.all[-1].is_cut = update.finish_reason == "length"
            yield Change("stop", self.all[-1])

    def _is_open(self, kind: Kind) -> bool:
        return bool(self.all) and self.all[-1].kind == kind

    def _write(self, kind: Kind, text: str) -> Iterator[Change]:
        if not self._is_open(kind):
            yield from self._start(kind)
        yield from self._extend(self.all[-1], text)

    def _start(self, kind: Kind, name: str = "") -> Iterator[Change]:
        if self.all:
            yield Change("stop", self.all[-1])
        self.all.append(Block(kind, len(self.all), name))
        yield Change("start", self.all[-1])

    def _extend(self, block: Block, text: str) -> Iterator[Change]:
        if text:
            block.text += text
            yield Change("delta", block, text)
