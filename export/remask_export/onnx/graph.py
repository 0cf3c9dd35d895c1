"""An emitter for each operator. The graph takes a ragged batch over a paged KV cache.

Its inputs have an entry for each position, apart from `logit_indices` and those that `attention.py`
and `delta.py` add for the caches. All that TensorRT must compile uses only standard operators.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from remask.bundle.bundle import Bundle, StoredTensor
from remask.bundle.loras import DRAFT_ADAPTER, LowRank, stacked
from remask.bundle.precisions import PRECISIONS
from remask.program import ops
from remask.program.ops import Program, Value
from remask_export.onnx.attention import PagedCache
from remask_export.onnx.builder import Builder
from remask_export.onnx.delta import gated_delta
from remask_export.onnx.experts import mix, route
from remask_export.onnx.linear import Products

_FLOAT, _INT, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL

LowRanks = Mapping[str, Mapping[int, LowRank]]  # as `Bundle.low_ranks` gives them


def graph_of(bundle: Bundle, program: Program | None = None) -> ir.Model:
    """Of the bundle's forward pass, or of another program over its weights."""
    return build_graph(
        program or bundle.program(),
        bundle.recipe.precision,
        bundle.index,
        bundle.path,
        bundle.low_ranks() if bundle.loras else None,
    )


def build_graph(
    program: Program,
    precision: str,
    tensors: Mapping[str, StoredTensor],
    folder: Path | str = "",
    low_ranks: LowRanks | None = None,
) -> ir.Model:
    g = Builder(tensors, PRECISIONS[precision].dtype, folder)
    emitter = Emitter(g, program, precision, low_ranks or {})
    values = {each: g.input(each.name, *emitter.type_of(each)) for each in program.inputs}
    for op in program.ops:
        values[op.out] = getattr(emitter, op.method)(op, *(values[each] for each in op.inputs))
    for name, each in program.outputs.items():
        g.output(values[each], name, *emitter.type_of(each))
    return g.model()


