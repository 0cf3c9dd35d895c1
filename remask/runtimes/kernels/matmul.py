"""A matrix product whose sums do not depend on the batch, for `--batch-invariant`.

cuBLAS picks its tiles by the number of rows. Here they are fixed, which is slower.
"""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.common import narrow, operand

_ROWS, _COLUMNS, _DEPTH_BYTES = 64, 64, 128


def run(x: Tensor, weight: Tensor, scales: tuple[Tensor, Tensor] | None, out: Tensor) -> Tensor:
    """`x` times `weight` transposed. FP8 operands come with the scales of their rows."""
    (count, inputs), outputs = x.shape, len(weight)
    common.launch(
        matmul,
        (triton.cdiv(count, _ROWS), triton.cdiv(outputs, _COLUMNS)),
        *(x, weight, *(scales or (None, None)), out, count),
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
        DEPTH=_DEPTH_BYTES // x.itemsize,
        num_stages=4,
    )
    return out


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
    total = tl.full([ROWS, COLUMNS], 0, tl.float32)
    for offset in range(0, INPUTS, DEPTH):
        across, down = offset + tl.arange(0, DEPTH)[None, :], offset + tl.arange(0, DEPTH)[:, None]
        a = tl.load(x + rows * INPUTS + across, (rows < count) & (across < INPUTS), 0.0)
        b = tl.load(weight + columns * INPUTS + down, (columns < OUTPUTS) & (down < INPUTS), 0.0)
        a, b = operand(a, x.dtype.element_ty), operand(b, x.dtype.element_ty)
        # Hopper adds FP8 products up coarsely, so each step's sum moves to an fp32 total.
        total = tl.dot(a, b, total, input_precision="ieee", max_num_imprecise_acc=DEPTH)
    if x_scales is not None:
        total *= tl.load(x_scales + rows, rows < count, 0.0)
        total *= tl.load(weight_scales + columns, columns < OUTPUTS, 0.0)
    inside = (rows < count) & (columns < OUTPUTS)
    tl.store(out + rows * OUTPUTS + columns, narrow(total, out.dtype.element_ty), inside)
