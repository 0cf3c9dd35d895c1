"""A causal convolution of each channel, which also writes its inputs to the paged cache.

An earlier position of the same pass is read from the input, since another program may not have
written it to the cache yet.
"""

import triton
import triton.language as tl
from torch import Tensor

from remask.program.caches import PAGE_SIZE
from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import StepInputs
from remask.runtimes.kernels.common import narrow

_PAGE = tl.constexpr(PAGE_SIZE)
_CHANNELS = 512  # the most that one program takes


def run(x: Tensor, taps: Tensor, lanes: Tensor, inputs: StepInputs, out: Tensor) -> None:
    """`lanes` is the layer's part of the pool, [lanes, slots, width]. A row of `x` spans them."""
    count, width = x.shape
    block = min(triton.next_power_of_2(width), _CHANNELS)
    rows = common.rows_a_program(count, block)
    grid = triton.cdiv(count, rows), triton.cdiv(width, block)
    args = x, taps, lanes, out, inputs.heap, inputs.by_position, count, lanes.stride(0)
    sizes = {"WIDTH": width, "LANE": lanes.shape[2], "TAPS": taps.shape[2]}
    common.launch(conv, grid, *args, **sizes, ROWS=rows, BLOCK=block)


@triton.jit(do_not_specialize=["count"])
def conv(
    x: tl.tensor,
    taps: tl.tensor,
    lanes: tl.tensor,
    out: tl.tensor,
    heap: tl.tensor,
    at: tl.tuple,
    count: tl.tensor,
    lane_stride: tl.tensor,
    WIDTH: tl.constexpr,
    LANE: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    slot = tl.load(at.slots + rows, rows < count, -1).to(tl.int64)
    position = tl.load(at.positions + rows, slot >= 0, -1)
    table = tl.load(at.tables + rows, slot >= 0, 0)
    places, inside = rows.to(tl.int64) * WIDTH + channels, (slot >= 0) & (channels < WIDTH)
    cache = lanes + (channels // LANE).to(tl.int64) * lane_stride + channels % LANE
    tl.store(cache + slot * LANE, tl.load(x + places, inside, 0.0), inside)

    total = tl.full([ROWS, BLOCK], 0, tl.float32)
    for age in tl.static_range(TAPS):
        is_new = tl.load(at.tables + rows - age, (slot >= 0) & (rows >= age), -1) == table
        new = tl.load(x + places - age * WIDTH, inside & is_new, 0.0).to(tl.float32)
        earlier, is_cached = position - age, (position >= age) & ~is_new
        page = tl.load(heap + table + earlier // _PAGE, is_cached, 0).to(tl.int64)
        cached = tl.load(cache + (page * _PAGE + earlier % _PAGE) * LANE, inside & is_cached, 0.0)
        weight = tl.load(taps + channels * TAPS + (TAPS - 1 - age), channels < WIDTH, 0.0)
        total += tl.where(is_new, new, cached.to(tl.float32)) * weight.to(tl.float32)
    tl.store(out + places, narrow(total, out.dtype.element_ty), (rows < count) & (channels < WIDTH))
