"""Samples with NumPy, lazily: a row that the decoder never looks at costs nothing."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from remask.runtimes import noise
from remask.sampling import (
    CANDIDATE_RANGE,
    CANDIDATES,
    Candidates,
    Sampler,
    SamplingRequest,
    SamplingResult,
)
from remask_client import Request

_EMBEDDING_ROWS = 4096  # rows of the embedding that are converted to fp32 at once
_CHUNK = 256  # `best_of` takes the maximum of each chunk of this many tokens
# Noise from 32 bits is never below -3.2. So a token that is further than _REACH below the best
# can win only with noise over 6, which takes bits below _LUCKY.
_REACH, _LUCKY = 9.2, int(2**32 * math.exp(-6))


class HostSamplingResult:
    def __init__(
        self, logits: np.ndarray, sampling: SamplingRequest, embedding: np.ndarray | None = None
    ) -> None:
        if sampling.logit_scale:
            logits = logits * np.float32(sampling.logit_scale)
        self._logits, self._sampling, self._embedding = logits, sampling, embedding
        self._tokens: dict[int, int] = {}
        self.is_finite = math.isfinite(logits.min(initial=0) + logits.max(initial=0))

    def token(self, row: int) -> int:
        if row not in self._tokens:
            ids, scores = self._contenders(row)
            self._tokens[row] = int(scores.argmax() if ids is None else ids[scores.argmax()])
        return self._tokens[row]

    def tokens(self, count: int) -> list[int]:
        return list(map(self.token, range(count)))

    def logprob(self, row: int) -> float:
        logits = self._logits[row]
        return float(logits[self.token(row)] - _log_total(logits))

    def entropy(self, row: int) -> float:
        probabilities = softmax(self._logits[row])
        return -float((probabilities * np.log(probabilities)).sum())

    def top_logprobs(self, row: int) -> list[tuple[int, float]]:
        if not (count := self._sampling.sampler.request.top_logprobs):
            return []
        ids, logits = best_of(self._logits[row], count)
        logprobs = logits - _log_total(self._logits[row])
        return list(zip(ids.tolist(), logprobs.tolist(), strict=True))

    def candidates(self, row: int) -> Candidates:
        ids, scores = self._contenders(row)
        best, best_scores = best_of(scores, CANDIDATES)
        near = best_scores > best_scores[0] - CANDIDATE_RANGE
        return Candidates((best if ids is None else ids[best])[near], best_scores[near])

    def likeliest(self, row: int) -> tuple[int, float]:
        logits = self._logits[row]
        return int(logits.argmax()), float(logits.max() - _log_total(logits))

    def soft_embeddings(self) -> np.ndarray:
        assert self._embedding is not None
        shares, table = np.stack([softmax(row) for row in self._logits]), self._embedding
        parts = (slice(at, at + _EMBEDDING_ROWS) for at in range(0, len(table), _EMBEDDING_ROWS))
        return reduce(np.add, (shares[:, at] @ table[at].astype(np.float32) for at in parts))

    def confidence(self, row: int) -> float:
        raise NotImplementedError("only a draft head's result has one")

    def _contenders(self, row: int) -> tuple[np.ndarray | None, np.ndarray]:
        """The tokens that can win (None for all), and their processed and noised scores."""
        sampling, logits = self._sampling, self._logits[row]
        sampler, request = sampling.sampler, sampling.sampler.request
        if sampler.has_penalties:
            logits = penalise(logits, sampling.history_of(row), sampler.prompt_length, request)
        if bias := request.logit_bias:
            logits = logits.copy()
            logits[list(bias)] += np.array(list(bias.values()), np.float32)
        if row < len(sampling.bitmasks) and (mask := sampling.bitmasks[row]):
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), None, len(logits), "little")
            logits = np.where(allowed.view(bool), logits, np.float32(-np.inf))
        if sampler.mask_id is not None:
            logits = logits.copy()
            logits[sampler.mask_id] = -np.inf
        if sampler.is_greedy:
            return None, logits
        kept = logits / np.float32(request.temperature)
        if request.min_p:
            kept = np.where(kept >= kept.max() + math.log(request.min_p), kept, np.float32(-np.inf))
        kept = truncate(kept, request.top_k, request.top_p)
        bits = _bits(sampler, sampling.noise_keys[row], len(kept))
        ids = np.flatnonzero((kept > kept.max() - _REACH) | (bits < _LUCKY))
        return ids, kept[ids] + noise.gumbel(bits[ids])


def sample(
    logits: np.ndarray, samplings: Sequence[SamplingRequest], embedding: np.ndarray | None = None
) -> list[SamplingResult]:
    results: list[SamplingResult] = []
    for sampling in samplings:
        own, logits = logits[: len(sampling.noise_keys)], logits[len(sampling.noise_keys) :]
        results.append(HostSamplingResult(own, sampling, embedding))
    return results


def _bits(sampler: Sampler, key: int, size: int) -> np.ndarray:
    """32 random bits for each token. Cached, since a draft and its verification share noise."""
    if key not in sampler.noise:
        sampler.noise = {n: bits for n, bits in sampler.noise.items() if abs(n - key) < 8}
        sampler.noise[key] = noise.bits(noise.key_words(sampler.seed, key), size)
    return sampler.noise[key]


def best_of(values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids and values of the `count` largest, in order. Only values that reach the `count`-th
    largest of the chunks' maxima can be among them, so only those are sorted."""
    peaks = np.maximum.reduceat(values, np.arange(0, len(values), _CHUNK))
    floor = np.partition(peaks, -count)[-count] if len(peaks) >= count else -np.inf
    ids = np.flatnonzero(values >= floor)
    if len(ids) > 4 * count:
        ids = ids[np.argpartition(values[ids], -count)[-count:]]
    ids = ids[np.argsort(-values[ids])[:count]]
    return ids, values[ids]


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


def _log_total(logits: np.ndarray) -> float:
    return logits.max() - np.log(softmax(logits).max())
