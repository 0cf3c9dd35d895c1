"""From logits to scores: the grammar's mask, the penalties, and then `logit_bias`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import RowInputs
from remask.runtimes.kernels.common import INFINITY

_LONGEST_BLOCK, _HISTORY_BLOCK = 4096, 256
LARGEST = tl.constexpr(1e30)


def run(logits: Tensor, by_row: RowInputs, heap: Tensor) -> Tensor:
    """Each score is finite or minus infinity, whatever its logit is, so searches over them end."""
    count, vocab = logits.shape
    scores = torch.empty_like(logits, dtype=torch.float32)
    block = min(triton.next_power_of_2(vocab), _LONGEST_BLOCK)
    rows = common.rows_a_program(count, block)
    grid = triton.cdiv(count, rows), triton.cdiv(vocab, block)
    args = logits, scores, heap, by_row, count
    common.launch(forbid, grid, *args, VOCAB=vocab, ROWS=rows, BLOCK=block)
    common.launch(penalise, grid[:1], *args, VOCAB=vocab, ROWS=rows, BLOCK=_HISTORY_BLOCK)
    return scores


@triton.jit(do_not_specialize=["count"])
def forbid(
    logits: tl.tensor,
    scores: tl.tensor,
    heap: tl.tensor,
    by_row: tl.tuple,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (tl.load(by_row.is_live + rows, rows < count, 0) != 0) & (tokens < VOCAB)
    places = rows.to(tl.int64) * VOCAB + tokens
    x = tl.load(logits + places, inside, 0.0).to(tl.float32)
    start = tl.load(by_row.bitmasks + rows, rows < count, -1)
    words = tl.load(heap + start + tokens // 32, inside & (start >= 0), -1)
    allowed = (words >> tokens % 32 & 1) != 0
    allowed &= (tokens != tl.load(by_row.mask_ids + rows, rows < count, -1)) & (tl.abs(x) < LARGEST)
    tl.store(scores + places, tl.where(allowed, x, -INFINITY), inside)


@triton.jit(do_not_specialize=["count"])
def penalise(
    logits: tl.tensor,
    scores: tl.tensor,
    heap: tl.tensor,
    by_row: tl.tuple,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    factor = tl.load(by_row.repetition + rows, rows < count, 1.0)
    once = tl.load(by_row.presence + rows, rows < count, 0.0)
    each = tl.load(by_row.frequency + rows, rows < count, 0.0)
    for is_draft in tl.static_range(2):
        starts = by_row.draft_starts if is_draft else by_row.history_starts
        sizes = by_row.draft_sizes if is_draft else by_row.history_sizes
        start = tl.load(starts + rows, rows < count, 0)
        size = tl.load(sizes + rows, rows < count, 0)
        for offset in range(0, tl.max(size), BLOCK):
            entries = offset + tl.arange(0, BLOCK)[None, :]
            inside = entries < size
            places = rows.to(tl.int64) * VOCAB + tl.load(heap + start + 2 * entries, inside, 0)
            uses = tl.load(heap + start + 2 * entries + 1, inside, 0)
            x = tl.load(logits + places, inside, 0.0).to(tl.float32)
            x = tl.where(x > 0, x / factor, x * factor)
            x -= tl.where(uses > 0, once + each * uses, 0.0)
            is_allowed = tl.load(scores + places, inside, -INFINITY) > -INFINITY
            tl.store(scores + places, tl.minimum(tl.maximum(x, -LARGEST), LARGEST), is_allowed)
        tl.debug_barrier()  # the next list can have a token that another thread has just written
    start = tl.load(by_row.bias_starts + rows, rows < count, 0)
    size = tl.load(by_row.bias_sizes + rows, rows < count, 0)
    for offset in range(0, tl.max(size), BLOCK):
        entries = offset + tl.arange(0, BLOCK)[None, :]
        entry, inside = heap + start + 2 * entries, entries < size
        own = scores + rows.to(tl.int64) * VOCAB + tl.load(entry, inside, 0)
        bias = tl.load(entry + 1, inside, 0).to(tl.float32, bitcast=True)
        tl.store(own, tl.load(own, inside, 0.0) + bias, inside)
