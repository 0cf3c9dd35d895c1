"""Draws each row's token with the seeded noise, and fills the table that goes back to the host.

Tokens that are equal modulo the number of groups form a group. The best of all groups is the
sample. The 48 best groups give a drafter its candidates, so a candidate is missed only if a better
one is in its group.
"""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes import noise
from remask.runtimes.kernels import common, results, scores, truncation
from remask.runtimes.kernels.arguments import RowInputs
from remask.runtimes.kernels.common import INFINITY
from remask.sampling import CANDIDATES

_GROUPS, _TOKENS_A_PROGRAM = 2048, 4096
_TOPS, _CANDIDATES = tl.constexpr(results.TOPS), tl.constexpr(CANDIDATES)
_FIRST_MIXER, _SECOND_MIXER = (tl.constexpr(each) for each in noise.MIXERS)


def run(logits: Tensor, by_row: RowInputs, heap: Tensor, table: Tensor) -> None:
    """`table` has the columns that `results.py` reads."""
    count, vocab = logits.shape
    scored = scores.run(logits, by_row, heap)
    floors = truncation.run(scored, by_row)
    groups = min(max(triton.next_power_of_2(vocab), 64), _GROUPS)
    depth = triton.next_power_of_2(triton.cdiv(vocab, groups))
    lanes = min(_TOKENS_A_PROGRAM // depth, groups)
    bests, best_ids = scored.new_empty(count, groups), heap.new_empty(count, groups)
    sums = scored.new_empty(count, 3, groups // lanes)
    rows = common.rows_a_program(count, depth * lanes)
    args: tuple[object, ...] = logits, scored, floors, bests, best_ids, sums, by_row, count
    sizes = {"VOCAB": vocab, "GROUPS": groups, "ROWS": rows, "DEPTH": depth, "LANES": lanes}
    common.launch(draw, (triton.cdiv(count, rows), groups // lanes), *args, **sizes, num_warps=8)

    top_scores, top_groups = bests.topk(CANDIDATES)
    args = logits, bests, best_ids, top_scores, top_groups, sums, table, by_row, count
    sizes = {"VOCAB": vocab, "STRIDE": table.stride(0), "PARTS": groups // lanes}
    grid, blocks = common.row_blocks(count, groups)
    common.launch(report, grid, *args, **sizes, **blocks)


@triton.jit(do_not_specialize=["count"])
def draw(
    logits: tl.tensor,
    scored: tl.tensor,
    floors: tl.tensor,
    bests: tl.tensor,
    best_ids: tl.tensor,
    sums: tl.tensor,
    by_row: tl.tuple,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The best token of each of `LANES` groups, and those groups' part of the softmax's sums."""
    rows, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    live = tl.load(by_row.is_live + rows, rows < count, 0)
    if tl.max(live) == 0:
        return
    is_real, lanes = live != 0, part * LANES + tl.arange(0, LANES)
    tokens = (tl.arange(0, DEPTH)[:, None] * GROUPS + lanes[None, :])[None, :, :]
    places = (rows.to(tl.int64) * VOCAB)[:, None, None] + tokens
    inside = is_real[:, None, None] & (tokens < VOCAB)

    x = tl.load(scored + places, inside, -INFINITY)
    temperature = tl.load(by_row.temperatures + rows, is_real, 0.0)[:, None, None]
    if tl.max(temperature) > 0:
        multiplier = tl.load(by_row.multipliers + rows, is_real, 0)[:, None, None]
        increment = tl.load(by_row.increments + rows, is_real, 0)[:, None, None]
        x = tl.where(x >= tl.load(floors + rows, is_real, 0.0)[:, None, None], x, -INFINITY)
        x = tl.where(temperature > 0, x / temperature + _gumbel(tokens, multiplier, increment), x)
    best = tl.max(x, 1)
    best_id = tl.min(tl.where(x == best[:, None, :], tokens, VOCAB), 1)
    tl.store(bests + rows[:, None] * GROUPS + lanes[None, :], best, is_real[:, None])
    tl.store(best_ids + rows[:, None] * GROUPS + lanes[None, :], best_id, is_real[:, None])

    z = tl.reshape(tl.load(logits + places, inside, 0.0).to(tl.float32), [ROWS, DEPTH * LANES])
    is_token = tl.reshape(inside, [ROWS, DEPTH * LANES])
    peak = tl.max(tl.where(is_token, z, -1e30), 1)
    gaps = z - peak[:, None]
    weights = tl.where(is_token, tl.exp(gaps), 0.0)
    own = sums + rows * (3 * GROUPS // LANES) + part
    tl.store(own, peak, is_real)
    tl.store(own + GROUPS // LANES, tl.sum(weights, 1), is_real)
    tl.store(own + 2 * GROUPS // LANES, tl.sum(weights * gaps, 1), is_real)


@triton.jit
def _gumbel(tokens: tl.tensor, multiplier: tl.tensor, increment: tl.tensor) -> tl.tensor:
    """The Gumbel noise of `noise.py`, in fp32. The smallest bits give the largest noise."""
    key = _mix(tokens.to(tl.uint32)) * multiplier.to(tl.uint32) + increment.to(tl.uint32)
    bits = _mix(key)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    complement = ((~bits).to(tl.float32) + 0.5) * 2.0**-32
    return -tl.log(tl.where(u < 2.0**-5, series, -tl.log(complement)))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * _FIRST_MIXER
    return (x ^ x >> 15) * _SECOND_MIXER


@triton.jit(do_not_specialize=["count"])
def report(
    logits: tl.tensor,
    bests: tl.tensor,
    best_ids: tl.tensor,
    top_scores: tl.tensor,
    top_groups: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    by_row: tl.tuple,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`BLOCK` is the number of groups. Among equal scores the lowest id wins, as on the host."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    is_real = tl.load(by_row.is_live + rows, rows < count, 0) != 0
    inside, own_logits = is_real[:, None], logits + rows.to(tl.int64) * VOCAB
    parts = sums + rows[:, None] * (3 * PARTS) + tl.arange(0, PARTS)[None, :]
    peaks, totals = tl.load(parts, inside, 0.0), tl.load(parts + PARTS, inside, 1.0)
    peak = tl.max(peaks, 1)
    shifts = peaks - peak[:, None]
    total = tl.sum(totals * tl.exp(shifts), 1)
    spread = tl.sum((tl.load(parts + 2 * PARTS, inside, 0.0) + totals * shifts) * tl.exp(shifts), 1)
    log_total, entropy = peak + tl.log(total), tl.log(total) - spread / total

    columns = tl.arange(0, BLOCK)[None, :]
    groups = rows[:, None] * BLOCK + columns
    best = tl.load(top_scores + rows * _CANDIDATES, is_real, 0.0)
    is_best = tl.load(bests + groups, inside, 0.0) == best[:, None]
    token = tl.min(tl.where(is_best, tl.load(best_ids + groups, inside, 0), VOCAB), 1)
    token = tl.minimum(token, VOCAB - 1)  # valid whatever the logits are: the next step reads it
    out = table + rows * STRIDE
    tl.store(out, token.to(tl.float32), is_real)
    tl.store(out + 1, tl.load(own_logits + token, is_real, 0.0).to(tl.float32) - log_total, is_real)
    tl.store(out + 2, entropy, is_real)
    tl.store(out + 3, entropy, is_real)  # it is NaN if any logit is not finite

    ranks = tl.arange(0, 64)[None, :]
    is_ranked, ranked = inside & (ranks < _CANDIDATES), rows[:, None] * _CANDIDATES + ranks
    top_group = tl.load(top_groups + ranked, is_ranked, 0)
    ids = tl.load(best_ids + rows[:, None] * BLOCK + top_group, is_ranked, 0)
    candidates = out[:, None] + 4 + 2 * _TOPS + ranks
    tl.store(candidates, ids.to(tl.float32), is_ranked)
    tl.store(candidates + _CANDIDATES, tl.load(top_scores + ranked, is_ranked, 0.0), is_ranked)

    # Few requests want top logprobs, so each of them takes one more sweep over the logits.
    wanted = tl.load(by_row.top_logprobs + rows, is_real, 0)
    last, last_id = tl.full([ROWS], INFINITY, tl.float32), tl.full([ROWS], -1, tl.int32)
    for rank in range(0, tl.max(wanted)):
        top = tl.full([ROWS, BLOCK], -INFINITY, tl.float32)
        top_id = tl.full([ROWS, BLOCK], VOCAB - 1, tl.int32)
        for offset in range(0, VOCAB, BLOCK):
            tokens = offset + columns
            z = tl.load(own_logits[:, None] + tokens, inside & (tokens < VOCAB), -INFINITY)
            z = z.to(tl.float32)
            is_new = (z < last[:, None]) | (z == last[:, None]) & (tokens > last_id[:, None])
            top_id = tl.where(is_new & (z > top), tokens, top_id)
            top = tl.where(is_new & (z > top), z, top)
        last = tl.max(top, 1)
        last_id = tl.min(tl.where(top == last[:, None], top_id, VOCAB - 1), 1)
        tl.store(out + 4 + rank, last_id.to(tl.float32), rank < wanted)
        tl.store(out + 4 + _TOPS + rank, last - log_total, rank < wanted)
