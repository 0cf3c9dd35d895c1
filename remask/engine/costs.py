"""What a pass costs on this machine, and the widths that follow from it."""

import heapq
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate, combinations

import numpy as np

from remask.decoding.passes import WIDEST_DRAFT, Offer, causal_pass
from remask.decoding.predictions import Sampler
from remask.engine.batching import pack
from remask.runtimes.base import Runtime
from remask_client import Request

_MEASURED_WIDTHS = (1, 2, 4, 6, 8, 12, 16, WIDEST_DRAFT)
_MEASURED_CONTEXT = 256
_ROUNDS, _ENOUGH_SECONDS = 7, 1.5
_HOST = 2e-4  # seconds of our own work for each guess or mask, on a CPU
_PREFILL_SLOWDOWN = 4  # a prompt's chunk may take as long as this many of the narrowest passes


class Costs:
    def __init__(
        self, seconds: Mapping[int, float], most_positions: int, adapter: float = 0
    ) -> None:
        """`seconds` has a pass's time by its positions. Beyond the widest it grows in line."""
        widths, self.adapter = sorted(seconds), adapter  # the time that masks add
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
        # One position can have a kernel of its own. From two on, the cost is convex, flat while
        # a pass waits on memory. A point above a chord is noise, and would look like a bad width.
        points = dict(zip(_MEASURED_WIDTHS[1:], others, strict=True))
        for low, width, high in combinations(points, 3):
            chord = np.interp(width, (low, high), (points[low], points[high]))
            points[width] = min(points[width], chord)
        seconds = {1: single, **{width: max(cost, single) for width, cost in points.items()}}
        # On a GPU, positions are still nearly free well beyond those.
        width, widest = WIDEST_DRAFT, min(extent.positions, extent.widest)
        while seconds[width] < 1.5 * single and (width := 2 * width) <= widest:
            seconds[width] = min(_time_pass(runtime, width) for _ in range(3))
        pairs = range(len(rounds) if extent.skips_padding else 0)
        added = [_time_pass(runtime, 6, masks=3) - _time_pass(runtime, 6) for _ in pairs]
        runtime.clear(0)
        return cls(seconds, extent.positions, max(float(np.median(added or [0])), 0))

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

    def share_extra(self, offers: Sequence[Offer], rows: int) -> list[int]:
        """The same, where each row can have a width of its own: the best offers go first.

        Any mask brings the adapter's weights into the pass, so it is weighed against none.
        """
        plans = []
        for has_masks in (False, True):
            gains = (offer.gains if has_masks else offer.gains[: offer.guesses] for offer in offers)
            ranked = list(heapq.merge(*([(-gain, n) for gain in g] for n, g in enumerate(gains))))
            tokens = accumulate((-loss for loss, _ in ranked), initial=float(rows))
            rate, count = max(
                (won / (self.of(rows + extra) + has_masks * self.adapter + extra * _HOST), extra)
                for extra, won in enumerate(tokens)
            )
            plans.append((rate, ranked[:count]))
        granted = Counter(n for _, n in max(plans)[1])
        return [granted[n] for n in range(len(offers))]


def _time_pass(runtime: Runtime, width: int, masks: int = 0) -> float:
    start = min(_MEASURED_CONTEXT, runtime.extent.capacity - width)
    batch = pack(
        0, [causal_pass(start, [0] * (width - masks), [0] * (width - masks - 1) + [masks])]
    )
    batch.positions[:] = 0  # the widest can be longer than a tiny model's context
    question = Sampler(Request(prompt=[0]), 0).ask([], [], range(width))
    began = time.perf_counter()
    runtime.predict(runtime.run(batch), [question])
    return time.perf_counter() - began
