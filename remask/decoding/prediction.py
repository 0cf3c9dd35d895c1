"""Drafts from a request's `prediction`, by tracking where in it the answer has got to."""

from collections.abc import Sequence
from typing import NamedTuple

RELIABLE_MATCH = 4  # a match of this many tokens is seldom chance
MATCH_LENGTHS = (32, 16, 8, RELIABLE_MATCH, 3, 2, 1)

_START = "\U0010ffff" * RELIABLE_MATCH  # before both texts, so that they match to begin with


class PredictedTokens(NamedTuple):
    tokens: Sequence[int] = ()
    matched: int = 0  # tokens before them that the answer and the prediction share, at least


class PredictionDrafter:
    """Texts have a character for each token, so that `find` does the searching."""

    def __init__(self, tokens: Sequence[int], prompt_length: int) -> None:
        self._predicted, self._answer = _START + "".join(map(chr, tokens)), _START
        self._offset = prompt_length - len(_START)
        self._place = self._answered = len(_START)  # in each text, at the last reliable match

    def propose(self, tokens: Sequence[int], most: int) -> PredictedTokens:
        """What the prediction has after `tokens`, which are the prompt and the answer."""
        self._answer += "".join(map(chr, tokens[self._offset + len(self._answer) :]))
        for length in MATCH_LENGTHS:
            if length <= len(self._answer) and (place := self._find(self._answer[-length:])):
                if length > RELIABLE_MATCH:
                    self._place, self._answered = place, len(self._answer)
                return PredictedTokens(
                    list(map(ord, self._predicted[place : place + most])), length
                )
        return PredictedTokens()

    def _find(self, ending: str) -> int:
        """The place after `ending`: in step with the answer, or next ahead, or behind; or 0."""
        in_step = self._place + len(self._answer) - self._answered
        if in_step <= len(self._predicted) and self._predicted.endswith(ending, 0, in_step):
            return in_step
        at = self._predicted.find(ending, max(self._place - len(ending) + 1, 0))
        if at < 0 and len(ending) > RELIABLE_MATCH:
            at = self._predicted.rfind(ending)
        return 0 if at < 0 else at + len(ending)
