"""Detokenizes an answer, and splits its thinking and tool calls from its text."""

from collections.abc import Callable, Sequence

from remask.text.stages import Stage
from remask.text.tools.parser import CallReader
from remask_client import ToolCall

Decode = Callable[[Sequence[int]], str]

_PARTIAL = "\ufffd"  # what a character decodes to while some of its bytes are still to come
_CONTEXT = 4  # tokens: enough for one character, byte by byte


class TextStream:
    """An incremental detokenizer, which releases only whole characters."""

    def __init__(self, decode: Decode, before: Sequence[int] = ()) -> None:
        """`before` has the preceding tokens, since some tokenizers drop a first word's space."""
        self._decode = decode
        self.bytes_of: Callable[[int], bytes] | None = None  # tells a real U+FFFD from a cut one
        context = list(before[-_CONTEXT:])
        self._window = [] if decode(context).endswith(_PARTIAL) else context
        self._context = len(self._window)  # tokens of the window that are there only as context
        self._taken = len(decode(self._window))  # characters of the window that are dealt with

    def push(self, tokens: Sequence[int]) -> str:
        """Return the new text. An incomplete character waits for the rest of its bytes."""
        self._window += tokens
        text = self._decode(self._window)
        whole = text.rstrip(_PARTIAL)
        if whole != text:
            whole = text[: len(whole) + self._final_replacements()]
        new = whole[self._taken :]
        self._taken += len(new)
        if new and whole == text:
            self._window = self._window[self._context :]
            self._context, self._taken = len(self._window), len(self._decode(self._window))
        return new

    def _final_replacements(self) -> int:
        """How many U+FFFD the model has written in full at the window's end."""
        if self.bytes_of is None:
            return 0
        # A special token decodes to nothing. So may one space, but not two.
        shown = (token for token in self._window if self._decode([token, token]))
        text = b"".join(map(self.bytes_of, shown)).decode(errors="ignore")
        return len(text) - len(text.rstrip(_PARTIAL))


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
        """Give the tokens' bytes, which tell a real final U+FFFD from a cut character."""
        self._answer.bytes_of = self._thought.bytes_of = bytes_of

    def take_calls(self) -> list[ToolCall]:
        return self._calls.take() if self._calls else []

    def add_thinking(self, tokens: Sequence[int], trims_answer: bool) -> None:
        """Add thinking tokens. Final newlines are dropped, since templates write their own."""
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
        self._add_text(text)

    def _add_text(self, text: str) -> None:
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
