"""An engine whose runtime computes nothing, playing Nemotron at 6 tokens a pass."""

import time
from collections.abc import Sequence

import numpy as np

from remask import Engine
from remask.decoding.predictions import Predictions, Question
from remask.engine.costs import Costs
from remask.engine.limits import GPU, Limits
from remask.runtimes.base import Batch, Extent
from remask.runtimes.packed import split_table
from remask_export import Bundle

ROWS, CONTEXT = 32, 8192
_RIGHT_GUESSES = 11  # with the check's own token, 12 in a draft pass and a check pass


class InstantRuntime:
    name = "instant"

    def __init__(self, extent: Extent, pass_seconds: float = 0) -> None:
        """Like a GPU, it has each pass ready that long after `run`, whatever the host does."""
        self.extent, self._pass_seconds = extent._replace(runs_ahead=True), pass_seconds
        self._ready = 0.0
        self._text = np.zeros((CONTEXT + 64, 4), np.float32)
        self._text[:, 0] = 65 + np.arange(len(self._text)) % 26

    def run(self, batch: Batch) -> np.ndarray:
        self._ready = time.perf_counter() + self._pass_seconds
        return batch.gate[:, 0]  # which rows are drafts

    def predict(self, logits: np.ndarray, questions: Sequence[Question]) -> list[Predictions]:
        tables = [self._text[q.numbers[0] : q.numbers[-1] + 1].copy() for q in questions]
        for table, is_draft in zip(tables, logits, strict=True):
            if is_draft:
                table[_RIGHT_GUESSES:, 0] = 1
        table = np.concatenate(tables)
        if (left := self._ready - time.perf_counter()) > 0:
            time.sleep(left)
        return split_table(table, 0, questions)

    def save(self, row: int, length: int) -> np.ndarray:
        return self._text[:length]

    def restore(self, row: int, saved: np.ndarray, length: int) -> None:
        pass

    def clear(self, row: int) -> None:
        pass


def instant_engine(bundle: Bundle, pass_seconds: float = 0) -> Engine:
    limits = Limits(CONTEXT, ROWS, prefix_cache_mb=0, max_wait=3600, threads=1)
    runtime = InstantRuntime(limits.extent(bundle, GPU.positions), pass_seconds)
    return Engine(bundle, limits, runtime, Costs({1: 0.004, 1024: 0.008}, GPU.positions))
