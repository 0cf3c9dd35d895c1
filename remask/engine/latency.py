"""Predicts a forward pass's time on this machine, and so which drafts are worth their positions.

The model is measured at load, and learns from steps.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, combinations
from typing import NamedTuple, Self

import numpy as np

from remask.engine.cache.manager import pages_for
from remask.forward import (
    GATE,
    MAX_DRAFT_WIDTH,
    ForwardBatch,
    ForwardPass,
    SpeculativePass,
    draft_layout,
)
from remask.models.architecture import Architecture
from remask.runtimes.base import Runtime
from remask.sampling import Sampler
from remask_client import Request

_MEASURED_WIDTHS = (1, 2, 4, 6, 8, 12, 16, MAX_DRAFT_WIDTH)
_ROUNDS, _ENOUGH_SECONDS = 7, 1.5
_DUMMY_IDS = 128
_WIDEST = 1024  # beyond this, time grows in line with the positions
# The host's seconds for a draft token or a mask. With a CPU's runtime, it samples them too.
_CPU_DRAFT_SECONDS, _GPU_DRAFT_SECONDS = 2e-4, 2e-5
_CPU_PROPOSAL_SECONDS = 1.5e-4  # for one sequence's draft. A GPU works meanwhile

_LARGEST_ERROR = 0.5  # in log time: a step that lost its core for a while says little
_SCALE_RATE = 0.2  # the machine's overall speed is followed within a few steps
_TERM_RATE, _LARGEST_TERM_RATE = 0.01, 0.3  # for each step since a term was last corrected
_REFRESH_STEPS = 16


class Workload(NamedTuple):
    positions: int
    context: int = 0  # cached slots, over all sequences
    pairs: int = 0  # of a new position and a cached slot that it attends to
    has_masks: bool = False  # the adapter's weights are read as well


def workload_of(passes: Iterable[ForwardPass]) -> Workload:
    positions = context = pairs = has_masks = 0
    for each in passes:
        count = len(each.ids)
        positions += count
        context += each.context
        pairs += count * (each.context + count // 2)
        has_masks = has_masks or each.layout.item(GATE, -1)
    return Workload(positions, context, pairs, bool(has_masks))


class LatencyModel:
    """A piecewise linear curve over positions, plus a term for each other field of `Workload`.

    A step's error first corrects one factor on all of them, since a busy machine slows every pass
    alike. What is left corrects the terms, each by its share of the prediction.
    """

    def __init__(
        self,
        seconds: Mapping[int, float],
        *,
        per_slot: float = 0,
        per_pair: float = 0,
        adapter: float = 0,
        per_draft: float = 0,
        per_proposal: float = 0,
        learns: bool = False,
    ) -> None:
        """`seconds` has the time of a pass with no context, by its positions."""
        curve = dict(sorted(seconds.items()))
        slope = _last_slope(curve)
        while (width := max(curve)) < _WIDEST:
            curve[2 * width] = curve[width] + width * slope
        self.per_draft, self.per_proposal, self.learns = per_draft, per_proposal, learns
        self._widths = list(curve)
        self._terms = [*curve.values(), per_slot, per_pair, adapter]
        self._corrected = [0] * len(self._terms)  # the step at which each term was last corrected
        self._scale, self._steps = 1.0, 0
        self._refresh()

    @classmethod
    def measure(cls, runtime: Runtime, architecture: Architecture) -> Self:
        """Time passes of several widths, in turns. This warms the runtime up as well."""
        time_pass(runtime, 1)  # the first pass also pages the weights in
        began, limits, a = time.perf_counter(), runtime.limits, architecture
        rounds: list[list[float]] = []
        while len(rounds) < _ROUNDS and time.perf_counter() - began < _ENOUGH_SECONDS:
            rounds.append([time_pass(runtime, width) for width in _MEASURED_WIDTHS])
        single, *others = np.median(rounds, axis=0).tolist()
        # One position can have a kernel of its own. From two on, the time is convex: flat while
        # the pass is memory-bound. A point above a chord is noise, and would look like a bad width.
        points = dict(zip(_MEASURED_WIDTHS[1:], others, strict=True))
        # With experts it is not: each further position adds fewer new experts to read.
        for low, width, high in combinations(() if a.experts else points, 3):
            chord = float(np.interp(width, (low, high), (points[low], points[high])))
            points[width] = min(points[width], chord)
        seconds = {1: single, **{width: max(cost, single) for width, cost in points.items()}}
        # A GPU is memory-bound well beyond those.
        width, widest = MAX_DRAFT_WIDTH, min(limits.token_budget, limits.slots)
        slowest = math.inf if a.experts and runtime.is_asynchronous else 1.5 * single
        while seconds[width] < slowest and (width := 2 * width) <= widest:
            seconds[width] = min(time_pass(runtime, width) for _ in range(3))
        added = [time_pass(runtime, 6, masks=3) - time_pass(runtime, 6) for _ in rounds[:3]]
        # Attention's terms start from its share of the bytes and of the arithmetic.
        products_a_pair = 2 * a.layers * a.heads * a.head_dim
        return cls(
            seconds,
            per_slot=single * a.cache_values_per_token / a.active_parameters,
            per_pair=_last_slope(seconds) * products_a_pair / a.active_parameters,
            adapter=max(float(np.median(added)), 0.01 * single),
            per_draft=_GPU_DRAFT_SECONDS if runtime.is_asynchronous else _CPU_DRAFT_SECONDS,
            per_proposal=0 if runtime.is_asynchronous else _CPU_PROPOSAL_SECONDS,
            learns=True,
        )

    def seconds(self, positions: int) -> float:
        """The time of a pass with no context."""
        widest = len(self._curve) - 1
        return self._curve[min(positions, widest)] * max(positions / widest, 1)

    def seconds_of(self, positions: np.ndarray) -> np.ndarray:
        """`seconds` for each of many widths."""
        widest = len(self._curve) - 1
        return self._curve_array[np.minimum(positions, widest)] * np.maximum(positions / widest, 1)

    def predict(self, work: Workload) -> float:
        attention = work.context * self.per_slot + work.pairs * self.per_pair
        return self.seconds(work.positions) + attention + work.has_masks * self.adapter

    def positions_within(self, seconds: float) -> int:
        return bisect_left(self._curve, seconds * (1 + 1e-9)) - 1

    def observe(self, work: Workload, seconds: float) -> None:
        """Learn from the time that a real step took."""
        if not self.learns or seconds <= 0:
            return
        self._steps += 1
        parts = [(index, weight * self._terms[index]) for index, weight in self._weights(work)]
        total = sum(part for _, part in parts)
        error = math.log(seconds / (total * self._scale))
        error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        self._scale *= math.exp(_SCALE_RATE * error)
        for index, part in parts:
            if part:  # a width that is seldom run learns more from each of its steps
                rate = min(_TERM_RATE * (self._steps - self._corrected[index]), _LARGEST_TERM_RATE)
                self._terms[index] *= math.exp(rate * error * part / total)
                self._corrected[index] = self._steps
        if not self._steps % _REFRESH_STEPS:
            self._refresh()

    def _weights(self, work: Workload) -> list[tuple[int, float]]:
        """The index of each term that the workload uses, and its multiplier."""
        widths, count = self._widths, len(self._widths)
        high = min(max(bisect_left(widths, work.positions), 1), count - 1)
        along = (work.positions - widths[high - 1]) / (widths[high] - widths[high - 1])
        if along > 1:
            curve = [(high, work.positions / widths[high])]
        else:
            curve = [(high - 1, 1 - along), (high, along)]
        return [*curve, *enumerate(work[1:], count)]

    def _refresh(self) -> None:
        *curve, self.per_slot, self.per_pair, self.adapter = (
            term * self._scale for term in self._terms
        )
        # Noise only ever adds time, so a wider pass bounds the narrower ones.
        times = np.minimum.accumulate(curve[::-1])[::-1]
        self._curve_array = np.interp(np.arange(self._widths[-1] + 1), self._widths, times)
        self._curve = self._curve_array.tolist()  # a list is faster to index


def _last_slope(curve: Mapping[int, float]) -> float:
    """Seconds a position, between the two widest points."""
    low, high = sorted(curve)[-2:]
    return max((curve[high] - curve[low]) / (high - low), 1e-9)


def dummy_pass(context: int, count: int, request: Request, masks: int = 0) -> ForwardPass:
    """`count` positions that mean nothing, with logits for up to 1,024 of them.

    Their tokens differ, so that they choose as many experts as a text would.
    """
    rows = range(min(count, _WIDEST))
    sampling = Sampler(request, 0).at_offsets([], [], rows)
    ids = [n % _DUMMY_IDS for n in range(count)]
    return ForwardPass(context, ids, draft_layout(count - masks, (masks,)), rows, sampling)


def dummy_batch(runtime: Runtime, step: ForwardPass, copies: int = 1) -> ForwardBatch:
    """A batch for a runtime that no engine uses yet. It may name a page several times."""
    groups = len(runtime.layout.windows)
    table = [page % runtime.limits.pages for page in range(pages_for(step.end) * groups)]
    return ForwardBatch.of([step] * copies, [table] * copies, groups)


def time_pass(runtime: Runtime, width: int, masks: int = 0) -> float:
    step = dummy_pass(0, width, Request(prompt=[0]), masks)
    batch = dummy_batch(runtime, step)
    began = time.perf_counter()
    runtime.sample(runtime.run(batch), [step.sampling])
    return time.perf_counter() - began


def share_positions(
    passes: Sequence[SpeculativePass],
    base: Workload,
    tokens: float,
    spare: int,
    latency: LatencyModel,
    price: float = 1,
) -> list[int]:
    """Each pass's extra positions, of `spare` in all, where they add most tokens a second.

    `base` is the step without them, and `tokens` what it yields. Under load a pass is
    compute-bound, and then no draft is worth its position. `price` scales the added time.
    """
    base_seconds = latency.predict(base)
    costs = latency.per_draft + latency.per_pair * np.array([each.context for each in passes])
    best_rate, best = tokens / base_seconds, np.zeros(0, int)
    # Any mask brings the adapter's weights into the pass, so a plan with none is weighed too.
    plans = {0.0: [each.gains[: each.leading_drafts] for each in passes]}
    if any(each.leading_drafts < len(each.gains) for each in passes):
        plans[(not base.has_masks) * latency.adapter] = [each.gains for each in passes]
    for adapter_seconds, plan in plans.items():
        owners, gains = (each[: max(spare, 0)] for each in _ranked(plan))
        if len(gains):
            widths = latency.seconds_of(base.positions + np.arange(len(gains) + 1))
            added = widths[1:] - widths[0] + adapter_seconds + costs[owners].cumsum()
            rates = (tokens + gains.cumsum()) / (base_seconds + price * added)
            if rates.max() > best_rate:
                best_rate, best = rates.max(), owners[: rates.argmax() + 1]
    return np.bincount(best, minlength=len(passes)).tolist()


def _ranked(plan: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """Each position's pass and gain, the best first. One pass's positions keep their order."""
    owners = np.arange(len(plan)).repeat([len(each) for each in plan])
    gains = np.fromiter(chain.from_iterable(plan), float, len(owners))
    ranks = np.fromiter(chain.from_iterable(accumulate(each, min) for each in plan), float)
    order = np.argsort(-ranks, kind="stable")
    return owners[order], gains[order]
