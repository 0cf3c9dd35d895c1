"""Sampling results as they come back from a device: one small table for a whole batch."""

import math
from collections.abc import Sequence

import numpy as np

from remask.sampling import CANDIDATE_RANGE, CANDIDATES, Candidates, SamplingRequest, SamplingResult

TOPS = 20  # the most `top_logprobs`
# A row has its token, that token's logprob, the entropy, and a number that is finite only if all
# logits are. Then come the top tokens and their logprobs, and the candidates and their scores.
COLUMNS = 4 + 2 * TOPS + 2 * CANDIDATES
# After those that sampling fills: a `Carry`'s two, and then any soft embedding.
INPUT, OUTCOME, SOFT_EMBEDDING = range(COLUMNS, COLUMNS + 3)


class PackedSamplingResult:
    def __init__(
        self, table: np.ndarray, tokens: list[int], wanted_tops: int, is_finite: bool
    ) -> None:
        self._table, self._wanted_tops = table, wanted_tops
        self._tokens, self.is_finite = tokens, is_finite

    def token(self, row: int) -> int:
        return self._tokens[row]

    def tokens(self, count: int) -> list[int]:
        return self._tokens[:count]

    def logprob(self, row: int) -> float:
        return float(self._table[row, 1])

    def entropy(self, row: int) -> float:
        return float(self._table[row, 2])

    def top_logprobs(self, row: int) -> list[tuple[int, float]]:
        tops = self._table[row, 4 : 4 + 2 * TOPS].reshape(2, -1)
        ids, logprobs = tops[:, : self._wanted_tops].tolist()
        return list(zip(map(int, ids), logprobs, strict=True))

    def candidates(self, row: int) -> Candidates:
        ids, scores = self._table[row, 4 + 2 * TOPS : COLUMNS].reshape(2, -1)
        near = scores > scores[0] - CANDIDATE_RANGE
        return Candidates(ids[near].astype(np.int64), scores[near])

    def likeliest(self, row: int) -> tuple[int, float]:
        return int(self._table[row, 4]), float(self._table[row, 4 + TOPS])

    def soft_embeddings(self) -> np.ndarray:
        return self._table[:, SOFT_EMBEDDING:]

    def inputs(self) -> list[int]:
        return self._table[:, INPUT].astype(np.int64).tolist()

    def matched(self) -> int:
        return int(self._table[0, OUTCOME])

    def revealed(self) -> set[int]:
        return set(self._table[:, OUTCOME].nonzero()[0].tolist())


def split_table(table: np.ndarray, samplings: Sequence[SamplingRequest]) -> list[SamplingResult]:
    results: list[SamplingResult] = []
    tokens, all_finite = table[:, 0].astype(np.int64).tolist(), math.isfinite(table[:, 3].sum())
    end = 0
    for sampling in samplings:
        own = slice(end, end := end + len(sampling.noise_keys))
        is_finite = all_finite or math.isfinite(table[own, 3].sum())
        wanted = sampling.sampler.request.top_logprobs
        results.append(PackedSamplingResult(table[own], tokens[own], wanted, is_finite))
    return results
