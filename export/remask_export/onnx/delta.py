"""The graph's Gated DeltaNet layers, on an operator of ONNX Runtime's own.

A layer joins the logged rows that its batch needs, the new positions' rows and one neutral row,
whose gates leave a matrix as it is. The host's inputs are indices into those rows. The operator
runs twice: up to each sequence's fold, whose matrices are stored, and then to the end.
"""

import numpy as np
import onnx_ir as ir

from remask.program.caches import CacheLayout
from remask.program.ops import GatedDelta
from remask_export.onnx.builder import Builder

_FLOAT, _INT = ir.DataType.FLOAT, ir.DataType.INT64
_CLOSED = -1e4  # a gate whose sigmoid and softplus are 0


def state_inputs(layout: CacheLayout) -> dict[str, tuple[int, int]]:
    """For each input, 0 if it holds matrices and 1 if logs, and its layer of the states.

    The output `NAME.updated` must be bound to the same memory.
    """
    layers, kinds = range(layout.state.layers if layout.state else 0), ("matrices", "logs")
    return {f"{kind}.{n}": (part, n) for part, kind in enumerate(kinds) for n in layers}


def gated_delta(g: Builder, op: GatedDelta, qkv: ir.Value, gates: ir.Value) -> ir.Value:
    s, (log_rows, width) = op.shape, op.shape.log

    def indices(name: str, *shape: int) -> ir.Value:
        return g.input(name, _INT, [f"{name}_count", *shape])

    def pool(kind: str, dtype: ir.DataType, *shape: int) -> ir.Value:
        return g.input(f"{kind}.{op.index}", dtype, ["states", *shape])

    def store(old: ir.Value, places: ir.Value, new: ir.Value) -> None:
        g.update(old, g.op("ScatterND", old, places, new))

    logs = pool("logs", g.dtype, log_rows, width)
    neutral = np.where(np.arange(width) < s.channels, 0, _CLOSED).astype(g.dtype.numpy())
    rows = g.op(
        "Concat",
        g.op("GatherND", logs, indices("logged", 2)),
        g.op("Concat", qkv, g.op("Cast", gates, to=g.dtype), axis=1),
        g.constant(neutral[None], "neutral"),
        axis=0,
    )
    store(logs, indices("log_places", 2), g.op("Gather", rows, indices("log_rows")))
    inputs, b, a = g.split(rows, [s.channels, s.heads, s.heads], axis=1)
    taps = g.op("Transpose", g.weight(op.taps), perm=[1, 2, 0])

    def run(part: str, matrices: ir.Value) -> tuple[ir.Value, ir.Value]:
        read = indices(f"{part}_rows", s.taps)  # of each position, the oldest first
        y = g.op("Mul", g.op("Gather", inputs, read), taps)
        y = g.op("ReduceSum", y, g.ints([1]), keepdims=0)
        own = g.op("Gather", read, g.ints(-1), axis=1)
        outputs, matrices = g.outputs_of(
            "GatedDeltaNet",
            2,
            g.op("Mul", y, g.op("Sigmoid", y)),
            None,  # the keys and the values are in the first input
            None,
            g.input(f"{part}_starts", ir.DataType.INT32, ["starts"]),
            g.op("Gather", a, own),
            g.op("Gather", b, own),
            matrices,
            g.weight(op.rates),
            g.weight(op.bias),
            domain="com.microsoft",
            qk_l2_norm=1,
            gate_activation="softplus",
            beta_activation="sigmoid",
        )
        return outputs, matrices

    matrices = pool("matrices", _FLOAT, s.heads, s.value_size, s.key_size)
    before, folded = run("folded", g.op("Gather", matrices, indices("sources")))
    store(matrices, indices("targets", 1), folded)
    outputs = g.op("Concat", before, run("unfolded", folded)[0], axis=0)
    return g.reshape(g.op("Gather", outputs, indices("delta_rows")), -1, op.out.width)
