"""Which token tends to follow which, as counted in the answers that an adapter learned from.

A mask is filled before the token in front of it is known. Once that token is known, these counts
correct the mask's guess, at no cost in positions.
"""

import numpy as np

_WEIGHT = 0.36  # in logits, for each nat by which a pair is commoner than chance
_SMOOTHING = 0.5
_STUTTER = 1.8  # in logits: a mask often guesses the very token that it couldn't see


class Pairs:
    def __init__(self, table: np.ndarray) -> None:
        """`table` has a row (first token, second token, count) for each pair."""
        self._firsts, self._seconds, counts = table[
            np.lexsort((-table[:, 2], table[:, 0]))
        ].T.copy()
        chance = np.bincount(self._seconds, counts)[self._seconds] / max(counts.sum(), 1)
        # The more kinds of follower a token has had, the less any one count says (Witten-Bell).
        kinds = np.bincount(self._firsts)[self._firsts] + 1
        lifts = _WEIGHT * np.log1p(counts / (_SMOOTHING * kinds * chance))
        self._lifts = lifts.astype(np.float32)
        self._shares = counts / (np.bincount(self._firsts, counts)[self._firsts] + kinds)

    def lifts(self, previous: int, tokens: np.ndarray) -> np.ndarray:
        """What to add to the logits of `tokens`, now that they are known to follow `previous`."""
        rows = self._rows(previous)
        known = dict(zip(self._seconds[rows].tolist(), self._lifts[rows].tolist(), strict=True))
        return np.array([known.get(t, 0.0) - _STUTTER * (t == previous) for t in tokens.tolist()])

    def likeliest_after(self, previous: int) -> tuple[int, float] | None:
        """The commonest follower, and its share."""
        rows = self._rows(previous)
        if rows.start == rows.stop:
            return None
        return int(self._seconds[rows.start]), float(self._shares[rows.start])

    def _rows(self, first: int) -> slice:
        return slice(*self._firsts.searchsorted(np.array([first, first + 1], self._firsts.dtype)))
