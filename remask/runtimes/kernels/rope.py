"""The QK norms and RoPE. Queries are rewritten in place, and keys and values go to the KV cache."""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import PositionInputs, RopeWeights
from remask.runtimes.kernels.common import narrow


def run(
    qkv: Tensor, weights: RopeWeights, keys: Tensor, values: Tensor, inputs: PositionInputs
) -> None:
    """`keys` and `values` are [slots, kv_heads, head_dim]. `qkv` may have no query heads."""
    _, kv_heads, size = keys.shape
    all_heads, block = qkv.shape[1] // size, triton.next_power_of_2(size // 2)
    count = len(qkv) * all_heads
    rows = common.rows_a_program(count, 2 * block)
    common.launch(
        rope,
        (triton.cdiv(count, rows),),
        *(qkv, keys, values, inputs.positions, inputs.slots),
        *(*weights.query_tables, *weights.key_tables, weights.query_gains, weights.key_gains),
        *(count, weights.eps),
        STRIDE=qkv.stride(0),
        SLOT_STRIDE=keys.stride(0),
        VALUE_NORM=weights.value_norm,
        HEADS=all_heads - 2 * kv_heads,
        KV_HEADS=kv_heads,
        HALF=size // 2,
        ROWS=rows,
        BLOCK=block,
    )


@triton.jit(do_not_specialize=["count"])
def rope(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query_cos: tl.tensor,
    query_sin: tl.tensor,
    key_cos: tl.tensor,
    key_sin: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row is one head of one position. RoPE pairs its two halves, `x` and `y`."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    index, head = rows // (HEADS + 2 * KV_HEADS), rows % (HEADS + 2 * KV_HEADS)
    columns = tl.arange(0, BLOCK)[None, :]
    slot = tl.load(slots + index, rows < count, -1)
    inside = (slot >= 0) & (columns < HALF)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    of_queries, of_keys = inside & is_query, inside & ~is_query & ~is_value
    source = qkv + index.to(tl.int64) * STRIDE + head * (2 * HALF) + columns
    x = tl.load(source, inside, 0.0).to(tl.float32)
    y = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    kv_head = (head + KV_HEADS * 2 - HEADS) % KV_HEADS
    place = slot.to(tl.int64) * SLOT_STRIDE + kv_head * (2 * HALF) + columns
    if key_gains is not None or VALUE_NORM:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + eps)[:, None]
    if VALUE_NORM:
        _store_halves(values + place, x * scale, y * scale, inside & is_value, HALF)
    else:
        _store_halves(values + place, x, y, inside & is_value, HALF)

    if key_gains is not None:
        x *= scale * _either(query_gains, key_gains, columns + 0 * rows, of_queries, of_keys)
        y *= scale * _either(query_gains, key_gains, columns + HALF + 0 * rows, of_queries, of_keys)
    angles = tl.load(positions + index, rows < count, 0) * HALF + columns
    cos = _either(query_cos, key_cos, angles, of_queries, of_keys)
    sin = _either(query_sin, key_sin, angles, of_queries, of_keys)
    x, y = x * cos - y * sin, y * cos + x * sin
    _store_halves(source, x, y, of_queries, HALF)
    _store_halves(keys + place, x, y, of_keys, HALF)


@triton.jit
def _either(
    for_queries: tl.tensor,
    for_keys: tl.tensor,
    offsets: tl.tensor,
    of_queries: tl.tensor,
    of_keys: tl.tensor,
) -> tl.tensor:
    first = tl.load(for_queries + offsets, of_queries, 0.0).to(tl.float32)
    return first + tl.load(for_keys + offsets, of_keys, 0.0).to(tl.float32)


@triton.jit
def _store_halves(
    target: tl.tensor, x: tl.tensor, y: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(target, narrow(x, target.dtype.element_ty), mask)
    tl.store(target + HALF, narrow(y, target.dtype.element_ty), mask)
