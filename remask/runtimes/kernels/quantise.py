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
    _, codes, scales = Activations.empty(x, width, Form.FP8).tensors
    grid, blocks = common.row_blocks(count, width)
    common.launch(quantise, grid, x, codes, scales, count, WIDTH=width, **blocks)
    return Activations(x, codes, scales)


@triton.jit(do_not_specialize=["count"])
def quantise(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    inside = (rows[:, None] < count) & (columns < WIDTH)
    values = tl.load(x + rows[:, None].to(tl.int64) * WIDTH + columns, inside, 0.0)
    store_activations(values, None, codes, scales, rows, count, WIDTH)
