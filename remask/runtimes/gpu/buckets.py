"""The fixed shapes that a step is padded to, each of which has one CUDA graph."""

from typing import NamedTuple

from remask.forward import ForwardBatch
from remask.runtimes.base import RuntimeLimits

DECODE_WIDTH = 64  # TensorRT has one profile up to this many positions, and one beyond

# Up to about 128 positions a pass takes the time to read the weights, so padding is nearly free.
_MEMORY_BOUND = (4, 16, 32, 64, 128)


class Bucket(NamedTuple):
    """A step's padded size. Context lengths are not part of it: kernels read them as data."""

    positions: int
    rows: int  # of logits


def max_positions(limits: RuntimeLimits) -> int:
    return max(limits.token_budget, limits.widest_pass)


def buckets_for(limits: RuntimeLimits) -> list[Bucket]:
    """In rising order. Each size above 128 has two buckets: for 128 rows of logits, and for all."""
    most, sizes = max_positions(limits), list(_MEMORY_BOUND)
    while sizes[-1] < most:
        sizes.append(sizes[-1] * 3 // 2 if sizes[-1] % 3 else sizes[-1] * 4 // 3)
    return sorted(
        {
            Bucket(min(size, most), min(size, rows, limits.token_budget))
            for size in sizes
            for rows in (_MEMORY_BOUND[-1], size)
        }
    )


def check(batch: ForwardBatch, limits: RuntimeLimits, groups: int = 1) -> None:
    """An index that is out of range on a GPU ends the process's use of it, so the host checks."""
    if len(batch.block_tables) != groups:
        raise ValueError(f"a batch has {len(batch.block_tables)} cache groups, not {groups}")
    count, sequences, rows = len(batch.input_ids), len(batch.lengths), len(batch.logit_indices)
    if (
        count > max_positions(limits)
        or sequences > limits.sequences
        or rows > limits.token_budget
        or batch.lengths.max() > limits.slots
        or not 0 <= batch.block_tables.min() <= batch.block_tables.max() < limits.pages
    ):
        raise ValueError(
            f"a batch of {count} positions and {rows} rows of logits, in {sequences} sequences of "
            f"up to {batch.lengths.max()} slots and pages up to {batch.block_tables.max()}, "
            f"is outside {limits}"
        )
