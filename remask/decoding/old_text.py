"""A caller's prediction of the answer, and where in it the answer has got to."""

from collections.abc import Sequence
from typing import NamedTuple

SOLID = 4  # a match of this many tokens is seldom chance
MATCH_LENGTHS = (32, 16, 8, SOLID, 3, 2, 1)

_START = "\U0010ffff" * SOLID  # before both texts, so that they match to begin with


class Expected(NamedTuple):
    tokens: Sequence[int] = ()
    matched: int = 0  # tokens before them that the answer and the old text share, at least


class OldText:
    """Texts have a character for each token, so that `find` does the searching."""

    def __init__(self, tokens: Sequence[int], prompt_length: int) -> None:
        self._old, self._new = _START + "".join(map(chr, tokens)), _START
        self._offset = prompt_length - len(_START)
        self._place = self._answered = len(_START)  # in each text, at the last solid match

    def expect(self, tokens: Sequence[int], most: int) -> Expected:
        """What the old text has after the end of `tokens`, which are the prompt and the answer."""
        self._new += "".join(map(chr, tokens[self._offset + len(self._new) :]))
        for length in MATCH_LENGTHS:
            if length <= len(self._new) and (place := self._find(self._new[-length:])):
                if length > SOLID:
                    self._place, self._answered = place, len(self._new)
                return Expected(list(map(ord, self._old[place : place + most])), length)
        return Expected()

    def _find(self, ending: str) -> int:
        """The place after `ending`: in step with the answer, or next ahead, or behind; or 0."""
        in_step = self._place + len(self._new) - self._answered
        if in_step <= len(self._old) and self._old.endswith(ending, 0, in_step):
            return in_step
        at = self._old.find(ending, max(self._place - len(ending) + 1, 0))
        if at < 0 and len(ending) > SOLID:
            at = self._old.rfind(ending)
        return 0 if at < 0 else at + len(ending)
