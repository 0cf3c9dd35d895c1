"""Divides a batch's attention into tiles of positions, and splits of their contexts."""

from typing import NamedTuple

import numpy as np

from remask.forward import ForwardBatch
from remask.runtimes.kernels.arguments import KEY_BLOCK, query_rows

_SHORTEST_SPLIT = 2 * KEY_BLOCK
_MOST_SPLITS = 32  # of one context, since they are merged one after another


class AttentionPlan(NamedTuple):
    work: tuple[np.ndarray, ...]  # the fields of `AttentionWork`
    splits: np.ndarray  # for each position


class AttentionPlanner:
    """A few sequences can't keep a GPU busy, so their contexts are split until they do."""

    def __init__(self, heads: int, kv_heads: int, programs: int) -> None:
        """`programs` is how many the device runs at once. With 0, no context is split."""
        group = heads // kv_heads
        self._tile = query_rows(group) // group
        self._extra = -(-programs // kv_heads)  # splits, beyond one for each tile

    def most_work(self, positions: int, sequences: int) -> int:
        return min(positions, sequences + positions // self._tile) + self._extra

    def most_partials(self, positions: int) -> int:
        return positions + self._extra * min(self._tile, positions)

    def plan(self, batch: ForwardBatch) -> AttentionPlan:
        places = np.arange(len(batch.sequence)) - batch.starts[batch.sequence]
        firsts = np.flatnonzero(places % self._tile == 0)
        counts = np.append(firsts[1:], len(places)) - firsts
        reach = np.where(batch.visible_bits, batch.lengths[batch.sequence], batch.visible_until)
        ends = np.maximum.reduceat(reach, firsts)
        size = longest = int(ends.max())
        if self._extra:
            size = max(int(ends.sum()) // self._extra, longest // _MOST_SPLITS) + 1
        size = max(size + -size % KEY_BLOCK, _SHORTEST_SPLIT)
        splits = np.maximum(-(-ends // size), 1)
        tiles = np.arange(len(firsts)).repeat(splits)
        indices = np.arange(len(tiles)) - (splits.cumsum() - splits)[tiles]
        starts = indices * size
        work = firsts[tiles], counts[tiles], indices, starts, np.minimum(starts + size, ends[tiles])
        return AttentionPlan(work, splits.repeat(counts))
