"""RMSNorm, which also adds a block's output to the residual stream as it reads both."""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import Activations, Form, Pending
from remask.runtimes.kernels.common import narrow, store_activations


def run(x: Pending, gains: Tensor | None, eps: float, form: Form) -> tuple[Tensor, Activations]:
    """Returns `x` computed, and its norm."""
    count, width = len(x.x if x.rows is None else x.rows), x.x.shape[1]
    total = x.x if x.addend is None and x.rows is None else x.x.new_empty(count, width)
    out = Activations.empty(total, width, form)
    grid, blocks = common.row_blocks(count, width)
    common.launch(norm, grid, x, total, gains, out.tensors, count, eps, WIDTH=width, **blocks)
    return total, out


@triton.jit(do_not_specialize=["count"])
def norm(
    pending: tl.tuple,
    total: tl.tensor,
    gains: tl.tensor,
    out: tl.tuple,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    sources = rows if pending.rows is None else tl.load(pending.rows + rows, rows < count, 0)
    places = sources[:, None].to(tl.int64) * WIDTH + columns
    inside = (rows[:, None] < count) & (columns < WIDTH)
    x = tl.load(pending.x + places, inside, 0.0)
    if pending.addend is not None:
        added = tl.load(pending.addend + places, inside, 0.0).to(tl.float32)
        x = narrow(x.to(tl.float32) + added, total.dtype.element_ty)
    if pending.addend is not None or pending.rows is not None:
        tl.store(total + rows[:, None].to(tl.int64) * WIDTH + columns, x, inside)
    x = x.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    if gains is not None:
        x *= tl.load(gains + columns, columns < WIDTH, 0.0).to(tl.float32)
    store_activations(narrow(x, total.dtype.element_ty), out, rows, count, WIDTH)
