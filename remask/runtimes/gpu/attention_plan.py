"""Divides a batch's attention into tiles of positions, and splits of their contexts."""

from typing import NamedTuple

import numpy as np

from remask.forward import ForwardBatch
from remask.runtimes.kernels.arguments import SHORTEST_SPLIT, SPLITS_AN_OCTAVE, query_rows

# The slots at which a context's splits start: every 128 up to 2,048, and then 8 for each doubling.
_SLOTS = np.arange(0, 1 << 25, SHORTEST_SPLIT, np.int32)
_STARTS = _SLOTS[(_SLOTS == 0) | ((_SLOTS & -_SLOTS) * 2 * SPLITS_AN_OCTAVE > _SLOTS)]


class AttentionPlan(NamedTuple):
    work: tuple[np.ndarray, ...]  # the fields of `AttentionWork`
    splits: np.ndarray  # for each position, how many programs share its context


class AttentionPlanner:
    """A few sequences can't keep a GPU busy, so the ends of their contexts go to further programs.

    A tile's first program takes any number of splits, and each further one takes one. No plan
    changes a result, so a batch's lengths need only be upper bounds.
    """

    def __init__(self, heads: int, kv_heads: int, programs: int) -> None:
        """`programs` is how many the device runs at once. With 0, no context is split."""
        group = heads // kv_heads
        self._tile = query_rows(group) // group
        self._at_once = -(-programs // kv_heads)
        self._extra = 2 * self._at_once  # the most entries of work, beyond one for each tile
        self.most_shared = 2 * self._extra  # the most entries that belong to split tiles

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
        splits = np.maximum(_STARTS.searchsorted(ends), 1)
        leading = self._leading_splits(splits, int(ends.sum()))
        entries = np.maximum(splits - leading, 0) + 1
        longest_first = np.argsort(-ends, kind="stable")
        own = entries[longest_first]
        tiles = longest_first.repeat(own)
        indices = np.arange(len(tiles)) - (own.cumsum() - own).repeat(own)
        starts = np.where(indices, _STARTS[leading + indices - 1], 0)
        key_ends = np.minimum(_STARTS[leading + indices], ends[tiles])
        work = firsts[tiles], counts[tiles], indices, starts, key_ends
        return AttentionPlan(work, entries.repeat(counts))

    def _leading_splits(self, splits: np.ndarray, slots: int) -> int:
        """How many splits a tile's first program takes: an even share, or more to save entries."""
        most = int(splits.max())
        if not self._extra:
            return most
        counts = np.arange(
            min(max(_STARTS.searchsorted(slots // self._at_once), 1), most), most + 1
        )
        fits = np.maximum(splits[:, None] - counts, 0).sum(0) <= self._extra
        return int(counts[fits.argmax()])
