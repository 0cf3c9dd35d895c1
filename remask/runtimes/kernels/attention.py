"""Paged attention for a ragged batch, which reads the KV cache in place.

A program takes one KV head, one tile of a sequence's positions, and one split of their context.
The query heads that share the KV head are rows of the same product, so each key is read once. A
second kernel merges each position's splits in order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import KEY_BLOCK, StepInputs, query_rows
from remask.runtimes.kernels.common import narrow, operand
from remask_export.attention import PAGE_SIZE

LOWEST = tl.constexpr(-1e30)  # the score of a hidden key. It is finite, so differences are too


def run(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    inputs: StepInputs,
    window: int,
    scale: float,
    out: Tensor,
) -> None:
    """Fill `out` [positions, heads * head_dim]. A `window` of 0 means the whole context."""
    (_, kv_heads, size), at = keys.shape, inputs.by_position
    heads, block = out.shape[1] // size, max(triton.next_power_of_2(size), 16)
    partials = qkv.new_empty(inputs.partial_rows, heads, size, dtype=torch.float32)
    log_totals = partials.new_empty(inputs.partial_rows, heads)
    common.launch(
        attend,
        (len(inputs.work.firsts), kv_heads),
        *(qkv, keys, values, partials, log_totals, inputs.heap, *inputs.work),
        *(at.window_ends, at.visible_until, at.low_bits, at.high_bits),
        *(at.lengths, at.tables, at.first_partials, math.log2(math.e) * scale),
        STRIDE=qkv.stride(0),
        SLOT_STRIDE=keys.stride(0),
        WINDOW=window,
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        PAGE=PAGE_SIZE,
        ROWS=query_rows(heads // kv_heads),
        KEYS=min(KEY_BLOCK, 8192 // block),  # fewer for large heads, to fit the registers
        BLOCK=block,
        num_warps=4 if block * qkv.itemsize <= 256 else 8,
        num_stages=3 if block * qkv.itemsize <= 256 else 1,  # for the shared memory
    )
    count = len(out) * heads
    rows = common.rows_a_program(count, 2 * block)
    common.launch(
        merge,
        (triton.cdiv(count, rows),),
        *(partials, log_totals, at.first_partials, at.splits, out, count),
        HEADS=heads,
        SIZE=size,
        ROWS=rows,
        BLOCK=block,
    )


@triton.jit
def attend(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    heap: tl.tensor,
    firsts: tl.tensor,
    counts: tl.tensor,
    split_indices: tl.tensor,
    key_starts: tl.tensor,
    key_ends: tl.tensor,
    window_ends: tl.tensor,
    visible_until: tl.tensor,
    low_bits: tl.tensor,
    high_bits: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tensor,
    first_partials: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    item, kv_head = tl.program_id(0), tl.program_id(1)
    count = tl.load(counts + item)
    if count == 0:
        return
    first, rows = tl.load(firsts + item), tl.arange(0, ROWS)
    index, head = first + rows // GROUP, kv_head * GROUP + rows % GROUP
    is_live, columns = rows < count * GROUP, tl.arange(0, BLOCK)[None, :]
    inside = is_live[:, None] & (columns < SIZE)
    q = tl.load(qkv + (index.to(tl.int64) * STRIDE + head * SIZE)[:, None] + columns, inside, 0.0)
    q = operand(q, qkv.dtype.element_ty)
    until = tl.load(visible_until + index, is_live, 0)[:, None]
    low = tl.load(low_bits + index, is_live, 0)[:, None]
    high = tl.load(high_bits + index, is_live, 0)[:, None]
    last, table = tl.load(lengths + first) - 1, heap + tl.load(tables + first)
    start, end = tl.load(key_starts + item), tl.load(key_ends + item)
    if WINDOW:
        oldest = tl.load(window_ends + index, is_live, 1 << 30) - WINDOW + 1
        start = tl.maximum(start, tl.maximum(tl.min(oldest), 0) // KEYS * KEYS)

    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.full([ROWS], 0, tl.float32)
    mixed = tl.full([ROWS, BLOCK], 0, tl.float32)
    for offset in range(start, end, KEYS):
        # Slots past the end are not read: an earlier owner of the page may have left NaN there.
        slots = offset + tl.arange(0, KEYS)
        pages = tl.load(table + slots // PAGE, slots < end, 0).to(tl.int64)
        places = ((pages * PAGE + slots % PAGE) * SLOT_STRIDE + kv_head * SIZE)[:, None] + columns
        is_stored = (slots < end)[:, None] & (columns < SIZE)
        # An FP8 cache is widened first, since Hopper adds FP8 products up too coarsely.
        k = operand(tl.load(keys + places, is_stored, 0.0), qkv.dtype.element_ty)
        v = operand(tl.load(values + places, is_stored, 0.0), qkv.dtype.element_ty)
        age = (last - slots)[None, :]
        is_recent = (tl.where(age < 32, low, high) >> (age & 31) & 1) != 0
        visible = (slots[None, :] < until) | (is_recent & (age >= 0) & (age < 64))
        if WINDOW:
            visible &= slots[None, :] >= oldest[:, None]
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, LOWEST)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.where(visible, tl.exp2(scores - new_peak[:, None]), 0.0)
        decay, peak = tl.exp2(peak - new_peak), new_peak
        total = total * decay + tl.sum(weights, 1)
        weights = operand(weights, qkv.dtype.element_ty)
        mixed = tl.dot(weights, v, mixed * decay[:, None], input_precision="ieee")

    partial = tl.load(first_partials + index, is_live, 0) + tl.load(split_indices + item)
    partial = partial.to(tl.int64) * (KV_HEADS * GROUP) + head
    total = tl.where(total == 0, 1.0, total)  # it saw no key, and its peak is still the lowest
    tl.store(log_totals + partial, peak + tl.log2(total), is_live)
    tl.store(partials + partial[:, None] * SIZE + columns, mixed / total[:, None], inside)


@triton.jit(do_not_specialize=["count"])
def merge(
    partials: tl.tensor,
    log_totals: tl.tensor,
    first_partials: tl.tensor,
    splits: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row is one head of one position. Padding has no splits, and gets zeros."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    own_splits = tl.load(splits + rows // HEADS, rows < count, 0)
    first = tl.load(first_partials + rows // HEADS, rows < count, 0).to(tl.int64)
    peak, total = tl.full([ROWS, 1], LOWEST, tl.float32), tl.full([ROWS, 1], 0, tl.float32)
    mixed = tl.full([ROWS, BLOCK], 0, tl.float32)
    for split in tl.range(0, tl.max(own_splits), loop_unroll_factor=4):
        partial, is_own = (first + split) * HEADS + rows % HEADS, split < own_splits
        log_total = tl.load(log_totals + partial, is_own, LOWEST)
        part = tl.load(partials + partial * SIZE + columns, is_own & (columns < SIZE), 0.0)
        new_peak = tl.maximum(peak, log_total)
        weight, decay, peak = tl.exp2(log_total - new_peak), tl.exp2(peak - new_peak), new_peak
        total, mixed = total * decay + weight, mixed * decay + weight * part
    result = narrow(mixed / tl.maximum(total, 1.0), out.dtype.element_ty)
    tl.store(out + rows.to(tl.int64) * SIZE + columns, result, (rows < count) & (columns < SIZE))
