"""What several kernels need: launching, block sizes, and rounding to a narrower type."""

import threading
from typing import Any

import torch
import triton
import triton.language as tl

from remask.bundle import precisions
from remask.runtimes.kernels import arguments

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
FP8_MAX = tl.constexpr(precisions.FP8_MAX)
SMALLEST_PEAK = tl.constexpr(arguments.SMALLEST_PEAK)
INFINITY = tl.constexpr(float("inf"))

# A program takes several short rows, up to this many values. The interpreter is slow per program.
TILE = 1 << 16 if INTERPRETED else 1 << 10

_lock = threading.Lock()  # the interpreter keeps its state in globals


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    with _lock:
        kernel[grid](*args, **constants)


def triton_type(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def row_blocks(count: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the constants of a kernel whose programs each take whole rows."""
    block = triton.next_power_of_2(width)
    rows = rows_a_program(count, block)
    constants = {"ROWS": rows, "BLOCK": block, "num_warps": min(max(block // 1024, 4), 16)}
    return (triton.cdiv(count, rows),), constants


def rows_a_program(count: int, width: int) -> int:
    """On a GPU the result ignores `count`, so that every bucket runs the same compiled kernel."""
    rows = max(TILE // width, 1)
    return min(rows, triton.next_power_of_2(count)) if INTERPRETED else rows


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From fp32 to the nearest `dtype`. The interpreter's casts don't round, so this does."""
    if dtype == tl.float8e4nv:
        x = tl.minimum(tl.maximum(x, -FP8_MAX), FP8_MAX)
        if INTERPRETED:  # adding a large number drops all but three bits of the fraction
            power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            large = tl.maximum(power, 2.0**-6) * (1.5 * 2.0**20)
            x = (x + large) - large
    elif dtype == tl.bfloat16 and INTERPRETED:
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def store_activations(
    x: tl.tensor, out: tl.tuple, rows: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Write whole rows, which have zeros past `WIDTH`."""
    columns = tl.arange(0, x.shape[1])[None, :]
    places = rows[:, None].to(tl.int64) * WIDTH + columns
    store_blocks(x, out, places, rows, rows < count, columns < WIDTH)


@triton.jit
def store_blocks(
    x: tl.tensor,
    out: tl.tuple,
    places: tl.tensor,
    scale_places: tl.tensor,
    is_row: tl.tensor,
    is_column: tl.tensor,
) -> None:
    """`out` is `Activations.tensors`. In FP8, each row of `x` gets one scale."""
    values, codes, scales = out
    inside = is_row[:, None] & is_column
    if values is not None:
        tl.store(values + places, x, inside)
    if codes is not None:
        wide = x.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(wide), 1), SMALLEST_PEAK) / FP8_MAX
        tl.store(scales + scale_places, scale, is_row)
        tl.store(codes + places, narrow(wide / scale[:, None], tl.float8e4nv), inside)


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the last of `programs` to get here, which then sees all that the others stored.

    No program waits for another, and the counter is left at 0 for the next launch.
    """
    tl.debug_barrier()  # one thread counts, after all have stored
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def operand(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An input of `tl.dot`. The interpreter's bf16 products are wrong, so it takes fp32."""
    return x.to(tl.float32 if INTERPRETED else dtype)
