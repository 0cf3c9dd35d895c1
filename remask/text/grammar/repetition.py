"""Leads a JSON answer out of an exact loop. It would run to its limit, and never parse."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

_LEAST_TOKENS, _LEAST_ROUNDS = 48, 4
_REMEMBERED = 256  # tokens
_NUMBERS = re.compile(rb"(?=.*,)([-\d.,\[\] ]|true|false|null)+")


class ExitTokens(NamedTuple):
    """Sets of tokens, as masks."""

    of_string: np.ndarray
    of_number: np.ndarray
    # All but those that go on to another item, in a list of objects or lists, or of strings.
    of_list: np.ndarray
    of_strings: np.ndarray

    @classmethod
    def among(cls, spellings: Sequence[bytes]) -> "ExitTokens":
        def matching(pattern: bytes) -> np.ndarray:
            found = list(map(bool, map(re.compile(pattern).search, spellings)))
            return np.packbits(found, bitorder="little")

        closing = matching(rb'^[^\\]*"'), matching(rb"^[,}\]]")
        return cls(*closing, ~matching(rb"[}\]],"), ~matching(rb'",|^,'))


class RepetitionGuard(NamedTuple):
    """Texts have a character for each token, so that `rfind` does the searching."""

    exits: ExitTokens
    bytes_of: Callable[[int], bytes]
    prompt: str
    tail: str = ""
    period: str = ""  # of the loop that the answer is in
    was_met: bool = False

    def after(self, token: int) -> "RepetitionGuard":
        tail = self.tail[1 - _REMEMBERED :] + chr(token)
        ending = tail[-_LEAST_TOKENS // 2 :]
        period = tail[tail.rfind(ending, 0, -1) + len(ending) :]
        rounds = max(_LEAST_ROUNDS, -(-_LEAST_TOKENS // max(len(period), 1)))
        # What the prompt has is being copied, and a list of equal numbers can well be meant.
        is_loop = period and tail.endswith(period * rounds) and period * 2 not in self.prompt
        if not is_loop or _NUMBERS.fullmatch(self._spell(period)):
            period = ""
        return self._replace(tail=tail, period=period, was_met=self.was_met or bool(period))

    def narrow(self, allowed: bytes) -> bytes:
        """To the tokens that end the looping value, if the grammar has any."""
        if self.period:
            exits, spelt = self.exits, self._spell(self.period)
            of_list = exits.of_list if re.search(rb"[}\]]", spelt) else exits.of_strings
            for wanted in [of_list] if b'"' in spelt else [exits.of_string, exits.of_number]:
                if (both := np.frombuffer(allowed, np.uint8, len(wanted)) & wanted).any():
                    return both.tobytes().ljust(len(allowed), b"\0")
        return allowed

    def _spell(self, text: str) -> bytes:
        return b"".join(self.bytes_of(ord(token)) for token in text)
