"""An engine whose runtime computes nothing, playing Nemotron at 6 tokens a pass."""

import time
from collections.abc import Sequence

import numpy as np

from remask import Engine
from remask.engine.latency import LatencyModel
from remask.engine.limits import GPU, Limits
from remask.forward import ForwardBatch
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.packed import COLUMNS, split_table
from remask.sampling import SamplingRequest, SamplingResult
from remask_export import Bundle

STREAMS, CONTEXT = 32, 8192
_ACCEPTED = 11  # with the verifying pass's own token, that is 12 in two passes


class InstantRuntime:
    name, kernels, is_asynchronous = "instant", "none", True

    def __init__(self, limits: RuntimeLimits, pass_seconds: float = 0) -> None:
        """Like a GPU, it has each pass ready that long after `run`, whatever the host does."""
        self.limits, self._pass_seconds, self._ready = limits, pass_seconds, 0.0
        self._text = np.zeros((CONTEXT + 64, COLUMNS), np.float32)
        self._text[:, 0] = 65 + np.arange(len(self._text)) % 26

    def run(self, batch: ForwardBatch) -> np.ndarray:
        self._ready = time.perf_counter() + self._pass_seconds
        return batch.gate[batch.starts[1:] - 1]  # which sequences are drafting

    def sample(
        self, logits: np.ndarray, requests: Sequence[SamplingRequest]
    ) -> list[SamplingResult]:
        tables = [self._text[r.noise_keys[0] : r.noise_keys[-1] + 1].copy() for r in requests]
        for table, is_draft in zip(tables, logits, strict=True):
            if is_draft:
                table[_ACCEPTED:, 0] = 1
        table = np.concatenate(tables)
        if (left := self._ready - time.perf_counter()) > 0:
            time.sleep(left)
        return split_table(table, requests)

    def copy_page(self, source: int, target: int) -> None:
        pass

    def clear_pages(self, pages: Sequence[int]) -> None:
        pass


def instant_engine(bundle: Bundle, pass_seconds: float = 0) -> Engine:
    limits = Limits(CONTEXT, STREAMS, prefix_cache_mb=1, max_wait=3600, threads=1)
    runtime = InstantRuntime(limits.for_runtime(bundle, GPU.token_budget), pass_seconds)
    return Engine(bundle, limits, runtime, LatencyModel({1: 0.004, 1024: 0.008}))
