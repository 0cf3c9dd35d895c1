"""The denoiser as an ONNX graph, in one form for ONNX Runtime and TensorRT.

docs/architecture.md lists its inputs and the rules that TensorRT sets for them.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from remask_export.architecture import Architecture
from remask_export.builder import Builder
from remask_export.checkpoint import Checkpoint
from remask_export.linear import PRECISIONS, Linear
from remask_export.rope import query_gains, rope_tables

GRAPH_FILE = "denoiser.onnx"
WEIGHTS_FILE = "denoiser.weights"
SPARE_POSITIONS = 64  # past the end of the context, for masks and padding

_FLOAT, _INT, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL
_NEW = ("batch", "new")


def cache_names(layers: int) -> list[tuple[str, str]]:
    """Each cache input, and the output that must be bound to the same memory."""
    names = [f"{kind}.{layer}" for layer in range(layers) for kind in ("keys", "values")]
    return [(name, f"{name}.updated") for name in names]


def rope_weights(a: Architecture) -> dict[str, np.ndarray]:
    """Cosines and sines. Where queries have a gain, it is folded into a pair of their own."""
    positions = a.max_positions + SPARE_POSITIONS
    tables = rope_tables(a.rope, a.head_dim, positions)
    weights = {f"rope.{index}": table for index, table in enumerate(tables)}
    if (gains := query_gains(a.rope, positions)) is not None:
        weights |= {f"rope.q{index}": table * gains for index, table in enumerate(tables)}
    return weights


def write_graph(
    folder: Path,
    checkpoint: Checkpoint,
    adapter: Mapping[str, np.ndarray],
    precision: str,
    peaks: Mapping[str, float],
) -> None:
    with (folder / WEIGHTS_FILE).open("wb") as file:
        builder = Builder(file, PRECISIONS[precision].dtype)
        linear = Linear(builder, checkpoint.weights, precision, peaks)
        _Denoiser(builder, checkpoint, adapter, linear).build()
    builder.save(folder / GRAPH_FILE)


class _Denoiser:
    """Hidden states are [batch * new, hidden] throughout, so that sums fold into products."""

    def __init__(
        self, g: Builder, checkpoint: Checkpoint, adapter: Mapping[str, np.ndarray], linear: Linear
    ) -> None:
        self.g, self.adapter = g, adapter
        self.a, self.weights = checkpoint.architecture, checkpoint.weights
        self.linear = linear
        self.ids = g.input("input_ids", _INT, _NEW)
        self.positions = g.input("positions", _INT, _NEW)
        self.write_index = g.input("write_index", _INT, ["batch"])
        pattern = g.input("pattern", _BOOL, [*_NEW, "new"])
        window = g.input("window", _INT, ["attended"])
        self.read = g.input("read", _INT, ["reads"])
        self.attended = g.op("Shape", window)
        self.visibility = self._visibility(pattern, window)
        self.by_head = g.op(
            "Concat", g.op("Shape", self.ids), g.ints([-1, self.a.head_dim]), axis=0
        )
        rope = [
            g.weight(name, table.shape, [table]) for name, table in rope_weights(self.a).items()
        ]
        self.key_rope, self.query_rope = rope[:2], rope[-2:]
        self.caches = iter(cache_names(self.a.layers))
        if "mask_embedding" in adapter:
            self.is_mask = self._column(g.input("is_mask", _BOOL, _NEW))
        if adapter:
            self.gate = g.op("Cast", self._column(g.input("gate", _BOOL, _NEW)), to=g.dtype)

    def build(self) -> None:
        g = self.g
        flat_ids = g.op("Reshape", self.ids, g.ints([-1]))
        x = g.op("Gather", self._weight("embedding.weight"), flat_ids)
        if "mask_embedding" in self.adapter:
            x = g.op("Where", self.is_mask, self._adapter_weight("mask_embedding"), x)
        for index in range(self.a.layers):
            layer = f"layers.{index}."
            x = self._feed_forward(layer, self._attention(layer, x))
        x = self._norm("norm", g.op("Gather", x, self.read))
        logits = self.linear(self.weights.head, x)
        if g.dtype != _FLOAT:
            logits = g.op("Cast", logits, to=_FLOAT)
        g.output(logits, "logits", _FLOAT, ["reads", self.a.vocab])

    def _visibility(self, pattern: ir.Value, window: ir.Value) -> ir.Value:
        """[batch, 1, new, attended]: open before the write index, then the pattern, then shut."""
        g = self.g
        # Finite, so that no softmax can give NaN, and with room for a score to be added.
        lowest = -3e4 if g.dtype == ir.DataType.FLOAT16 else -1e30
        seen, hidden = (g.constant(np.array(score, g.dtype.numpy())) for score in (0, lowest))
        scores = g.op("Where", pattern, seen, hidden)
        scores = g.op("Pad", scores, g.ints([0, 0, 1, 0, 0, 0]), seen)
        scores = g.op("Pad", scores, g.ints([0, 0, 0, 0, 0, 1]), hidden)
        offset = g.op("Sub", window, g.op("Reshape", self.write_index, g.ints([-1, 1, 1])))
        offset = g.op("Min", g.op("Max", offset, g.ints([-1])), g.op("Shape", self.ids, start=1))
        shape = g.op("Concat", g.op("Shape", self.ids), self.attended, axis=0)
        column = g.op("Expand", g.op("Add", offset, g.ints([1])), shape)
        return g.op("Unsqueeze", g.op("GatherElements", scores, column, axis=2), g.ints([1]))

    def _attention(self, layer: str, x: ir.Value) -> ir.Value:
        g, a = self.g, self.a
        qkv = self._project(layer + "qkv", self._norm(layer + "attention_norm", x))
        heads = g.op("Transpose", g.op("Reshape", qkv, self.by_head), perm=[0, 2, 1, 3])
        q, k, v = g.split(heads, [a.heads, a.kv_heads, a.kv_heads], axis=1)
        q = self._rotate(layer + "q_norm", q, self.query_rope)
        k = self._rotate(layer + "k_norm", k, self.key_rope)
        mixed = g.op("Attention", q, self._store(k), self._store(v), self.visibility)
        mixed = g.op("Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = g.op("Reshape", mixed, g.ints([-1, a.heads * a.head_dim]))
        return self._project(layer + "out", mixed, residual=x)

    def _feed_forward(self, layer: str, x: ir.Value) -> ir.Value:
        g = self.g
        both = self._project(layer + "gate_up", self._norm(layer + "mlp_norm", x))
        gate, up = g.split(both, [self.a.mlp, self.a.mlp], axis=1)
        inner = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
        return self._project(layer + "down", inner, residual=x)

    def _rotate(self, norm: str, heads: ir.Value, tables: list[ir.Value]) -> ir.Value:
        if norm + ".weight" in self.weights:
            heads = self._norm(norm, heads)
        return self.g.op("RotaryEmbedding", heads, *tables, self.positions)

    def _store(self, new: ir.Value) -> ir.Value:
        """Write to the next cache in place, and return the part of it that is attended to."""
        g = self.g
        name, updated_name = next(self.caches)
        shape: list[int | str] = ["batch", self.a.kv_heads, "capacity", self.a.head_dim]
        updated = g.op(
            "TensorScatter", g.input(name, g.dtype, shape), new, self.write_index, axis=2
        )
        g.output(updated, updated_name, g.dtype, shape)
        return g.op("Slice", updated, g.ints([0]), self.attended, g.ints([2]))

    def _project(self, name: str, x: ir.Value, residual: ir.Value | None = None) -> ir.Value:
        g, addend = self.g, residual
        if name + ".bias" in self.weights:
            bias = self._weight(name + ".bias")
            addend = bias if residual is None else g.op("Add", residual, bias)
        y = self.linear(name + ".weight", x, addend)
        if name + ".a" not in self.adapter:
            return y
        low = g.op("Gemm", x, self._adapter_weight(name + ".a"), transB=1)
        low = g.op("Mul", low, self.gate)
        return g.op("Gemm", low, self._adapter_weight(name + ".b"), y, transB=1)

    def _norm(self, name: str, x: ir.Value) -> ir.Value:
        return self.g.op("RMSNormalization", x, self._weight(name + ".weight"), epsilon=self.a.eps)

    def _column(self, value: ir.Value) -> ir.Value:
        return self.g.op("Reshape", value, self.g.ints([-1, 1]))

    def _weight(self, name: str) -> ir.Value:
        return self.g.weight(name, self.weights.shapes[name], self.weights.pieces(name))

    def _adapter_weight(self, name: str) -> ir.Value:
        return self.g.weight(f"adapter.{name}", self.adapter[name].shape, [self.adapter[name]])
