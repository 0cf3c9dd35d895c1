"""Which token tends to follow which, as counted in the answers that an adapter learned from.

A mask is filled before the token in front of it is known. Once that token is known, these counts
correct the mask's candidates, at no cost in positions.
"""

import numpy as np

_WEIGHT = 0.36  # in logits, for each nat by which a pair is commoner than chance
_SMOOTHING = 0.5
_STUTTER = 1.8  # in logits: a mask often drafts the very token that it couldn't see


class BigramTable:
    def __init__(self, table: np.ndarray) -> None:
        """`table` has a row (first token, second token, count) for each pair."""
        firsts, seconds, counts = table[np.lexsort((table[:, 1], table[:, 0]))].T.astype(np.int64)
        chance = np.bincount(seconds, counts)[seconds] / max(counts.sum(), 1)
        # The more kinds of follower a token has had, the less any one count says (Witten-Bell).
        kinds = np.bincount(firsts)[firsts] + 1
        biases = _WEIGHT * np.log1p(counts / (_SMOOTHING * kinds * chance))
        # In order, with a last key beyond all others for a search to end at.
        self._keys, self._biases = np.append(firsts << 32 | seconds, 1 << 62), np.append(biases, 0)
        shares = counts / (np.bincount(firsts, counts)[firsts] + kinds)
        rising = np.argsort(counts, kind="stable")
        followers = zip(seconds[rising].tolist(), shares[rising].tolist(), strict=True)
        self._likeliest = dict(zip(firsts[rising].tolist(), followers, strict=True))

    def logit_biases(self, previous: int, tokens: np.ndarray) -> np.ndarray:
        """What to add to the logits of `tokens`, now that they are known to follow `previous`."""
        wanted = tokens + (previous << 32)
        rows = self._keys.searchsorted(wanted)
        return self._biases[rows] * (self._keys[rows] == wanted) - _STUTTER * (tokens == previous)

    def likeliest_after(self, previous: int) -> tuple[int, float] | None:
        """The commonest follower, and its share."""
        return self._likeliest.get(previous)
