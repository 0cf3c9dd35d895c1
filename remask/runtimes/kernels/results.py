"""Sampling results as they come back from a device: one small table for a whole batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from remask.sampling import CANDIDATE_RANGE, CANDIDATES, Candidates, SamplingRequest, SamplingResult

TOPS = 20  # the most `top_logprobs`
# A row has its token, that token's logprob, the entropy, and a number that is finite only if all
# logits are. Then come the top tokens and their logprobs, and the candidates and their scores.
COLUMNS = 4 + 2 * TOPS + 2 * CANDIDATES
# After those that sampling fills: a `Carry`'s two, and then any soft embedding. A draft head
# puts its confidence in the second.
INPUT, OUTCOME, SOFT_EMBEDDING = range(COLUMNS, COLUMNS + 3)


@dataclass(slots=True, eq=False)
class PackedSamplingResult:
    _table: np.ndarray
    _tokens: list[int]
    _wanted_tops: int
    is_finite: bool
    _kept: Sequence[int] = ()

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

    def confidence(self, row: int) -> float:
        return float(self._table[row, OUTCOME])

    def inputs(self) -> list[int]:
        return self._table[:, INPUT].astype(np.int64).tolist()

    def kept(self) -> Sequence[int]:
        return self._kept

    def matched(self) -> int:
        return int(self._table[-1, OUTCOME])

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


def split_tables(
    tables: Sequence[np.ndarray], samplings: Sequence[SamplingRequest]
) -> list[SamplingResult]:
    """The results of a batch that ran once for each table.

    A repeated pass gets the rows that its runs kept, which read as one draft that was all accepted.
    """
    if len(tables) == 1:
        return split_table(tables[0], samplings)
    every, sizes = np.stack(tables), np.array([len(each.noise_keys) for each in samplings])
    firsts, owners = sizes.cumsum() - sizes, np.arange(len(sizes)).repeat(sizes)
    rejections = (np.roll(every[:, :, 0], 1, 1) != every[:, :, INPUT]).cumsum(1)
    is_kept = rejections == rejections[:, firsts[owners]]
    runs, rows = is_kept.nonzero()
    order = owners[rows].argsort(kind="stable")
    table = every[runs[order], rows[order]]
    counts = np.add.reduceat(is_kept, firsts, 1, np.int64).T.tolist()
    # A NaN in a rejected row is in the sequence's pages too.
    are_finite = np.isfinite(np.add.reduceat(every[:, :, 3].sum(0), firsts)).tolist()
    results: list[SamplingResult] = []
    tokens, end = table[:, 0].astype(np.int64).tolist(), 0
    for sampling, kept, is_finite in zip(samplings, counts, are_finite, strict=True):
        own, wanted = slice(end, end := end + sum(kept)), sampling.sampler.request.top_logprobs
        results.append(PackedSamplingResult(table[own], tokens[own], wanted, is_finite, kept))
    return results
