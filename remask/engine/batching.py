"""Groups the passes of adjacent rows, and pads each group into one batch."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import numpy as np

from remask.decoding.passes import Pass
from remask.runtimes.base import NARROW, Batch, Extent

_FAR = 4096


def group_rows(
    passes: Mapping[int, Pass], cost: Callable[[int], float], extent: Extent
) -> list[range]:
    """Join a row to the group before it where padding costs less than a batch of its own."""
    groups: list[range] = []
    width = start = total = 0
    for row, new in sorted(passes.items()):
        own = len(new)
        if groups and groups[-1].stop == row:
            count, joined = len(groups[-1]), max(width, own)
            padded = (count + 1) * joined
            if extent.skips_padding:
                joins = total + own <= extent.positions
            else:
                # Padding is written to the cache too, so it must fit in every row.
                joins = (
                    max(start, new.start) + joined <= extent.capacity
                    and joined <= NARROW
                    and padded <= extent.positions
                    and abs(new.start - start) <= _FAR  # every row attends as far as the longest
                    and (own == width or cost(padded) <= cost(count * width) + cost(own))
                )
            if joins:
                groups[-1] = range(groups[-1].start, row + 1)
                width, start, total = joined, max(start, new.start), total + own
                continue
        groups.append(range(row, row + 1))
        width, start, total = own, new.start, own
    return groups


def pack(first_row: int, passes: Sequence[Pass]) -> Batch:
    """Padding follows a row's own positions, sees itself, and is seen by nothing else."""
    lengths = np.array([len(one.ids) for one in passes], np.int64)
    width = int(lengths.max())
    columns, ends = np.arange(width), lengths[:, None]
    is_own = columns < ends
    ids, positions = np.zeros((2, *is_own.shape), np.int64)
    ids[is_own] = _joined([one.ids for one in passes])
    positions[is_own] = _joined([one.positions for one in passes])
    trailing = np.array([(one.adapter_masks, one.gated) for one in passes]).T[:, :, None]
    is_mask, gate = is_own & (columns >= ends - trailing)
    pattern = np.zeros((len(passes), width, width), bool)
    pattern[:, columns, columns] = True
    for square, one in zip(pattern, passes, strict=True):
        square[: len(one.ids), : len(one.ids)] = one.pattern
    starts = np.array([one.start for one in passes], np.int64)
    rows = np.arange(len(passes)).repeat([len(one.read) for one in passes])
    reads = width * rows + _joined([one.read for one in passes])
    return Batch(first_row, ids, positions, starts, pattern, is_mask, gate, reads, lengths)


def _joined(lists: Sequence[Sequence[int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(lists), np.int64)
