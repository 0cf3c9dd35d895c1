"""Shares a step's spare positions between drafts and masks, where they add most tokens a second."""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import islice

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
    fixed = base_seconds - latency.seconds(base.positions)
    costs = [latency.per_draft + latency.per_pair * each.context for each in passes]
    best_rate, best = tokens / base_seconds, list[tuple[float, int]]()
    # Any mask brings the adapter's weights into the pass, so a plan with none is weighed too.
    for has_masks in (False, True):
        gains = (each.gains if has_masks else each.gains[: each.leading_drafts] for each in passes)
        losses = ([(-gain, index) for gain in each] for index, each in enumerate(gains))
        ranked = list(islice(heapq.merge(*losses), spare))
        won, other = tokens, fixed + (has_masks and not base.has_masks) * latency.adapter
        count = 0
        for extra, (loss, index) in enumerate(ranked, 1):
            won, other = won - loss, other + costs[index]
            added = latency.seconds(base.positions + extra) + other - base_seconds
            if (rate := won / (base_seconds + price * added)) > best_rate:
                best_rate, count = rate, extra
        best = ranked[:count] or best
    granted = Counter(index for _, index in best)
    return [granted[index] for index in range(len(passes))]
