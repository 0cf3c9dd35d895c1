"""A draft head's `Selection` in NumPy: each row's scores depend on the token of the row before."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from remask.program.ops import Program, Selection
from remask.runtimes import host_sampling
from remask.runtimes.host_sampling import HostSamplingResult, best_of
from remask.sampling import EXCLUDED, SamplingRequest, SamplingResult

# A Markov head scores only this many of the highest logits. All of Qwen3's vocabulary would be
# 155 MB to read for each guess.
_SHORTLIST = 4096


class HostSampler:
    """Samples a program's output, through its `Selection` if it has one."""

    def __init__(self, program: Program, tensors: Mapping[str, np.ndarray]) -> None:
        self._selection, self._embedding = program.selection, tensors["embedding.weight"]
        names = program.selection.weights if program.selection else ()
        self._weights = {name: tensors[name].astype(np.float32) for name in names}

    def __call__(
        self, output: np.ndarray, requests: Sequence[SamplingRequest]
    ) -> list[SamplingResult]:
        if not self._selection:
            return host_sampling.sample(output, requests, self._embedding)
        parts = np.split(output, np.cumsum([len(each.noise_keys) for each in requests]))
        given = self._selection, self._weights, len(self._embedding)
        return [_Selected(own, each, *given) for own, each in zip(parts, requests, strict=False)]


class _Selected(HostSamplingResult):
    """A row is scored when it is first sampled."""

    def __init__(
        self,
        output: np.ndarray,
        sampling: SamplingRequest,
        selection: Selection,
        weights: Mapping[str, np.ndarray],
        vocab: int,
    ) -> None:
        super().__init__(output, sampling)
        self._given, self._hidden = np.split(output, [selection.width], axis=1)
        self._logits, self._scored = np.empty((len(output), vocab), np.float32), 0
        self._selection, self._weights = selection, weights

    def soft_embeddings(self) -> np.ndarray:
        return self._hidden

    def confidence(self, row: int) -> float:
        s, weights = self._selection, self._weights
        assert s.confidence and s.confidence_bias
        (weight,), (bias,) = weights[s.confidence], weights[s.confidence_bias]
        inputs = np.concatenate([self._hidden[row], self._predecessor(row)])[: len(weight)]
        return (1 + math.tanh(float(inputs @ weight + bias) / 2)) / 2

    def _contenders(self, row: int) -> tuple[np.ndarray | None, np.ndarray]:
        while self._scored <= row:
            self._score(self._scored)
            self._scored += 1
        return super()._contenders(row)

    def _score(self, row: int) -> None:
        s, weights, scores = self._selection, self._weights, self._given[row]
        ids = np.arange(s.width)
        if s.successors:
            query = self._predecessor(row)
            if s.projection:
                query = query * (weights[s.projection] @ self._hidden[row])
            ids, scores = best_of(scores, s.top_k or _SHORTLIST)
            scores = scores + weights[s.successors][ids] @ query
        if s.id_offsets:
            ids = ids + weights[s.id_offsets][ids].astype(int)
        self._logits[row] = EXCLUDED
        self._logits[row, ids] = scores

    def _predecessor(self, row: int) -> np.ndarray:
        if not (name := self._selection.predecessors):
            return np.zeros(0, np.float32)
        return self._weights[name][self.token(row - 1) if row else self._sampling.anchor]
