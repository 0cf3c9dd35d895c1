"""What a pass costs on this machine, and the widths that follow from it."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from remask.decoding.passes import WIDEST_DRAFT, causal_pass
from remask.decoding.predictions import Sampler
from remask.engine.batching import pack
from remask.runtimes.base import Runtime
from remask_client import Request

_MEASURED_WIDTHS = (1, 2, 4, 8, 12, 16, WIDEST_DRAFT)
_MEASURED_CONTEXT = 256
_ROUNDS, _ENOUGH_SECONDS = 7, 1.5
_PREFILL_SLOWDOWN = 4  # a prompt's chunk may take as long as this many of the narrowest passes


class Costs:
    def __init__(self, seconds: Mapping[int, float], most_positions: int) -> None:
        """`seconds` has a pass's time by its positions. Beyond the widest it grows in line."""
        widths = sorted(seconds)
        # Noise only ever adds time, so a wider pass bounds the narrower ones.
        times = np.minimum.accumulate([seconds[width] for width in reversed(widths)])[::-1]
        self._table = np.interp(range(widths[-1] + 1), widths, times).tolist()
        half = widths[-1] // 2
        self.per_position = max((times[-1] - self._table[half]) / (widths[-1] - half), 1e-9)
        chunks = range(most_positions, WIDEST_DRAFT, -1)
        bearable = _PREFILL_SLOWDOWN * self.of(1)
        self.prefill_chunk = next((n for n in chunks if self.of(n) <= bearable), WIDEST_DRAFT)

    @classmethod
    def measure(cls, runtime: Runtime) -> "Costs":
        """Time passes of several widths, in turns. This warms the runtime up as well."""
        began, extent = time.perf_counter(), runtime.extent
        rounds: list[list[float]] = []
        while len(rounds) < _ROUNDS and time.perf_counter() - began < _ENOUGH_SECONDS:
            rounds.append([_time_pass(runtime, width) for width in _MEASURED_WIDTHS])
        single, *others = np.median(rounds, axis=0)
        # One position has a kernel of its own. From two on, a line is truer than the points,
        # whose noise would look like a sweet spot.
        line = np.poly1d(np.polyfit(_MEASURED_WIDTHS[1:], others, 1))
        seconds = {1: single, **{width: max(line(width), single) for width in (2, WIDEST_DRAFT)}}
        # On a GPU, positions are still nearly free well beyond those.
        width, widest = WIDEST_DRAFT, min(extent.positions, extent.widest)
        while seconds[width] < 1.5 * single and (width := 2 * width) <= widest:
            seconds[width] = min(_time_pass(runtime, width) for _ in range(3))
        runtime.clear(0)
        return cls(seconds, extent.positions)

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


def _time_pass(runtime: Runtime, width: int) -> float:
    start = min(_MEASURED_CONTEXT, runtime.extent.capacity - width)
    batch = pack(0, [causal_pass(start, [0] * width, [0] * width)])
    batch.positions[:] = 0  # the widest can be longer than a tiny model's context
    question = Sampler(Request(prompt=[0]), 0).ask([], [], range(width))
    began = time.perf_counter()
    runtime.predict(runtime.run(batch), [question])
    return time.perf_counter() - began
