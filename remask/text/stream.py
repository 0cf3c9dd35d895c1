"""Turns accepted tokens into text, in whole characters."""

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_PARTIAL = "\ufffd"  # what a character decodes to while some of its bytes are still to come
_CONTEXT = 4  # tokens: enough for one character, byte by byte


class TextStream:
    def __init__(self, decode: Decode, before: Sequence[int] = ()) -> None:
        """`before` is what the text goes on from: some tokenizers drop a first word's space."""
        self._decode = decode
        context = list(before[-_CONTEXT:])
        self._window = [] if decode(context).endswith(_PARTIAL) else context
        self._context = len(self._window)  # tokens of the window that are there only as context
        self._taken = len(decode(self._window))  # characters of the window that are dealt with

    def push(self, tokens: Sequence[int]) -> str:
        """The text that these tokens release. A character that is cut off never comes."""
        self._window += tokens
        text = self._decode(self._window)
        whole = text.rstrip(_PARTIAL)
        new = whole[self._taken :]
        self._taken += len(new)
        if new and whole == text:
            self._window = self._window[self._context :]
            self._context, self._taken = len(self._window), len(self._decode(self._window))
        return new
