"""A gated activation. Each row has its gates and then its ups."""

import triton
import triton.language as tl
from torch import Tensor

from remask.program import ops
from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import Activations, Form
from remask.runtimes.kernels.common import narrow, store_activations

_LIMIT, _SLOPE = tl.constexpr(ops.CLAMP_LIMIT), tl.constexpr(ops.CLAMP_SLOPE)


def run(gate_up: Tensor, form: Form, activation: str = "silu") -> Activations:
    count, width = len(gate_up), gate_up.shape[1] // 2
    out = Activations.empty(gate_up, width, form)
    grid, blocks = common.row_blocks(count, width)
    common.launch(swiglu, grid, gate_up, out.tensors, count, KIND=activation, WIDTH=width, **blocks)
    return out


@triton.jit(do_not_specialize=["count"])
def swiglu(
    gate_up: tl.tensor,
    out: tl.tuple,
    count: tl.tensor,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK)[None, :]
    gates = gate_up + rows[:, None].to(tl.int64) * (2 * WIDTH) + columns
    inside = (rows[:, None] < count) & (columns < WIDTH)
    gate = tl.load(gates, inside, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, inside, 0.0).to(tl.float32)
    inner = narrow(gated(gate, up, KIND), gate_up.dtype.element_ty)
    store_activations(inner, out, rows, count, WIDTH)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    opening = gate
    if KIND == "gelu":  # its tanh form is its input times the sigmoid of this cubic
        opening = 1.59576912 * (gate + 0.044715 * gate * gate * gate)
    elif KIND == "clamped":
        gate, up = tl.minimum(gate, _LIMIT), tl.minimum(tl.maximum(up, -_LIMIT), _LIMIT) + 1
        opening = gate * _SLOPE
    return gate / (1 + tl.exp(-tl.maximum(opening, -80.0))) * up
