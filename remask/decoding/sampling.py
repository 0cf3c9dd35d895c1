"""Chooses tokens so that a seed gives one text, however many positions a pass checks.

Token n is the argmax of the processed logits plus Gumbel noise keyed by (seed, n). That is an
exact draw from the processed distribution, and the same draw whenever it is made.
"""

import secrets
from collections.abc import Sequence

import numpy as np

from remask_client import Request

_COLDEST = 1e-5  # any temperature below this is greedy


class Sampler:
    def __init__(self, request: Request, prompt_length: int, mask_id: int | None = None) -> None:
        self._request, self._prompt_length, self._mask_id = request, prompt_length, mask_id
        self._seed = secrets.randbits(64) if request.seed is None else request.seed
        self._noise: dict[int, np.ndarray] = {}
        self._chance = np.random.default_rng(self._seed)
        self.is_greedy = request.temperature < _COLDEST

    def choose(self, logits: np.ndarray, tokens: Sequence[int]) -> int:
        """The token after `tokens`, which are the prompt and the answer so far."""
        return int(self.scores(logits, tokens).argmax())

    def scores(self, logits: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        logits = self._process(logits, tokens)
        if self.is_greedy:
            return logits
        return logits + self._gumbel(len(tokens) - self._prompt_length, len(logits))

    def draw(self, logits: np.ndarray, tokens: Sequence[int]) -> int:
        """A fresh draw each time, for unchecked strategies: a mask that stays is drawn again."""
        logits = self._process(logits, tokens)
        if self.is_greedy:
            return int(logits.argmax())
        totals = np.where(logits > -np.inf, softmax(logits), 0).cumsum(dtype=float)
        return int(np.searchsorted(totals, self._chance.random() * totals[-1], side="right"))

    def _process(self, logits: np.ndarray, tokens: Sequence[int]) -> np.ndarray:
        request = self._request
        logits = penalise(logits, tokens, self._prompt_length, request)
        if self._mask_id is not None:
            logits = logits.copy()
            logits[self._mask_id] = -np.inf
        if self.is_greedy:
            return logits
        return truncate(logits / np.float32(request.temperature), request.top_k, request.top_p)

    def _gumbel(self, n: int, size: int) -> np.ndarray:
        """Kept for a while: a guess that shares the noise of its check is right more often."""
        if n not in self._noise:
            self._noise = {m: noise for m, noise in self._noise.items() if abs(m - n) < 8}
            # Drawn in fp64: in fp32 about one token in 200 would meet a zero, and infinite noise.
            waits = np.random.default_rng([n, self._seed]).standard_exponential(size)
            self._noise[n] = -np.log(waits.astype(np.float32))
        return self._noise[n]


def penalise(
    logits: np.ndarray, tokens: Sequence[int], prompt_length: int, request: Request
) -> np.ndarray:
    """Repetition counts the prompt, as in transformers. The other two don't, as at OpenAI."""
    if (factor := request.repetition_penalty) != 1:
        logits, seen = logits.copy(), np.unique(tokens)
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
    if (request.presence_penalty or request.frequency_penalty) and len(tokens) > prompt_length:
        logits = logits.copy()
        seen, counts = np.unique(tokens[prompt_length:], return_counts=True)
        logits[seen] -= request.presence_penalty + request.frequency_penalty * counts
    return logits


def truncate(logits: np.ndarray, top_k: int, top_p: float) -> np.ndarray:
    """Keep the `top_k` likeliest tokens, and of those the fewest that hold `top_p` of the mass."""
    if 0 < top_k < len(logits):
        logits = np.where(logits >= np.partition(logits, -top_k)[-top_k], logits, -np.inf)
    if top_p < 1:
        probabilities = softmax(logits)
        # All tokens below this floor hold less than 1 - top_p together, so they need no sorting.
        floor = (1 - top_p) / (2 * len(logits))
        ranked = np.sort(probabilities[probabilities >= floor])[::-1]
        last = min(int(np.searchsorted(ranked.cumsum(dtype=float), top_p)), len(ranked) - 1)
        logits = np.where(probabilities >= ranked[last], logits, -np.inf)
    return logits


def softmax(logits: np.ndarray) -> np.ndarray:
    # The floor keeps `exp` away from subnormal results, which are a hundred times slower.
    weights = np.exp(np.maximum(logits - logits.max(), -60))
    return weights / weights.sum()


def log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - logits.max() + np.log(softmax(logits).max())
