"""The chosen experts' MLPs. Positions are grouped by expert, and no other expert is read.

A pick is one of a position's chosen experts. The products' programs take tiles of one expert's
picks, so their number follows the picks, however many experts there are.
"""

import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common, matmul, quantise
from remask.runtimes.kernels.arguments import Epilogue, Tiles, Weights
from remask.runtimes.kernels.common import narrow

_FEW_ROWS, _MANY_ROWS = 16, 64  # the two sizes of a tile
_PICKS_AT_ONCE = 1024


def run(
    x: Tensor,
    routes: tuple[Tensor, Tensor],
    matrices: tuple[Weights, Weights],
    activation: str,
    out: Tensor,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """Fill `out` with the sum of each position's experts' outputs, by their shares.

    `biases` are those of the two `matrices`, each [experts, out].
    """
    (ids, shares), (gate_up, down) = routes, matrices
    experts, count = len(gate_up.weight), ids.numel()
    tiles = Tiles(_FEW_ROWS if count <= _FEW_ROWS * experts else _MANY_ROWS)
    most_tiles = count // tiles.rows + min(experts, count)
    groups = ids.new_empty(most_tiles, 3), ids.new_empty(count)
    common.launch(
        group, (experts,), ids, *groups, count, most_tiles, ROWS=tiles.rows, BLOCK=_PICKS_AT_ONCE
    )
    gating = Epilogue(x.dtype, biases[0], activation=activation, form=down.form)
    inner = matmul.run(quantise.run(x, gate_up.form), gate_up, gating, tiles, groups=groups)
    outputs = matmul.run(inner, down, Epilogue(x.dtype, biases[1]), tiles, groups=groups).values
    grid, blocks = common.row_blocks(*out.shape)
    sizes = {"EXPERTS": experts, "CHOSEN": ids.shape[1], "WIDTH": out.shape[1]}
    common.launch(combine, grid, outputs, ids, shares, out, len(out), **sizes, **blocks)


@triton.jit(do_not_specialize=["count", "most_tiles"])
def group(
    ids: tl.tensor,
    tiles: tl.tensor,
    picks: tl.tensor,
    count: tl.tensor,
    most_tiles: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A counting sort of the picks, with a program for each expert.

    A row of `tiles` has an expert, and a start and an end in `picks`. A few rows are empty, which
    lets each program find its own rows from the number of picks before its expert's alone.
    """
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    start = 0
    for offset in range(0, count, BLOCK):
        chosen = tl.load(ids + offset + lanes, offset + lanes < count, 1 << 30)
        start += tl.sum((chosen < expert).to(tl.int32))
    end = start
    for offset in range(0, count, BLOCK):
        is_own = tl.load(ids + offset + lanes, offset + lanes < count, -1) == expert
        tl.store(picks + end + tl.cumsum(is_own.to(tl.int32)) - 1, offset + lanes, is_own)
        end += tl.sum(is_own.to(tl.int32))

    first = start // ROWS + tl.minimum(expert, start)
    last = end // ROWS + tl.minimum(expert + 1, end)
    last = tl.where(expert == tl.num_programs(0) - 1, most_tiles, last)
    for offset in range(first, last, BLOCK):
        own = offset + lanes
        tl.store(tiles + 3 * own, expert, own < last)
        tl.store(tiles + 3 * own + 1, start + (own - first) * ROWS, own < last)
        tl.store(tiles + 3 * own + 2, end, own < last)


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
