"""Adds a block's output to the residual stream in place, and gives the stream's RMSNorm."""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import Activations, Form
from remask.runtimes.kernels.common import narrow, store_activations


def run(
    residual: Tensor, addend: Tensor | None, gains: Tensor | None, eps: float, form: Form
) -> Activations:
    count, width = residual.shape
    out = Activations.empty(residual, width, form)
    grid, blocks = common.row_blocks(count, width)
    tensors = residual, addend, gains, *out.tensors
    common.launch(norm, grid, *tensors, count, eps, WIDTH=width, **blocks)
    return out


@triton.jit(do_not_specialize=["count"])
def norm(
    residual: tl.tensor,
    addend: tl.tensor,
    gains: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    places = rows[:, None].to(tl.int64) * WIDTH + columns
    inside = (rows[:, None] < count) & (columns < WIDTH)
    x = tl.load(residual + places, inside, 0.0).to(tl.float32)
    if addend is not None:
        added = tl.load(addend + places, inside, 0.0).to(tl.float32)
        total = narrow(x + added, residual.dtype.element_ty)
        tl.store(residual + places, total, inside)
        x = total.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    if gains is not None:
        x *= tl.load(gains + columns, columns < WIDTH, 0.0).to(tl.float32)
    normed = narrow(x, residual.dtype.element_ty)
    store_activations(normed, values, codes, scales, rows, count, WIDTH)
