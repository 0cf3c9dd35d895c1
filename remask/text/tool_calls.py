"""How a model writes tool calls, and reading them back out of its text."""

import json
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from remask.text.stages import Stage, start_of_partial
from remask_client import InvalidRequest, ToolCall
from remask_client.chat import Message, Tool

_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class CallForm(NamedTuple):
    """Two calls read: tag, opening, name, middle, arguments, between, name, ..., closing."""

    tag: str
    opening: str
    middle: str
    between: str
    closing: str

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        joined = self.between.join(name + self.middle + arguments for name, arguments in calls)
        return self.tag + self.opening + joined + self.closing


OWN_FORM = CallForm(
    "<tool_call>",
    '\n{"name": "',
    '", "arguments": ',
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
)


def find_form(render: Callable[[list[Message], list[Tool]], str]) -> CallForm | None:
    """Learn the form from how a template writes two calls. None unless it is JSON after a tag."""
    names, arguments = ("FirstName", "OtherName"), {"key": 1}
    schema = {"type": "object", "properties": {"key": {"type": "integer", "description": "."}}}
    functions = [{"name": name, "description": ".", "parameters": schema} for name in names]
    tools = [{"type": "function", "function": function} for function in functions]
    calls = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
        for name in names
    ]
    question = {"role": "user", "content": "?"}
    try:
        plain = render([question, {"role": "assistant", "content": "\ue000"}], tools)
        called = render(
            [question, {"role": "assistant", "content": "", "tool_calls": calls}], tools
        )
    except InvalidRequest:
        return None
    before, _, after = plain.partition("\ue000")
    if names[0] not in before:  # the template doesn't show the model its tools
        return None
    differing = (at for at, (a, b) in enumerate(zip(before, called, strict=False)) if a != b)
    written = called[next(differing, len(before)) :].removesuffix(after).strip()
    value = re.escape(json.dumps(arguments))
    shape = rf"({_TAG.pattern})(.*?){names[0]}(.+?){value}(.+?){names[1]}\3{value}(.*)"
    match = re.fullmatch(shape, written, re.DOTALL)
    return CallForm(*match.groups()) if match else None


class CallReader(Stage):
    """Takes calls out of the text. A grammar has held them to the form, so none is checked."""

    def __init__(self, form: CallForm, only_at_start: bool) -> None:
        self._form, self._only_at_start = form, only_at_start
        self._read = self._read_text  # the step in hand; each returns whether to go on
        self._rest = self._released = ""
        self._to_skip = self._depth = 0
        self._in_string = self._escaped = False
        self._pieces: list[ToolCall] = []
        self.count = 0

    def push(self, text: str) -> str:
        self._rest += text
        while self._read():
            pass
        self.held = self._rest if self._read == self._read_text else ""
        released, self._released = self._released, ""
        return released

    def take(self) -> list[ToolCall]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read_text(self) -> bool:
        tag, rest = self._form.tag, self._rest
        if self._only_at_start and not tag.startswith(rest[: len(tag)]):
            self._read = self._pass_on
            return True
        if tag in rest:
            text, _, self._rest = rest.partition(tag)
            self._released += text.rstrip()
            self._read, self._to_skip = self._read_name, len(self._form.opening)
            return True
        safe = len(rest[: start_of_partial(rest, [tag])].rstrip())
        self._released, self._rest = self._released + rest[:safe], rest[safe:]
        return False

    def _pass_on(self) -> bool:
        self._released, self._rest = self._released + self._rest, ""
        return False

    def _read_name(self) -> bool:
        name, found, rest = self._rest[self._to_skip :].partition(self._form.middle)
        if found:
            self._pieces.append(ToolCall(self.count, name, ""))
            self._rest, self._read, self.count = rest, self._read_arguments, self.count + 1
        return bool(found)

    def _read_arguments(self) -> bool:
        length = next((n for n, char in enumerate(self._rest, 1) if self._ends_at(char)), None)
        arguments = self._rest[:length]
        if arguments:
            self._pieces.append(ToolCall(self.count - 1, "", arguments))
        self._rest = self._rest[len(arguments) :]
        if length:
            self._read, self._to_skip = self._read_name, len(self._form.between)
        return bool(length)

    def _ends_at(self, char: str) -> bool:
        if self._in_string:
            self._in_string = self._escaped or char != '"'
            self._escaped = char == "\\" and not self._escaped
        else:
            self._in_string = char == '"'
            self._depth += (char == "{") - (char == "}")
        return not self._depth
