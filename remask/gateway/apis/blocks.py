"""Divides an answer into blocks of reasoning, text and tool calls, of which one is open at a time.

They are the Responses API's output items, and the Messages API's content blocks.
"""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from remask_client import Update

Kind = Literal["reasoning", "text", "call"]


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
