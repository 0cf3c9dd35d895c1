"""The QK norms and RoPE. Queries are rewritten in place, and keys and values go to the KV cache."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import Rope
from remask.runtimes.kernels.common import narrow


class _Operands(NamedTuple):
    key_cache: Tensor
    value_cache: Tensor
    cache_scales: Tensor | None
    positions: Tensor
    slots: Tensor
    query_cos: Tensor
    query_sin: Tensor
    key_cos: Tensor
    key_sin: Tensor
    query_gains: Tensor | None
    key_gains: Tensor | None


def run(qkv: Tensor, given: Rope) -> None:
    """`qkv` may have no query heads."""
    size = given.cache.keys.shape[2]
    count, block = qkv.numel() // size, triton.next_power_of_2(size // 2)
    rows = common.rows_a_program(count, 2 * block)
    named = arguments_of(given, qkv.shape[1]) | {"STRIDE": qkv.stride(0)}
    common.launch(rope, (triton.cdiv(count, rows),), qkv, count, **named, ROWS=rows, BLOCK=block)


def arguments_of(given: Rope, width: int) -> dict[str, Any]:
    """The arguments that a kernel passes on to `rotate`, for a QKV projection of this width."""
    (weights, cache, at, _), (_, kv_heads, size) = given, given.cache.keys.shape
    kv_heads *= given.writes
    tables = *weights.query_tables, *weights.key_tables
    gains = weights.query_gains, weights.key_gains
    return {
        "operands": _Operands(*cache, at.positions, at.slots, *tables, *gains),
        "EPS": weights.eps,
        "SLOT_STRIDE": cache.keys.stride(0),
        "VALUE_NORM": weights.value_norm,
        "HEADS": width // size - 2 * kv_heads,
        "KV_HEADS": kv_heads,
        "HALF": size // 2,
    }


@triton.jit(do_not_specialize=["count"])
def rope(
    qkv: tl.tensor,
    count: tl.tensor,
    operands: tl.tuple,
    EPS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    index, head = rows // (HEADS + 2 * KV_HEADS), rows % (HEADS + 2 * KV_HEADS)
    columns = tl.arange(0, BLOCK)[None, :]
    source = qkv + index.to(tl.int64) * STRIDE + head * (2 * HALF) + columns
    inside = (rows < count) & (columns < HALF)
    x, y = tl.load(source, inside, 0.0), tl.load(source + HALF, inside, 0.0)
    where = index, head, rows < count
    rotate(x, y, where, source, operands, EPS, SLOT_STRIDE, VALUE_NORM, HEADS, KV_HEADS, HALF)


@triton.jit
def rotate(
    x: tl.tensor,
    y: tl.tensor,
    where: tl.tuple,
    queries: tl.tensor,
    operands: tl.tuple,
    EPS: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """A row is one head of one position, and RoPE pairs its two halves, `x` and `y`.

    `where` has each row's position in the batch, its head, and whether it exists.
    """
    index, head, is_row = where
    columns = tl.arange(0, x.shape[1])[None, :]
    x, y = x.to(tl.float32), y.to(tl.float32)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    of_queries, of_keys = (columns < HALF) & is_query, (columns < HALF) & ~is_query & ~is_value
    slot = tl.load(operands.slots + index, is_row, -1)
    kv_head = (head + KV_HEADS * 2 - HEADS) % KV_HEADS if KV_HEADS else 0 * head
    place = slot.to(tl.int64) * SLOT_STRIDE + kv_head * (2 * HALF) + columns
    if operands.key_gains is not None or VALUE_NORM:
        # In fp64, so that the order of the sum, which varies with the tile, is lost in rounding.
        squares = tl.sum((x * x + y * y).to(tl.float64), 1).to(tl.float32)
        scale = tl.rsqrt(squares / (2 * HALF) + EPS)[:, None]
    key_factor, value_factor = 1.0, 1.0
    if operands.cache_scales is not None:
        key_factor = 1 / tl.load(operands.cache_scales + 2 * kv_head)
        value_factor = 1 / tl.load(operands.cache_scales + 2 * kv_head + 1)
    if VALUE_NORM:
        value_factor = value_factor * scale
    of_values = (slot >= 0) & (columns < HALF) & is_value
    _store_halves(operands.value_cache + place, x * value_factor, y * value_factor, of_values, HALF)

    if operands.key_gains is not None:
        query_gains, key_gains = operands.query_gains, operands.key_gains
        x *= scale * _either(query_gains, key_gains, columns + 0 * head, of_queries, of_keys)
        y *= scale * _either(query_gains, key_gains, columns + HALF + 0 * head, of_queries, of_keys)
    angles = tl.load(operands.positions + index, is_row, 0) * HALF + columns
    cos = _either(operands.query_cos, operands.key_cos, angles, of_queries, of_keys)
    sin = _either(operands.query_sin, operands.key_sin, angles, of_queries, of_keys)
    x, y = x * cos - y * sin, y * cos + x * sin
    _store_halves(queries, x, y, of_queries & (slot >= 0), HALF)
    keys = operands.key_cache + place
    _store_halves(keys, x * key_factor, y * key_factor, of_keys & (slot >= 0), HALF)


@triton.jit
def _either(
    for_queries: tl.tensor,
    for_keys: tl.tensor,
    offsets: tl.tensor,
    of_queries: tl.tensor,
    of_keys: tl.tensor,
) -> tl.tensor:
    first = tl.load(for_queries + offsets, of_queries, 0.0)
    return tl.where(of_queries, first, tl.load(for_keys + offsets, of_keys, 0.0)).to(tl.float32)


@triton.jit
def _store_halves(
    target: tl.tensor, x: tl.tensor, y: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(target, narrow(x, target.dtype.element_ty), mask)
    tl.store(target + HALF, narrow(y, target.dtype.element_ty), mask)
