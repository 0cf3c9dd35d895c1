"""The lowest score that `min_p`, `top_k` and `top_p` keep, found by bisection instead of a sort."""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import RowInputs
from remask.runtimes.kernels.common import INFINITY

_LONGEST_BLOCK = 16384


def run(scores: Tensor, by_row: RowInputs) -> Tensor:
    """A floor for each row: minus infinity for one that keeps every token."""
    count, vocab = scores.shape
    floors = scores.new_empty(count)
    grid, blocks = common.row_blocks(count, min(vocab, _LONGEST_BLOCK))
    options = by_row.temperatures, by_row.top_k, by_row.top_p, by_row.min_p
    common.launch(truncate, grid, scores, floors, *options, count, VOCAB=vocab, **blocks)
    return floors


@triton.jit(do_not_specialize=["count"])
def truncate(
    scores: tl.tensor,
    floors: tl.tensor,
    temperatures: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    temperature = tl.load(temperatures + rows, rows < count, 0.0)
    k, p = tl.load(top_k + rows, rows < count, 0), tl.load(top_p + rows, rows < count, 1.0)
    has_k, has_p = (temperature > 0) & (k > 0), (temperature > 0) & (p < 1)
    least = tl.load(min_p + rows, (rows < count) & (temperature > 0), 0.0)
    is_cut, floor = has_k | has_p | (least > 0), tl.full([ROWS], -INFINITY, tl.float32)
    if tl.max(is_cut.to(tl.int32)):
        starts, zero = scores + rows.to(tl.int64) * VOCAB, tl.full([ROWS], 0, tl.float32)
        # With a slope of 0 every token weighs 1, so the mass above a score is a count.
        _, _, peak = _sweep(starts, is_cut, zero + INFINITY, zero, zero, VOCAB, BLOCK)
        _, floor, _ = _sweep(starts, is_cut, floor, zero, zero, VOCAB, BLOCK)
        lowest = peak + temperature * tl.log(tl.where(least > 0, least, 1.0))
        floor = tl.where(least > 0, tl.maximum(floor, lowest), floor)
        floor = _bisect(starts, has_k, floor, peak, zero, k.to(tl.float32), VOCAB, BLOCK)
        slope = 1 / tl.where(is_cut, temperature, 1.0)
        mass, _, _ = _sweep(starts, has_p, floor, peak, slope, VOCAB, BLOCK)
        floor = _bisect(starts, has_p, floor, peak, slope, p * mass, VOCAB, BLOCK)
    tl.store(floors + rows, tl.where(is_cut & (floor < INFINITY), floor, -INFINITY), rows < count)


@triton.jit
def _bisect(
    starts: tl.tensor,
    is_wanted: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    slope: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest score from which on the mass reaches `target`, and at least `low`.

    Each round moves one end past the middle, to a score of the row.
    """
    high = tl.where(is_wanted, peak, low)
    while tl.max((low < high).to(tl.int32)) > 0:
        is_open, middle = low < high, low * 0.5 + high * 0.5
        pivot = tl.where(middle > low, middle, high)
        mass, above, below = _sweep(starts, is_open, pivot, peak, slope, VOCAB, BLOCK)
        low = tl.where(is_open & (mass >= target), above, low)
        high = tl.where(is_open & ~(mass >= target), below, high)
    return low


@triton.jit
def _sweep(
    starts: tl.tensor,
    is_wanted: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    slope: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass of the allowed tokens from `pivot` up, their lowest score, and the next below."""
    mass = tl.full(pivot.shape, 0, tl.float32)
    above, below = mass + INFINITY, mass - INFINITY
    for offset in range(0, VOCAB, BLOCK):
        tokens = offset + tl.arange(0, BLOCK)[None, :]
        x = tl.load(starts[:, None] + tokens, is_wanted[:, None] & (tokens < VOCAB), -INFINITY)
        is_kept = (x >= pivot[:, None]) & (x > -INFINITY)
        gaps = tl.where(is_kept, x - peak[:, None], 0.0)
        mass += tl.sum(tl.where(is_kept, tl.exp(gaps * slope[:, None]), 0.0), 1)
        above = tl.minimum(above, tl.min(tl.where(is_kept, x, INFINITY), 1))
        below = tl.maximum(below, tl.max(tl.where(is_kept, -INFINITY, x), 1))
    return mass, above, below
