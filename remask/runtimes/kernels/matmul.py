"""A matrix product whose sums do not depend on the batch, for `--batch-invariant`.

cuBLAS picks its tiles by the number of rows. Here they are fixed, which is slower.
"""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.common import narrow, operand

ROWS, COLUMNS, _DEPTH_BYTES = 64, 64, 128


def run(x: Tensor, weight: Tensor, scales: tuple[Tensor, Tensor] | None, out: Tensor) -> Tensor:
    """`x` times `weight` transposed. FP8 operands come with the scales of their rows."""
    (count, inputs), outputs = x.shape, len(weight)
    common.launch(
        matmul,
        (triton.cdiv(count, ROWS), triton.cdiv(outputs, COLUMNS)),
        *(x, weight, *(scales or (None, None)), out, count),
        **tiles(inputs, outputs, x.itemsize),
    )
    return out


def tiles(inputs: int, outputs: int, itemsize: int) -> dict[str, int]:
    sizes = {"ROWS": ROWS, "COLUMNS": COLUMNS, "DEPTH": _DEPTH_BYTES // itemsize}
    return sizes | {"INPUTS": inputs, "OUTPUTS": outputs, "num_stages": 4}


@triton.jit(do_not_specialize=["count"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    masks = rows < count, columns < OUTPUTS
    total = tile_product(x, weight, x_scales, weight_scales, rows, columns, masks, INPUTS, DEPTH)
    tl.store(
        out + rows * OUTPUTS + columns, narrow(total, out.dtype.element_ty), masks[0] & masks[1]
    )


@triton.jit
def tile_product(
    x: tl.tensor,
    weight: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    masks: tl.tuple,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Those `rows` of `x` times those rows of `weight`, in fp32. `masks` has one for each."""
    total = tl.full([rows.shape[0], columns.shape[1]], 0, tl.float32)
    for offset in range(0, INPUTS, DEPTH):
        across, down = offset + tl.arange(0, DEPTH)[None, :], offset + tl.arange(0, DEPTH)[:, None]
        a = tl.load(x + rows * INPUTS + across, masks[0] & (across < INPUTS), 0.0)
        b = tl.load(weight + columns * INPUTS + down, masks[1] & (down < INPUTS), 0.0)
        a, b = operand(a, x.dtype.element_ty), operand(b, x.dtype.element_ty)
        # Hopper adds FP8 products up coarsely, so each step's sum moves to an fp32 total.
        total = tl.dot(a, b, total, input_precision="ieee", max_num_imprecise_acc=DEPTH)
    if x_scales is not None:
        total *= tl.load(x_scales + rows, masks[0], 0.0)
        total *= tl.load(weight_scales + columns, masks[1], 0.0)
    return total
