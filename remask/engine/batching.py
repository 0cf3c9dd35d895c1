"""Groups the passes of adjacent rows, and pads each group into one batch."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from remask.decoding.passes import Pass
from remask.runtimes.base import NARROW, Batch, Extent

_FAR = 4096


def group_rows(
    passes: Mapping[int, Pass], cost: Callable[[int], float], extent: Extent
) -> list[range]:
    """Join a row to the group before it where padding costs less than a batch of its own."""
    groups: list[range] = []
    width = start = 0
    for row, new in sorted(passes.items()):
        if groups and groups[-1].stop == row:
            count, joined = len(groups[-1]), max(width, len(new))
            # Padding is written to the cache too, so it must fit in every row.
            fits = max(start, new.start) + joined <= extent.capacity and joined <= NARROW
            fits &= abs(new.start - start) <= _FAR  # every row attends as far as the longest
            padded = (count + 1) * joined
            is_cheaper = cost(padded) <= cost(count * width) + cost(len(new))
            if extent.skips_padding:
                joins = sum(len(passes[n]) for n in (*groups[-1], row)) <= extent.positions
            else:
                joins = fits and padded <= extent.positions and is_cheaper
            if joins:
                groups[-1] = range(groups[-1].start, row + 1)
                width, start = joined, max(start, new.start)
                continue
        groups.append(range(row, row + 1))
        width, start = len(new), new.start
    return groups


def pack(first_row: int, passes: Sequence[Pass]) -> Batch:
    """Padding follows a row's own positions, sees itself, and is seen by nothing else."""
    width = max(map(len, passes))
    shape = (len(passes), width)
    ids, positions = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    is_mask, gate = np.zeros(shape, bool), np.zeros(shape, bool)
    pattern = np.tile(np.eye(width, dtype=bool), (len(passes), 1, 1))
    read: list[int] = []
    for row, one in enumerate(passes):
        own = slice(len(one))
        ids[row, own], positions[row, own] = one.ids, one.positions
        is_mask[row, len(one) - one.adapter_masks : len(one)] = True
        gate[row, len(one) - one.gated : len(one)] = True
        pattern[row, own, own] = one.pattern
        read += (row * width + index for index in one.read)
    starts = np.array([one.start for one in passes], np.int64)
    reads, lengths = np.array(read, np.int64), np.array(list(map(len, passes)), np.int64)
    return Batch(first_row, ids, positions, starts, pattern, is_mask, gate, reads, lengths)
