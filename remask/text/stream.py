"""Turns accepted tokens into text, in whole characters."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_PARTIAL = "\ufffd"  # what a character decodes to while some of its bytes are still to come
_CONTEXT = 4  # tokens: enough for one character, byte by byte


class TextStream:
    def __init__(self, decode: Decode, before: Sequence[int] = ()) -> None:
        """`before` is what the text goes on from: some tokenizers drop a first word's space."""
        self._decode = decode
        self.bytes_of: Callable[[int], bytes] | None = None  # tells a real U+FFFD from a cut one
        context = list(before[-_CONTEXT:])
        self._window = [] if decode(context).endswith(_PARTIAL) else context
        self._context = len(self._window)  # tokens of the window that are there only as context
        self._taken = len(decode(self._window))  # characters of the window that are dealt with

    def push(self, tokens: Sequence[int]) -> str:
        """The text that these tokens release. A character that is cut off never comes."""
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
