"""The chosen experts' MLPs. Positions are sorted by expert, and no other expert is read.

A pick is one of a position's chosen experts. A program takes one expert and a tile of its outputs,
for all of that expert's picks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common, matmul, quantise, swiglu
from remask.runtimes.kernels.arguments import Activations, ExpertMatrices, Form
from remask.runtimes.kernels.common import narrow
from remask.runtimes.kernels.matmul import tile_product


def run(
    x: Tensor,
    routes: tuple[Tensor, Tensor],
    matrices: tuple[ExpertMatrices, ExpertMatrices],
    gelu: bool,
    out: Tensor,
) -> None:
    """Fill `out` with the sum of each position's experts' outputs, by their shares."""
    (ids, shares), (gate_up, down), count = routes, matrices, len(matrices[0].weights)
    form = Form.PLAIN if gate_up.scales is None else Form.FP8
    ordered, picks = ids.flatten().sort(stable=True)
    bounds = torch.searchsorted(ordered, torch.arange(count + 1, dtype=ids.dtype, device=x.device))

    def multiply(rows: Activations, own: ExpertMatrices, picks_a_row: int) -> Tensor:
        _, outputs, inputs = own.weights.shape
        result = x.new_empty(len(picks), outputs)
        common.launch(
            multiply_experts,
            (triton.cdiv(outputs, matmul.COLUMNS), count),
            *(rows.values if form is Form.PLAIN else rows.codes, own.weights),
            *(rows.scales, own.scales, picks, bounds, result),
            PICKS_A_ROW=picks_a_row,
            **matmul.tiles(inputs, outputs, own.weights.itemsize),
        )
        return result

    both = multiply(quantise.run(x, form), gate_up, ids.shape[1])
    outputs = multiply(swiglu.run(both, form, gelu), down, 1)
    grid, blocks = common.row_blocks(*out.shape)
    sizes = {"EXPERTS": count, "CHOSEN": ids.shape[1], "WIDTH": out.shape[1]}
    common.launch(combine, grid, outputs, ids, shares, out, len(out), **sizes, **blocks)


@triton.jit
def multiply_experts(
    x: tl.tensor,
    weights: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    picks: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    PICKS_A_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    columns, expert = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(1)
    own_columns, end = expert.to(tl.int64) * OUTPUTS + columns, tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert).to(tl.int32), end.to(tl.int32), ROWS):
        places = first + tl.arange(0, ROWS)[:, None]
        own = tl.load(picks + places, places < end, 0)
        rows, masks = own // PICKS_A_ROW, (places < end, columns < OUTPUTS)
        total = tile_product(
            x, weights, x_scales, weight_scales, rows, own_columns, masks, INPUTS, DEPTH
        )
        tl.store(
            out + own * OUTPUTS + columns, narrow(total, out.dtype.element_ty), masks[0] & masks[1]
        )


@triton.jit(do_not_specialize=["count"])
def combine(
    outputs: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In the order of the picks' ranks, so the sum does not depend on the batch."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.arange(0, BLOCK)[None, :]
    total = tl.full([ROWS, BLOCK], 0, tl.float32)
    for rank in range(CHOSEN):
        pick = rows * CHOSEN + rank
        is_real = tl.load(ids + pick, rows < count, EXPERTS) < EXPERTS
        output = tl.load(outputs + pick * WIDTH + columns, is_real & (columns < WIDTH), 0.0)
        total += tl.load(shares + pick, is_real, 0.0) * output.to(tl.float32)
    inside = (rows < count) & (columns < WIDTH)
    tl.store(out + rows * WIDTH + columns, narrow(total, out.dtype.element_ty), inside)
