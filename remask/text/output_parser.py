"""Detokenizes an answer, and splits its thinking and tool calls from its text."""

from collections.abc import Callable, Sequence

from remask.text.stages import Stage
from remask.text.stream import Decode, TextStream
from remask.text.tools.parser import CallReader
from remask_client import ToolCall


class OutputParser:
    def __init__(
        self,
        decode: Decode,
        stages: Sequence[Stage] = (),
        before: Sequence[int] = (),
        thought_label: str = "",
    ) -> None:
        """`thought_label` is text that may lead the thinking, and is no part of it."""
        self._label, self._unsure = thought_label, ""
        self.decode, self._stages = decode, stages
        self._answer, self._thought = TextStream(decode, before), TextStream(decode)
        self._calls = next((each for each in stages if isinstance(each, CallReader)), None)
        self.text = self.reasoning = ""
        self.may_stop = any(stage.may_stop for stage in stages)
        self.stopped = False
        self._after_thought = False  # the blank line there belongs to neither

    @property
    def held(self) -> str:
        return "".join(stage.held for stage in reversed(self._stages))

    @property
    def has_calls(self) -> bool:
        return bool(self._calls and self._calls.count)

    def use_token_bytes(self, bytes_of: Callable[[int], bytes]) -> None:
        """Without them, a final U+FFFD is taken for a character that was cut off."""
        self._answer.bytes_of = self._thought.bytes_of = bytes_of

    def take_calls(self) -> list[ToolCall]:
        return self._calls.take() if self._calls else []

    def add_thinking(self, tokens: Sequence[int], trims_answer: bool) -> None:
        """Newlines at its end are dropped, since a template writes them itself in the next turn."""
        self._count(tokens)
        text = self._unsure + self._thought.push(tokens)
        if self._label and self._label.startswith(text):
            self._unsure = text
        else:
            text, self._label = text.removeprefix(self._label), ""
            text = text if self.reasoning else text.lstrip()
            sure = text.rstrip("\n")
            self.reasoning, self._unsure = self.reasoning + sure, text[len(sure) :]
        self._after_thought = trims_answer

    def add_answer(self, tokens: Sequence[int]) -> None:
        self._count(tokens)
        text = self._answer.push(tokens)
        if self._after_thought:
            text = text.lstrip("\n")
            self._after_thought = not text
        for stage in self._stages:
            text = stage.push(text)
            self.stopped |= stage.stopped
        self.text += text

    def _count(self, tokens: Sequence[int]) -> None:
        if self._calls:
            self._calls.count_tokens(len(tokens))

    def close(self, was_cut: bool) -> None:
        text = ""
        for stage in self._stages:
            text = "" if stage.stopped else stage.push(text) + stage.flush(was_cut)
        self.text += text