class Emitter:
    def __init__(self, g: Builder, program: Program, precision: str, low_ranks: LowRanks) -> None:
        self.g, self._product, self._low_ranks = g, Products(g, precision), low_ranks
        self._cache = PagedCache(g, program.layout, PRECISIONS[precision].cache_dtype)

    def type_of(self, value: Value) -> tuple[ir.DataType, Sequence[int | str]]:
        rows = "logit_rows" if value.per_row else "positions"
        return _FLOAT if value.is_fp32 else self.g.dtype, [rows, value.width]

    def embed(self, op: ops.Embed) -> ir.Value:
        g = self.g
        ids = g.input("input_ids", _INT, ["positions"])
        x = g.widened(g.op("Gather", g.weight(op.table), ids), op.table)
        if op.mask_row:
            x = g.op("Where", self._flags("is_mask"), g.weight(op.mask_row), x)
        x = x if op.scale == 1 else g.op("Mul", x, self._number(op.scale, op.out))
        if not op.takes_images:
            return x
        rows = g.input("image_rows", _INT, ["positions"])
        given = g.input("image_embeddings", _FLOAT, ["embeddings", op.out.width])
        is_image = g.reshape(g.op("Greater", rows, g.ints(0)), -1, 1)
        return g.op("Where", is_image, g.op("Cast", g.op("Gather", given, rows), to=g.dtype), x)

    def linear(self, op: ops.Linear, x: ir.Value, add: ir.Value | None = None) -> ir.Value:
        """Where nothing comes between, the product adds the residual and the bias itself."""
        g, name = self.g, f"{op.name}.weight"
        x = self._norm(x, op.norm, op.eps) if op.norm else x
        if op.is_exact:
            operands = x, *(g.weight(each) for each in (name, op.bias) if each)
            x, *rest = (g.op("Cast", each, to=_FLOAT) for each in operands)
            return self._with_loras(op, x, g.op("Gemm", x, *rest, transB=1), _FLOAT)
        addend = None if op.activation else add
        if op.bias:
            addend = self._plus(g.weight(op.bias), addend)
        y = self._product(name, op.shape, x, addend)
        if op.has_adapter:
            low = g.op("Gemm", x, g.weight(f"adapter.{op.name}.a"), transB=1)
            low = g.op("Mul", low, self._gate_as_number)
            y = g.op("Gemm", low, g.weight(f"adapter.{op.name}.b"), y, transB=1)
        y = self._with_loras(op, x, y, g.dtype)
        if op.activation:
            y = self._plus(self._activate(op.activation, y, op.out.width), add)
        return g.op("Cast", y, to=_FLOAT) if op.out.is_fp32 and g.dtype != _FLOAT else y

    def norm(self, op: ops.Norm, x: ir.Value, add: ir.Value | None = None) -> ir.Value:
        if op.size == op.out.width:
            return self._plus(self._norm(x, op.gains or op.size, op.eps), add)
        by_head = self._norm(self.g.reshape(x, -1, op.size), op.gains or op.size, op.eps)
        return self._plus(self.g.reshape(by_head, -1, op.out.width), add)

    def gated(self, op: ops.Gated, x: ir.Value, gate: ir.Value) -> ir.Value:
        if op.inputs[1].is_fp32:
            gate = self.g.op("Cast", gate, to=self.g.dtype)
        return self._gated(op.activation, gate, x)

    def attention(self, op: ops.Attention, qkv: ir.Value) -> ir.Value:
        g, shape, width = self.g, op.shape, op.cache.width
        *q, k, v = g.split(qkv, [size for size in (op.out.width, width, width) if size], axis=1)
        if shape.value_norm:
            v = g.reshape(self._norm(g.reshape(v, -1, shape.size), shape.size, op.eps), -1, width)
        k = self._rotate(op, k, shape.kv_heads, op.key_norm, op.key_rope)
        keys, _ = (self._cache.store(op.cache, *part, width) for part in enumerate([k, v]))
        return self.shared_attention(op, q[0]) if q else keys

    def shared_attention(self, op: ops.Attention, q: ir.Value) -> ir.Value:
        queries = self._rotate(op, q, op.shape.heads, op.query_norm, op.query_rope)
        return self._cache.attend(op, queries)

    def gated_delta(self, op: ops.GatedDelta, qkv: ir.Value, gates: ir.Value) -> ir.Value:
        return gated_delta(self.g, op, qkv, gates)

    def conv(self, op: ops.Conv, x: ir.Value) -> ir.Value:
        return self._cache.convolve(op, x)

    def block_conv(self, op: ops.BlockConv, x: ir.Value, dynamic: ir.Value) -> ir.Value:
        g, groups = self.g, op.inputs[1].width // op.taps
        ages, count = g.ints(range(op.taps)), g.op("Gather", g.op("Shape", x), g.ints(0))
        rows = g.op("Sub", g.reshape(g.op("Range", g.ints(0), count, g.ints(1)), -1, 1), ages)
        history = g.reshape(g.op("Gather", x, g.op("Max", rows, g.ints(0))), 0, 0, groups, -1)
        places = g.reshape(g.input("places", _INT, ["positions"]), -1, 1)
        is_own = g.reshape(g.op("GreaterOrEqual", places, ages), 0, 0, 1, 1)
        base = g.reshape(g.op("Gather", g.weight(op.base), g.ints(op.side)), 0, groups, -1)
        taps = g.op("Add", base, g.reshape(dynamic, 0, op.taps, groups, 1))
        terms = g.op("Where", is_own, g.op("Mul", history, taps), self._number(0, op.out))
        return g.reshape(g.op("ReduceSum", terms, g.ints([1])), -1, op.out.width)

    def experts(self, op: ops.Experts, x: ir.Value, logits: ir.Value) -> ir.Value:
        shapes = op.matrices

        def project(module: str, rows: ir.Value) -> ir.Value:
            name = f"{op.name}.{module}"
            bias = self.g.weight(f"{name}.bias") if op.has_biases else None
            return self._product(f"{name}.weight", shapes[name], rows, bias)

        activate = partial(self._activate, op.activation)
        return mix(self.g, op.routing, x, route(self.g, op, logits), project, activate)

    def pointwise(self, op: ops.Pointwise, x: ir.Value, *y: ir.Value) -> ir.Value:
        g = self.g
        if op.inputs[0].is_fp32 and not op.out.is_fp32:
            x = g.op("Cast", x, to=g.dtype)
        match op.kind:
            case "add" | "mul":
                return g.op(op.kind.title(), x, *y)
            case "scale":
                return g.op("Mul", x, self._number(op.constant, op.out))
            case "softcap":
                cap = self._number(op.constant, op.out)
                return g.op("Mul", g.op("Tanh", g.op("Div", x, cap)), cap)
            case "select":
                return g.op("Where", self._gate, x, *y)
            case "gate_gains":
                usual, gated = g.split(g.weight(str(op.weight)), [1, 1], axis=0)
                return g.op("Mul", x, g.op("Where", self._gate, gated, usual))

    def columns(self, op: ops.Columns, *parts: ir.Value) -> ir.Value:
        g = self.g
        if op.out.is_fp32:
            parts = tuple(g.op("Cast", each, to=_FLOAT) for each in parts)
        joined = g.op("Concat", *parts, axis=1) if parts[1:] else parts[0]
        return g.op(
            "Slice", joined, g.ints([op.start]), g.ints([op.start + op.out.width]), g.ints([1])
        )

    def logit_rows(self, op: ops.LogitRows, x: ir.Value) -> ir.Value:
        return self.g.op("Gather", x, self.g.input("logit_indices", _INT, ["logit_rows"]))

    def _with_loras(self, op: ops.Linear, x: ir.Value, y: ir.Value, dtype: ir.DataType) -> ir.Value:
        """The LoRAs are no part of the bundle's file, so their weights are in the graph."""
        g, own = self.g, self._low_ranks.get(op.name, {})
        if not (loras := {owner: each for owner, each in own.items() if owner != DRAFT_ADAPTER}):
            return y
        factors, owners = stacked(loras)
        a, b = (
            g.constant(f.astype(dtype.numpy()), f"{op.name} {n}") for n, f in enumerate(factors)
        )
        chosen = g.op("Cast", g.input("loras", ir.DataType.UINT8, ["positions"]), to=_INT)
        is_own = g.op("Equal", g.reshape(chosen, -1, 1), g.constant(owners, f"{op.name} owners"))
        zero = g.constant(np.zeros((), dtype.numpy()))
        low = g.op("Where", is_own, g.op("Gemm", x, a, transB=1), zero)
        return g.op("Gemm", low, b, y, transB=1)

    def _activate(self, activation: ops.Activation, both: ir.Value, width: int) -> ir.Value:
        return self._gated(activation, *self.g.split(both, [width, width], axis=1))

    def _gated(self, activation: str, gate: ir.Value, x: ir.Value) -> ir.Value:
        g = self.g
        if activation == "gelu":
            return g.op("Mul", g.op("Gelu", gate, approximate="tanh"), x)
        if activation == "clamped":
            numbers = -ops.CLAMP_LIMIT, ops.CLAMP_LIMIT, ops.CLAMP_SLOPE, 1
            low, high, slope, one = (g.constant(np.array(n, g.dtype.numpy())) for n in numbers)
            gate, x = g.op("Min", gate, high), g.op("Add", g.op("Clip", x, low, high), one)
            return g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", g.op("Mul", gate, slope))), x)
        opened = g.op("Sigmoid", gate)
        return g.op("Mul", g.op("Mul", gate, opened) if activation == "silu" else opened, x)

    def _rotate(
        self, op: ops.Attention, x: ir.Value, heads: int, norm: str | None, rope: tuple[str, str]
    ) -> ir.Value:
        """To `RotaryEmbedding`, each position is a sequence of length 1."""
        g = self.g
        x = g.reshape(x, -1, heads, 1, op.shape.size)
        x = self._norm(x, norm, op.eps) if norm else x
        tables = [*map(g.weight, rope), self._positions]
        if op.rope_axes:
            shifts = g.input("rope_shifts", _INT, ["positions", 3])
            rows = g.op(
                "Add", self._positions, g.op("Gather", shifts, g.ints(op.rope_axes), axis=1)
            )
            tables = [
                g.reshape(g.op("GatherElements", each, rows), 0, 1, -1) for each in tables[:2]
            ]
        return g.reshape(g.op("RotaryEmbedding", x, *tables), -1, heads * op.shape.size)

    def _norm(self, x: ir.Value, gains: str | int, eps: float) -> ir.Value:
        """`gains` is a weight's name, or for a norm with none, its width."""
        weight = self.g.ones(gains) if isinstance(gains, int) else self.g.weight(gains)
        return self.g.op("RMSNormalization", x, weight, epsilon=eps)

    def _plus(self, x: ir.Value, addend: ir.Value | None) -> ir.Value:
        return x if addend is None else self.g.op("Add", addend, x)

    def _number(self, value: float, like: Value) -> ir.Value:
        return self.g.constant(np.array(value, self.type_of(like)[0].numpy()))

    def _flags(self, name: str) -> ir.Value:
        return self.g.reshape(self.g.input(name, _BOOL, ["positions"]), -1, 1)

    @cached_property
    def _positions(self) -> ir.Value:
        return self.g.reshape(self.g.input("positions", _INT, ["positions"]), -1, 1)

    @cached_property
    def _gate(self) -> ir.Value:
        return self._flags("gate")

    @cached_property
    def _gate_as_number(self) -> ir.Value:
        return self.g.op("Cast", self._gate, to=self.g.dtype)
