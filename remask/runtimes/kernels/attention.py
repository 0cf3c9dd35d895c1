"""Paged attention for a ragged batch, which reads the KV cache in place.

A program takes one KV head, one tile of a sequence's positions, and some splits of their context.
The query heads that share the KV head are rows of the same product, so each key is read once.

Splits end at fixed slots, and are merged in order: by the one program that has them all, or by the
last of several to finish. The arithmetic is the same, so no result depends on the plan.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from remask.program.caches import PAGE_SIZE
from remask.runtimes.kernels import arguments, common
from remask.runtimes.kernels.arguments import Activations, Cache, StepInputs, query_rows
from remask.runtimes.kernels.common import arrives_last, narrow, operand, store_blocks

LOWEST = tl.constexpr(-1e30)  # the score of a hidden key. It is finite, so differences are too
_SHORTEST_SPLIT = tl.constexpr(arguments.SHORTEST_SPLIT)
_SPLITS_AN_OCTAVE = tl.constexpr(arguments.SPLITS_AN_OCTAVE)
_LOG2_E = tl.constexpr(math.log2(math.e))
_KEYS = 64  # a program reads this many keys at once


def run(
    queries: Tensor,
    cache: Cache,
    inputs: StepInputs,
    window: int,
    scale: float,
    arrivals: Tensor,
    out: Activations,
    sinks: Tensor | None = None,
) -> None:
    """Fill `out` [positions, heads * head_dim], whose FP8 form has a scale for each head.

    `queries` may have further columns. A `window` of 0 means the whole context. `arrivals` has a
    zero for each KV head of each split, of the tiles that have several. `sinks` is fp32.
    """
    (_, kv_heads, size), (count, width) = cache.keys.shape, out.operand.shape
    heads, block = width // size, max(triton.next_power_of_2(size), 16)
    group, items = heads // kv_heads, len(inputs.work.firsts)
    partials = queries.new_empty(inputs.partial_rows, heads, size, dtype=torch.float32)
    statistics = partials.new_empty(inputs.partial_rows, heads, 2)
    is_small = block * queries.itemsize <= 256
    common.launch(
        attend,
        (kv_heads, items + triton.cdiv(count * group, query_rows(group))),
        queries,
        cache,
        sinks,
        out.tensors,
        partials,
        statistics,
        arrivals,
        inputs.heap,
        inputs.work,
        inputs.by_position,
        items,
        count,
        math.log2(math.e) * scale,
        STRIDE=queries.stride(0),
        SLOT_STRIDE=cache.keys.stride(0),
        WINDOW=window,
        GROUP=group,
        KV_HEADS=kv_heads,
        SIZE=size,
        PAGE=PAGE_SIZE,
        ROWS=query_rows(group),
        KEYS=min(_KEYS, 8192 // block),  # fewer for large heads, to fit the registers
        BLOCK=block,
        num_warps=4 if is_small else 8,
        num_stages=3 if is_small else 1,  # for the shared memory
    )


@triton.jit(do_not_specialize=["items", "positions"])
def attend(
    queries: tl.tensor,
    cache: tl.tuple,
    sinks: tl.tensor,
    out: tl.tuple,
    partials: tl.tensor,
    statistics: tl.tensor,
    arrivals: tl.tensor,
    heap: tl.tensor,
    work: tl.tuple,
    at: tl.tuple,
    items: tl.tensor,
    positions: tl.tensor,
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
    HEADS: tl.constexpr = KV_HEADS * GROUP
    DTYPE: tl.constexpr = queries.dtype.element_ty
    keys, values, cache_scales = cache
    kv_head, item = tl.program_id(0), tl.program_id(1)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    if item >= items:  # these programs write zeros for the batch's padding
        flat = (item - items) * ROWS + rows
        is_padding = tl.load(at.splits + flat // GROUP, flat // GROUP < positions, 1) == 0
        padded = flat // GROUP * HEADS + kv_head * GROUP + flat % GROUP
        zeros = tl.full([ROWS, BLOCK], 0, tl.float32)
        _store(zeros, out, padded, is_padding, DTYPE, SIZE)
        return
    count = tl.load(work.counts + item)
    if count == 0:
        return
    first = tl.load(work.firsts + item)
    index, head = first + rows // GROUP, kv_head * GROUP + rows % GROUP
    is_live = rows < count * GROUP
    inside = is_live[:, None] & (columns < SIZE)
    own = queries + (index.to(tl.int64) * STRIDE + head * SIZE)[:, None] + columns
    q = operand(tl.load(own, inside, 0.0), DTYPE)
    until = tl.load(at.visible_until + index, is_live, 0)[:, None]
    low = tl.load(at.low_bits + index, is_live, 0)[:, None]
    high = tl.load(at.high_bits + index, is_live, 0)[:, None]
    length, table = tl.load(at.lengths + first), heap + tl.load(at.tables + first)
    start, end = tl.load(work.key_starts + item), tl.minimum(tl.load(work.key_ends + item), length)
    if WINDOW:
        oldest = tl.load(at.window_ends + index, is_live, 1 << 30) - WINDOW + 1
        window_start = tl.maximum(tl.min(oldest), 0)
        start = tl.maximum(start, window_start // KEYS * KEYS)
    if cache_scales is not None:
        scale *= tl.load(cache_scales + 2 * kv_head)

    merged = _nothing(ROWS, BLOCK)
    peak, total, mixed = _nothing(ROWS, BLOCK)
    for offset in range(start, end, KEYS):
        # Slots past the end are not read: an earlier owner of the page may have left NaN there.
        slots = offset + tl.arange(0, KEYS)
        is_used = slots < end
        if WINDOW:  # nor are those behind the window, whose pages may have been freed
            is_used &= slots >= window_start
        pages = tl.load(table + slots // PAGE, is_used, 0).to(tl.int64)
        places = ((pages * PAGE + slots % PAGE) * SLOT_STRIDE + kv_head * SIZE)[:, None] + columns
        is_stored = is_used[:, None] & (columns < SIZE)
        # An FP8 cache is widened first, since Hopper adds FP8 products up too coarsely.
        k = operand(tl.load(keys + places, is_stored, 0.0), DTYPE)
        v = operand(tl.load(values + places, is_stored, 0.0), DTYPE)
        age = (length - 1 - slots)[None, :]
        is_recent = (tl.where(age < 32, low, high) >> (age & 31) & 1) != 0
        visible = (slots[None, :] < until) | (is_recent & (age >= 0) & (age < 64))
        if WINDOW:
            visible &= slots[None, :] >= oldest[:, None]
        scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, LOWEST)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.where(visible, tl.exp2(scores - new_peak[:, None]), 0.0)
        decay, peak = tl.exp2(peak - new_peak), new_peak
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(operand(weights, DTYPE), v, mixed * decay[:, None], input_precision="ieee")
        if _ends_a_split(offset + KEYS) | (offset + KEYS >= end):
            merged = _merge(merged, peak, total, mixed)
            peak, total, mixed = _nothing(ROWS, BLOCK)

    if tl.load(at.splits + first) > 1:
        splits, split = tl.load(at.splits + first), tl.load(work.split_indices + item)
        firsts = tl.load(at.first_partials + index, is_live, 0).to(tl.int64) * HEADS + head
        row = firsts + split * HEADS
        tl.store(statistics + 2 * row, merged[0], is_live)
        tl.store(statistics + 2 * row + 1, merged[1], is_live)
        tl.store(partials + row[:, None] * SIZE + columns, merged[2], inside)
        if not arrives_last(arrivals + (item - split) * KV_HEADS + kv_head, splits):
            return
        merged = _nothing(ROWS, BLOCK)
        for each in tl.range(0, splits, num_stages=3 if BLOCK <= 128 else 1):
            row = firsts + each * HEADS
            peak = tl.load(statistics + 2 * row, is_live, LOWEST)
            total = tl.load(statistics + 2 * row + 1, is_live, 0.0)
            mixed = tl.load(partials + row[:, None] * SIZE + columns, inside, 0.0)
            merged = _merge(merged, peak, total, mixed)

    factor = 1 / tl.maximum(merged[1], 1.0)  # the total is 0 if it saw no key, and else at least 1
    if sinks is not None:  # a sink adds to the total, and nothing to the sum of values
        sink = tl.load(sinks + head) * _LOG2_E
        highest = tl.maximum(merged[0], sink)
        kept = tl.exp2(merged[0] - highest)
        factor = kept / tl.fma(merged[1], kept, tl.exp2(sink - highest))
    if cache_scales is not None:
        factor *= tl.load(cache_scales + 2 * kv_head + 1)
    result = merged[2] * factor[:, None]
    _store(result, out, index * HEADS + head, is_live, DTYPE, SIZE)


@triton.jit
def _ends_a_split(slot: tl.tensor) -> tl.tensor:
    """These are the same slots at which `attention_plan.py` starts a split."""
    lowest_bit = slot & -slot
    return (lowest_bit >= _SHORTEST_SPLIT) & (lowest_bit * (2 * _SPLITS_AN_OCTAVE) > slot)


@triton.jit
def _nothing(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The highest score, the softmax's total and the weighted sum of values, of no keys."""
    peak, total = tl.full([ROWS], LOWEST, tl.float32), tl.full([ROWS], 0, tl.float32)
    return peak, total, tl.full([ROWS, BLOCK], 0, tl.float32)


@triton.jit
def _merge(
    earlier: tl.tuple, peak: tl.tensor, total: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """If either side has no keys, the result is the other side, to the last bit."""
    new_peak = tl.maximum(earlier[0], peak)
    decay, weight = tl.exp2(earlier[0] - new_peak), tl.exp2(peak - new_peak)
    total = tl.fma(total, weight, earlier[1] * decay)
    return new_peak, total, tl.fma(mixed, weight[:, None], earlier[2] * decay[:, None])


@triton.jit
def _store(
    x: tl.tensor,
    out: tl.tuple,
    heads: tl.tensor,
    is_row: tl.tensor,
    DTYPE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """`heads` counts through the heads of all positions."""
    columns = tl.arange(0, x.shape[1])[None, :]
    places = heads.to(tl.int64)[:, None] * SIZE + columns
    store_blocks(narrow(x, DTYPE), out, places, heads, is_row, columns < SIZE)
