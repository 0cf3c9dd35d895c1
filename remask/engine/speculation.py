"""Shares a step's spare positions between drafts and masks, where they add most tokens a second."""

from collections.abc import Sequence
from itertools import accumulate, chain

import numpy as np

from remask.engine.latency import LatencyModel, Workload
from remask.forward import SpeculativePass


def share_positions(
    passes: Sequence[SpeculativePass],
    base: Workload,
    tokens: float,
    spare: int,
    latency: LatencyModel,
    price: float = 1,
) -> list[int]:
    """The extra positions for each pass, of `spare` in all.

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
