"""The denoiser as an ONNX graph, which takes a ragged batch over a paged KV cache.

Its inputs have an entry for each position, apart from `logit_indices` and those that `attention.py`
adds for the cache and the tiles. Every precision but int8 and int4 uses only standard operators,
since TensorRT must compile it.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from remask_export.architecture import Architecture
from remask_export.attention import PAGE_SIZE as PAGE_SIZE
from remask_export.attention import PagedAttention
from remask_export.builder import Builder, TensorSource
from remask_export.linear import PRECISIONS, Linear
from remask_export.rope import query_gains, rope_tables

GRAPH_FILE = "denoiser.onnx"
WEIGHTS_FILE = "denoiser.weights"
SPARE_POSITIONS = 64  # past the end of the context, for masks and the rest of a block

_FLOAT, _INT, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL


def rope_weights(a: Architecture) -> dict[str, np.ndarray]:
    """Cosines and sines. Where queries have a gain, it is folded into a pair of their own."""
    positions = a.max_positions + SPARE_POSITIONS
    tables = rope_tables(a.rope, a.head_dim, positions)
    weights = {f"rope.{index}": table for index, table in enumerate(tables)}
    if (gains := query_gains(a.rope, positions)) is not None:
        weights |= {f"rope.q{index}": table * gains for index, table in enumerate(tables)}
    return weights


def build_graph(architecture: Architecture, precision: str, tensors: TensorSource) -> ir.Model:
    """Biases, QK norms and an adapter are part of the graph if `tensors` has them."""
    builder = Builder(tensors, PRECISIONS[precision].dtype)
    _Denoiser(builder, architecture, precision).build()
    return builder.model()


class _Denoiser:
    """Each layer names `residual.N`, `qkv.N` and `attended.N`, where the graph can be cut."""

    def __init__(self, g: Builder, architecture: Architecture, precision: str) -> None:
        self.g, self.a, self.linear = g, architecture, Linear(g, precision)
        self.ids = g.input("input_ids", _INT, ["positions"])
        positions = g.input("positions", _INT, ["positions"])
        self.rope_positions = g.reshape(positions, -1, 1)
        self.logit_indices = g.input("logit_indices", _INT, ["logit_rows"])
        self.attention = PagedAttention(
            g, architecture, positions, PRECISIONS[precision].cache_dtype
        )
        tables = ("rope.0", "rope.1", "rope.q0", "rope.q1")
        rope = [g.weight(name) for name in tables if name in g.tensors]
        self.key_rope, self.query_rope = rope[:2], rope[-2:]
        self.gate: ir.Value | None = None

    def build(self) -> None:
        g, a = self.g, self.a
        x = g.widened(g.op("Gather", g.weight("embedding.weight"), self.ids), "embedding.weight")
        if "adapter.mask_embedding" in g.tensors:
            x = g.op("Where", self._flags("is_mask"), g.weight("adapter.mask_embedding"), x)
        for layer in range(a.layers):
            x = self._feed_forward(layer, self._attend(layer, x))
        x = self._norm("norm", g.op("Gather", x, self.logit_indices))
        head = "embedding.weight" if a.tied else "head.weight"
        logits = self.linear(head, (a.vocab, a.hidden), x)
        if g.dtype != _FLOAT:
            logits = g.op("Cast", logits, to=_FLOAT)
        g.output(logits, "logits", _FLOAT, ["logit_rows", a.vocab])

    def _attend(self, layer: int, x: ir.Value) -> ir.Value:
        g, a = self.g, self.a
        g.named(x, f"residual.{layer}", g.dtype, ["positions", a.hidden])
        qkv = self._project(layer, "qkv", self._norm(f"layers.{layer}.attention_norm", x))
        g.named(qkv, f"qkv.{layer}", g.dtype, ["positions", a.projections["qkv"][0]])
        sizes = [heads * a.head_dim for heads in (a.heads, a.kv_heads, a.kv_heads)]
        q, k, v = g.split(qkv, sizes, axis=1)
        q = self._rotate(f"layers.{layer}.q_norm", q, a.heads, self.query_rope)
        k = self._rotate(f"layers.{layer}.k_norm", k, a.kv_heads, self.key_rope)
        attended = self.attention(layer, q, k, v)
        g.named(attended, f"attended.{layer}", g.dtype, ["positions", sizes[0]])
        return self._project(layer, "out", attended, residual=x)

    def _feed_forward(self, layer: int, x: ir.Value) -> ir.Value:
        g = self.g
        both = self._project(layer, "gate_up", self._norm(f"layers.{layer}.mlp_norm", x))
        gate, up = g.split(both, [self.a.mlp, self.a.mlp], axis=1)
        inner = g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)
        return self._project(layer, "down", inner, residual=x)

    def _rotate(self, norm: str, x: ir.Value, heads: int, tables: Sequence[ir.Value]) -> ir.Value:
        """To `RotaryEmbedding`, each position is a sequence of length 1."""
        g, size = self.g, self.a.head_dim
        x = g.reshape(x, -1, heads, 1, size)
        if norm + ".weight" in g.tensors:
            x = self._norm(norm, x)
        return g.reshape(g.op("RotaryEmbedding", x, *tables, self.rope_positions), -1, heads * size)

    def _project(
        self, layer: int, module: str, x: ir.Value, residual: ir.Value | None = None
    ) -> ir.Value:
        """The residual and the bias are folded into the product."""
        g, name, addend = self.g, f"layers.{layer}.{module}", residual
        if name + ".bias" in g.tensors:
            bias = g.weight(name + ".bias")
            addend = bias if residual is None else g.op("Add", residual, bias)
        y = self.linear(name + ".weight", self.a.projections[module], x, addend)
        if f"adapter.{name}.a" not in g.tensors:
            return y
        if self.gate is None:
            self.gate = g.op("Cast", self._flags("gate"), to=g.dtype)
        low = g.op("Mul", g.op("Gemm", x, g.weight(f"adapter.{name}.a"), transB=1), self.gate)
        return g.op("Gemm", low, g.weight(f"adapter.{name}.b"), y, transB=1)

    def _norm(self, name: str, x: ir.Value) -> ir.Value:
        return self.g.op("RMSNormalization", x, self.g.weight(name + ".weight"), epsilon=self.a.eps)

    def _flags(self, name: str) -> ir.Value:
        return self.g.reshape(self.g.input(name, _BOOL, ["positions"]), -1, 1)
