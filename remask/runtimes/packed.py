"""Predictions as they come back from a device: one small table for a whole batch."""

import math
from collections.abc import Sequence

import numpy as np

from remask.decoding.predictions import Predictions, Question


class PackedPredictions:
    """Views of one table. A row: token, logprob, entropy, total, top logprobs, candidates."""

    def __init__(
        self, table: np.ndarray, tokens: list[int], tops: int, wanted_tops: int, is_finite: bool
    ) -> None:
        self._table, self._tops, self._wanted_tops = table, tops, wanted_tops
        self._tokens, self.is_finite = tokens, is_finite

    def token(self, read: int) -> int:
        return self._tokens[read]

    def logprob(self, read: int) -> float:
        return float(self._table[read, 1])

    def entropy(self, read: int) -> float:
        return float(self._table[read, 2])

    def top_logprobs(self, read: int) -> list[tuple[int, float]]:
        ids, logprobs = self._table[read, 4 : 4 + 2 * self._tops].reshape(2, -1).tolist()
        return list(zip(map(int, ids), logprobs, strict=True))[: self._wanted_tops]

    def candidates(self, read: int) -> tuple[np.ndarray, np.ndarray]:
        ids, scores = self._table[read, 4 + 2 * self._tops :].reshape(2, -1)
        return ids.astype(np.int64), scores


def split_table(table: np.ndarray, tops: int, questions: Sequence[Question]) -> list[Predictions]:
    answers: list[Predictions] = []
    tokens, is_sound = table[:, 0].astype(np.int64).tolist(), math.isfinite(table[:, 3].sum())
    end = 0
    for question in questions:
        own = slice(end, end := end + len(question.numbers))
        is_finite = is_sound or math.isfinite(table[own, 3].sum())
        wanted = question.sampler.request.top_logprobs
        answers.append(PackedPredictions(table[own], tokens[own], tops, wanted, is_finite))
    return answers
