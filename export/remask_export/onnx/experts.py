"""The graph's expert layer: positions are sorted by expert, and each expert multiplies its own.

An expert that no position chose gets no rows, so its weights are not read. Those sizes depend on
the data, which a CUDA graph can't hold, so TensorRT's engines leave this part to our kernels.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from remask.program.ops import Experts, Routing
from remask_export.onnx.builder import Builder

_INT = ir.DataType.INT64


def route(g: Builder, op: Experts, logits: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Each position's experts, and their shares in fp32."""
    e = op.routing
    ranks = scores = g.op("Sigmoid", logits) if e.sigmoid else g.op("Softmax", logits, axis=1)
    if op.bias:
        ranks = g.op("Add", scores, g.weight(op.bias))
    if e.groups > 1:
        grouped = g.reshape(ranks, 0, e.groups, -1)
        sums = g.op("ReduceSum", g.top(grouped, g.ints([2]))[0], g.ints([2]), keepdims=0)
        best = g.reshape(g.top(sums, g.ints([e.chosen_groups]))[1], 0, 1, -1)
        is_best = g.op("Equal", best, g.constant(np.arange(e.groups)[:, None]))
        is_open = g.op("Cast", _count(g, is_best, axis=2, keepdims=1), to=ir.DataType.BOOL)
        ranks = g.reshape(g.op("Where", is_open, grouped, g.constant(np.array(-1e30, "f"))), 0, -1)
    _, ids = g.top(ranks, g.ints([e.chosen]))
    shares = g.op("GatherElements", scores, ids, axis=1)
    if e.normalise:
        total = g.op("ReduceSum", shares, g.ints([1]))
        shares = g.op("Div", shares, g.op("Add", total, g.constant(np.array(1e-20, "f"))))
    if op.gains:
        shares = g.op("Mul", shares, g.op("Gather", g.weight(op.gains), ids))
    return ids, g.op("Mul", shares, g.constant(np.array(e.scale, "f")))


def mix(
    g: Builder,
    e: Routing,
    x: ir.Value,
    routes: tuple[ir.Value, ir.Value],
    project: Callable[[str, ir.Value], ir.Value],
    activate: Callable[[ir.Value, int], ir.Value],
) -> ir.Value:
    """The sum of each position's experts' outputs, by their shares."""
    ids, shares = routes
    flat = g.reshape(ids, -1)
    size = g.op("Shape", flat)
    _, order = g.top(flat, size, largest=0)
    _, places = g.top(order, size, largest=0)
    counts = _count(g, g.op("Equal", flat, g.constant(np.arange(e.count)[:, None])), axis=1)

    def by_expert(module: str, rows: ir.Value) -> ir.Value:
        parts = g.outputs_of("Split", e.count, rows, counts, axis=0)
        products = [project(f"{n}.{module}", part) for n, part in enumerate(parts)]
        return g.op("Concat", *products, axis=0)

    inner = by_expert("gate_up", g.op("Gather", x, g.op("Div", order, g.ints(e.chosen))))
    outputs = by_expert("down", activate(inner, e.width))
    outputs = g.op("Gather", outputs, g.reshape(places, -1, e.chosen))
    weighted = g.op("Mul", outputs, g.reshape(g.op("Cast", shares, to=g.dtype), 0, 0, 1))
    return g.op("ReduceSum", weighted, g.ints([1]), keepdims=0)


def _count(g: Builder, flags: ir.Value, axis: int, keepdims: int = 0) -> ir.Value:
    return g.op("ReduceSum", g.op("Cast", flags, to=_INT), g.ints([axis]), keepdims=keepdims)
