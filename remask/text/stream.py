"""Turns settled tokens into text that is safe to send: whole characters, and no stop string."""

from collections.abc import Callable, Sequence

_PARTIAL = "\ufffd"  # what a character decodes to while some of its bytes are still to come
_CONTEXT = 4  # tokens: enough for one character, byte by byte


class TextStream:
    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stops: Sequence[str] = (),
        before: Sequence[int] = (),
    ) -> None:
        """`before` is what the text goes on from: some tokenizers drop a first word's space."""
        self._decode, self._stops = decode, stops
        context = list(before[-_CONTEXT:])
        self._window = [] if decode(context).endswith(_PARTIAL) else context
        self._context = len(self._window)  # tokens of the window that are there only as context
        self._taken = len(decode(self._window))  # characters of the window that are dealt with
        self.held = ""  # decoded, but perhaps the start of a stop string
        self.stopped = False

    def push(self, tokens: Sequence[int]) -> str:
        """The text that these tokens release."""
        self._window += tokens
        text = self._decode(self._window)
        whole = text.rstrip(_PARTIAL)
        new = whole[self._taken :]
        self._taken += len(new)
        if new and whole == text:
            self._window = self._window[self._context :]
            self._context, self._taken = len(self._window), len(self._decode(self._window))
        return self._release(new) if self._stops else new

    def flush(self) -> str:
        """What is left when the answer ends. A character that was cut off is dropped."""
        rest, self.held = self.held, ""
        return rest

    def _release(self, new: str) -> str:
        text = self.held + new
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.held, self.stopped = "", True
            return text[: min(found)]
        starts = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._stops)
        )
        safe = next(starts, len(text))
        self.held = text[safe:]
        return text[:safe]
