"""Reads tool calls out of an answer's text, as it streams."""

import re
from collections.abc import Sequence

from remask.text.stages import Stage, start_of_partial
from remask.text.tools.arguments import argument_reader
from remask.text.tools.formats import CALL_ID, ID_PATTERN, CallForm
from remask_client import ToolCall
from remask_client.chat import Tool

MOST_REQUIRED_CALLS = 16
_SHORTEST_TAG_START = 4  # characters of a tag; fewer could well be text


class CallReader(Stage):
    """Takes calls out of the text. A grammar has held them to the form, so none is checked."""

    def __init__(
        self,
        form: CallForm,
        tools: Sequence[Tool],
        only_at_start: bool = False,
        must_call: bool = False,
    ) -> None:
        self._must_call = must_call
        self._form, self._only_at_start = form, only_at_start or not form.tag
        self._schemas = {t["function"]["name"]: t["function"]["parameters"] for t in tools}
        # Without a tag, only a tool's name tells a call from an answer in JSON.
        heads = [form.opening + name + form.middle for name in self._schemas]
        self._starts = [form.tag] if form.tag else heads
        middle = ID_PATTERN.join(map(re.escape, form.middle.split(CALL_ID)))
        self._middle = re.compile(middle or r"(?=[{<(])")
        self._read = self._read_text  # the parser's state; returns whether to go on
        self._rest = self._released = ""
        self._to_skip = len(form.tag + form.opening)
        self._pieces: list[ToolCall] = []
        self.count = 0

    def push(self, text: str) -> str:
        self._rest += text
        while not self.stopped and self._read():
            pass
        self.held = self._rest if self._read == self._read_text else ""
        released, self._released = self._released, ""
        return released

    def flush(self, was_cut: bool) -> str:
        """Release the held text, unless it is the start of a call that was cut off."""
        rest = super().flush(was_cut)
        is_markup = self._must_call or (self._form.tag and len(rest.strip()) >= _SHORTEST_TAG_START)
        return "" if was_cut and is_markup else rest

    def take(self) -> list[ToolCall]:
        pieces, self._pieces = self._pieces, []
        return pieces

    def count_tokens(self, count: int) -> None:
        """The answer has grown by this many tokens, whose text comes next."""

    def _begin_call(self, name: str) -> None:
        self._pieces.append(ToolCall(self.count, name, ""))
        self.count += 1

    def _add_arguments(self, text: str, is_last: bool) -> None:
        if text:
            self._pieces.append(ToolCall(self.count - 1, "", text))

    def _read_text(self) -> bool:
        starts, rest = self._starts, self._rest
        if self._only_at_start and not any(s.startswith(rest[: len(s)]) for s in starts):
            self._read = self._pass_on
            return True
        if found := [at for start in starts if (at := rest.find(start)) >= 0]:
            self._released += rest[: min(found)].rstrip()
            self._rest, self._read = rest[min(found) :], self._read_name
            return True
        safe = len(rest[: start_of_partial(rest, starts)].rstrip())
        self._released, self._rest = self._released + rest[:safe], rest[safe:]
        return False

    def _pass_on(self) -> bool:
        self._released, self._rest = self._released + self._rest, ""
        return False

    def _read_name(self) -> bool:
        rest = self._rest[self._to_skip :]
        found = self._middle.search(rest)
        if not found or (name := rest[: found.start()]) not in self._schemas:
            return False
        self._arguments = argument_reader(self._form, self._schemas[name])
        self._rest, self._read = rest[found.end() :], self._read_arguments
        self._begin_call(name)
        return True

    def _read_arguments(self) -> bool:
        text, self._rest, is_done = self._arguments.read(self._rest)
        self._add_arguments(text, is_done)
        if is_done:
            self._read = self._read_name
            self._to_skip = len(self._form.between or self._form.closing)
        return is_done


class RequiredCallReader(CallReader):
    """Reads calls under `tool_choice: required`, where a model often repeats them without end.

    The answer ends at a call that repeats an earlier one, which is dropped, or when another call
    like the last would not fit. So a call is held back while it reads like an earlier one.
    """

    may_stop = True

    def __init__(self, form: CallForm, tools: Sequence[Tool], max_tokens: int) -> None:
        super().__init__(form, tools, must_call=True)
        self._room, self._spent = max_tokens, 0  # tokens left, and those since the last call
        self._earlier: list[tuple[str, str]] = []
        self._name, self._text, self._is_held = "", "", False

    def count_tokens(self, count: int) -> None:
        self._room -= count
        self._spent += count if self._earlier or self._rest or self._name else 0

    def _begin_call(self, name: str) -> None:
        self._name, self._text, self._is_held = name, "", True
        self._add_arguments("", is_last=False)

    def _add_arguments(self, text: str, is_last: bool) -> None:
        self._text += text
        if self._is_held:
            if any(n == self._name and a.startswith(self._text) for n, a in self._earlier):
                self.stopped = is_last
                return
            super()._begin_call(self._name)
            text, self._is_held = self._text, False
        super()._add_arguments(text, is_last)
        if is_last:
            self._earlier.append((self._name, self._text))
            self.stopped = self.count == MOST_REQUIRED_CALLS or self._room < self._spent
            self._spent = 0
