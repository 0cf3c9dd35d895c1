"""The lowest score that `min_p`, `top_k` and `top_p` keep, found by bisection instead of a sort.

One sweep over the vocabulary leaves each of several thousand lanes with its two best scores, and
the bisection runs on those, in registers. It goes on over the whole vocabulary only if some lane's
third best could be kept as well, which takes a nucleus of hundreds of tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import RowInputs
from remask.runtimes.kernels.common import INFINITY

_LANES = 4096


def run(scores: Tensor, by_row: RowInputs) -> Tensor:
    """A floor for each row: minus infinity for one that keeps every token."""
    count, vocab = scores.shape
    floors = scores.new_empty(count)
    grid, blocks = common.row_blocks(count, min(vocab, _LANES))
    blocks["num_warps"] = 16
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
        best, second, third, floor = _best_of_lanes(starts, is_cut, VOCAB, BLOCK)
        row, peak = (starts, best, second, third), tl.max(best, 1)
        lowest = peak + temperature * tl.log(tl.where(least > 0, least, 1.0))
        floor = tl.where(least > 0, tl.maximum(floor, lowest), floor)
        # With a slope of 0 every token weighs 1, so the mass above a score is a count.
        floor = _search(row, has_k, floor, peak, zero, k.to(tl.float32), VOCAB)
        if tl.max(has_p.to(tl.int32)):
            slope = 1 / tl.where(is_cut, temperature, 1.0)
            mass, _, _ = _sweep(row, has_p, floor, peak, slope, VOCAB)
            floor = _search(row, has_p, floor, peak, slope, p * mass, VOCAB)
    tl.store(floors + rows, tl.where(is_cut & (floor < INFINITY), floor, -INFINITY), rows < count)


@triton.jit
def _best_of_lanes(
    starts: tl.tensor, is_wanted: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each lane's two best scores, the highest of all others, and the lowest finite one."""
    best = tl.full([starts.shape[0], BLOCK], -INFINITY, tl.float32)
    second, third, lowest = best, best, -best
    for offset in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=4):
        tokens = offset + tl.arange(0, BLOCK)[None, :]
        x = tl.load(starts[:, None] + tokens, is_wanted[:, None] & (tokens < VOCAB), -INFINITY)
        lowest = tl.minimum(lowest, tl.where(x > -INFINITY, x, INFINITY))
        third = tl.maximum(third, tl.minimum(second, x))
        second = tl.maximum(second, tl.minimum(best, x))
        best = tl.maximum(best, x)
    return best, second, tl.max(third, 1), tl.min(lowest, 1)


@triton.jit
def _search(
    row: tl.tuple,
    is_wanted: tl.tensor,
    low: tl.tensor,
    peak: tl.tensor,
    slope: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """The highest score from which on the mass reaches `target`, and at least `low`.

    The lanes' best scores give a lower bound, which is exact unless another score lies above it.
    """
    low = _bisect(row, low, tl.where(is_wanted, peak, low), peak, slope, target, 0)
    return _bisect(row, low, tl.where(is_wanted, row[3], low), peak, slope, target, VOCAB)


@triton.jit
def _bisect(
    row: tl.tuple,
    low: tl.tensor,
    high: tl.tensor,
    peak: tl.tensor,
    slope: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """Each round moves one end past the middle, to a score of the row."""
    while tl.max((low < high).to(tl.int32)) > 0:
        is_open, middle = low < high, low * 0.5 + high * 0.5
        pivot = tl.where(middle > low, middle, high)
        mass, above, below = _sweep(row, is_open, pivot, peak, slope, VOCAB)
        low = tl.where(is_open & (mass >= target), above, low)
        high = tl.where(is_open & ~(mass >= target), below, high)
    return low


@triton.jit
def _sweep(
    row: tl.tuple,
    is_wanted: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    slope: tl.tensor,
    VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass of the allowed tokens from `pivot` up, their lowest score, and the next below.

    With a `VOCAB` of 0, only the lanes' best scores count.
    """
    starts, best, second, _ = row
    mass = tl.full(best.shape, 0, tl.float32)
    sums = mass, mass + INFINITY, mass - INFINITY
    if VOCAB:
        for offset in tl.range(0, VOCAB, best.shape[1], loop_unroll_factor=4):
            tokens = offset + tl.arange(0, best.shape[1])[None, :]
            x = tl.load(starts[:, None] + tokens, is_wanted[:, None] & (tokens < VOCAB), -INFINITY)
            sums = _add(sums, x, pivot, peak, slope)
    else:
        sums = _add(_add(sums, best, pivot, peak, slope), second, pivot, peak, slope)
    return tl.sum(sums[0], 1), tl.min(sums[1], 1), tl.max(sums[2], 1)


@triton.jit
def _add(
    sums: tl.tuple, x: tl.tensor, pivot: tl.tensor, peak: tl.tensor, slope: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    is_kept = (x >= pivot[:, None]) & (x > -INFINITY)
    gaps = tl.where(is_kept, x - peak[:, None], 0.0)
    mass = sums[0] + tl.where(is_kept, tl.exp(gaps * slope[:, None]), 0.0)
    above = tl.minimum(sums[1], tl.where(is_kept, x, INFINITY))
    return mass, above, tl.maximum(sums[2], tl.where(is_kept, -INFINITY, x))
