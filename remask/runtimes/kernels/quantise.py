"""FP8 codes with a scale for each position, so that no request changes another's rounding."""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import Activations, Form
from remask.runtimes.kernels.common import store_activations


def run(x: Tensor, form: Form) -> Activations:
    if Form.FP8 not in form:
        return Activations(x)
    count, width = x.shape
    out = Activations.empty(x, width, Form.FP8)
    grid, blocks = common.row_blocks(count, width)
    common.launch(quantise, grid, x, out.tensors, count, WIDTH=width, **blocks)
    return out._replace(values=x)


@triton.jit(do_not_specialize=["count"])
def quantise(
    x: tl.tensor,
    out: tl.tuple,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows[:, None] < count) & (columns < WIDTH)
    values = tl.load(x + rows[:, None].to(tl.int64) * WIDTH + columns, inside, 0.0)
    store_activations(values, out, rows, count, WIDTH)
