"""What a pass costs on this machine, and the widths that follow from it."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from remask.decoding.passes import WIDEST_DRAFT, causal_pass
from remask.engine.batching import MOST_POSITIONS, pack
from remask.runtimes.base import Runtime

_MEASURED_WIDTHS = (1, 2, 4, 6, 8, 12, 16, 32)
_ROUNDS, _ENOUGH_SECONDS = 3, 2.0
_PREFILL_SLOWDOWN = 4  # a prompt's chunk may take as long as this many of the narrowest passes


class Costs:
    def __init__(self, seconds: Mapping[int, float]) -> None:
        """`seconds` has a pass's time by its positions. Beyond the widest it grows in line."""
        widths = sorted(seconds)
        # Noise only ever adds time, so a wider pass bounds the narrower ones.
        times = np.minimum.accumulate([seconds[width] for width in reversed(widths)])[::-1]
        self._table = np.interp(range(widths[-1] + 1), widths, times).tolist()
        half = widths[-1] // 2
        self.per_position = max((times[-1] - self._table[half]) / (widths[-1] - half), 1e-9)
        chunks = range(MOST_POSITIONS, WIDEST_DRAFT, -1)
        bearable = _PREFILL_SLOWDOWN * self.of(1)
        self.prefill_chunk = next((n for n in chunks if self.of(n) <= bearable), WIDEST_DRAFT)

    @classmethod
    def measure(cls, runtime: Runtime) -> "Costs":
        """Time passes of several widths, in turns. This warms the runtime up as well."""
        best = dict.fromkeys(_MEASURED_WIDTHS, float("inf"))
        began = time.perf_counter()
        for _ in range(_ROUNDS):
            for width in best:
                batch = pack(0, [causal_pass(0, [0] * width, [0] * width)])
                before = time.perf_counter()
                runtime.run(batch)
                best[width] = min(best[width], time.perf_counter() - before)
            if time.perf_counter() - began > _ENOUGH_SECONDS:
                break
        runtime.clear(0)
        return cls(best)

    def of(self, positions: int) -> float:
        beyond = positions - len(self._table) + 1
        return (
            self._table[-1] + beyond * self.per_position if beyond > 0 else self._table[positions]
        )

    def choose_extra(self, offers: Sequence[Sequence[float]], rows: int) -> int:
        """The extra positions a row that give a batch of `rows` the most tokens a second."""
        tokens = float(rows)
        best, best_rate = 0, tokens / self.of(rows)
        for extra in range(1, max(map(len, offers)) + 1):
            tokens += sum(gains[extra - 1] for gains in offers if len(gains) >= extra)
            rate = tokens / self.of(rows * (1 + extra))
            if rate > best_rate:
                best, best_rate = extra, rate
        return best
