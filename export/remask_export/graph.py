"""The denoiser as an ONNX graph, which takes a ragged batch over a paged KV cache.

Its inputs have an entry for each position, apart from `logit_indices` and those that `attention.py`
adds for the cache and the tiles. Every precision but int8 and int4 uses only standard operators,
since TensorRT must compile it.
"""

from functools import cached_property

import numpy as np
import onnx_ir as ir

from remask_export.architecture import Architecture
from remask_export.attention import PAGE_SIZE as PAGE_SIZE
from remask_export.attention import PagedAttention
from remask_export.builder import Builder, TensorSource
from remask_export.expert_graph import mix, route
from remask_export.experts import Experts
from remask_export.linear import PRECISIONS, Linear
from remask_export.rope import query_gains, rope_tables

GRAPH_FILE = "denoiser.onnx"
WEIGHTS_FILE = "denoiser.weights"
SPARE_POSITIONS = 64  # past the end of the context, for masks and the rest of a block

_FLOAT, _INT, _BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL


def rope_weights(a: Architecture, rows: range | None = None) -> dict[str, np.ndarray]:
    """Cosines and sines. Where queries have a gain, it is folded into a pair of their own."""
    rows = rows or range(a.max_positions + SPARE_POSITIONS)
    tables = rope_tables(a.rope, a.head_dim, len(rows), rows.start)
    weights = {f"rope.{index}": table for index, table in enumerate(tables)}
    if (gains := query_gains(a.rope, len(rows), rows.start)) is not None:
        weights |= {f"rope.q{index}": table * gains for index, table in enumerate(tables)}
    if other := a.other_layers:
        tables = rope_tables(other["rope"], other["head_dim"], len(rows), rows.start)
        weights |= {f"rope.other.{index}": table for index, table in enumerate(tables)}
    return weights


def build_graph(architecture: Architecture, precision: str, tensors: TensorSource) -> ir.Model:
    """Biases, QK norms and an adapter are part of the graph if `tensors` has them."""
    builder = Builder(tensors, PRECISIONS[precision].dtype)
    _Denoiser(builder, architecture, precision).build()
    return builder.model()


class _Denoiser:
    """The graph can be cut at the values that each layer names.

    They are `residual.N`, `qkv.N` and `attended.N`, and around a layer's experts `middle.N`,
    `expert_input.N`, `router.N` and `routed.N`.
    """

    def __init__(self, g: Builder, architecture: Architecture, precision: str) -> None:
        self.g, self.a, self.linear = g, architecture, Linear(g, precision)
        self.ids = g.input("input_ids", _INT, ["positions"])
        self.rope_positions = g.reshape(g.input("positions", _INT, ["positions"]), -1, 1)
        self.logit_indices = g.input("logit_indices", _INT, ["logit_rows"])
        self.attention = PagedAttention(g, architecture, PRECISIONS[precision].cache_dtype)

    def build(self) -> None:
        g, a = self.g, self.a
        x = self._embed()
        for layer in range(a.layers):
            x = self._attend(layer, x)
            if a.experts and a.is_sparse(layer):
                x = self._sparse(layer, x, a.experts)
            else:
                x = self._dense(f"layers.{layer}", x)
        x = self._norm("norm", g.op("Gather", x, self.logit_indices))
        head = "embedding.weight" if a.tied else "head.weight"
        logits = self.linear(head, (a.vocab, a.hidden), x)
        if g.dtype != _FLOAT:
            logits = g.op("Cast", logits, to=_FLOAT)
        if a.logit_cap:
            cap = g.constant(np.array(a.logit_cap, np.float32))
            logits = g.op("Mul", g.op("Tanh", g.op("Div", logits, cap)), cap)
        g.output(logits, "logits", _FLOAT, ["logit_rows", a.vocab])

    def _embed(self) -> ir.Value:
        g, a = self.g, self.a
        x = g.widened(g.op("Gather", g.weight("embedding.weight"), self.ids), "embedding.weight")
        if "adapter.mask_embedding" in g.tensors:
            x = g.op("Where", self._flags("is_mask"), g.weight("adapter.mask_embedding"), x)
        if a.embedding_scale == 1:
            return x
        scale = g.constant(np.array(a.embedding_scale, g.dtype.numpy()))
        if not a.self_conditioning:
            return g.op("Mul", x, scale)
        earlier = g.op("Cast", g.input("conditioning", _FLOAT, ["positions", a.hidden]), to=g.dtype)
        x, earlier = (g.op("Mul", each, scale) for each in (x, earlier))
        both = self._mlp("conditioning", self._norm("conditioning.norm", earlier), x)
        return g.op("Where", self._gate, self._plain_norm(both, a.hidden), x)

    def _attend(self, layer: int, x: ir.Value) -> ir.Value:
        g, a, name = self.g, self.a, f"layers.{layer}"
        kv_heads, size, rope = a.heads_of(layer)
        sizes = [heads * size for heads in (a.heads, kv_heads, kv_heads)]
        self._name("residual", layer, x, a.hidden)
        qkv = self._project(f"{name}.qkv", self._norm(f"{name}.attention_norm", x))
        q, k, v = g.split(self._name("qkv", layer, qkv, sum(sizes)), sizes, axis=1)
        query_rope = f"{rope}q" if f"{rope}q0" in g.tensors else rope
        q = self._rotate(f"{name}.q_norm", q, a.heads, size, query_rope)
        k = self._rotate(f"{name}.k_norm", k, kv_heads, size, rope)
        if a.value_norm:
            v = g.reshape(self._plain_norm(g.reshape(v, -1, size), size), -1, sizes[2])
        attended = self._name("attended", layer, self.attention(layer, q, k, v), sizes[0])
        if f"{name}.attended_norm.weight" not in g.tensors:
            return self._project(f"{name}.out", attended, residual=x)
        out = self._project(f"{name}.out", attended)
        return g.op("Add", x, self._norm(f"{name}.attended_norm", out))

    def _dense(self, name: str, x: ir.Value) -> ir.Value:
        normed = self._norm(f"{name}.mlp_norm", x)
        if f"{name}.sum_norm.weight" not in self.g.tensors:
            return self._mlp(name, normed, x)
        return self.g.op("Add", x, self._norm(f"{name}.sum_norm", self._mlp(name, normed)))

    def _sparse(self, layer: int, x: ir.Value, experts: Experts) -> ir.Value:
        """Every norm but `mlp_norm` is DiffusionGemma's alone."""
        g, a, name = self.g, self.a, f"layers.{layer}"
        normed = self._norm(f"{name}.mlp_norm", self._name("middle", layer, x, a.hidden))
        for_router, for_experts = (
            self._optional_norm(f"{name}.{kind}_norm", x) or normed
            for kind in ("router", "experts")
        )
        operands = (
            g.op("Cast", each, to=_FLOAT)
            for each in (for_router, g.weight(f"{name}.router.weight"))
        )
        logits = g.op("Gemm", *operands, transB=1)
        g.named(logits, f"router.{layer}", _FLOAT, ["positions", experts.count])
        y = mix(
            g,
            experts,
            self._name("expert_input", layer, for_experts, a.hidden),
            route(g, experts, name, logits),
            lambda module, rows: self._project(f"{name}.{module}", rows),
            self._activate,
        )
        y = (
            self._optional_norm(f"{name}.routed_norm", self._name("routed", layer, y, a.hidden))
            or y
        )
        if experts.shared_width:
            shared = self._mlp(name, normed)
            y = g.op("Add", y, self._optional_norm(f"{name}.shared_norm", shared) or shared)
        x = g.op("Add", x, self._optional_norm(f"{name}.sum_norm", y) or y)
        if f"{name}.output_gains.weight" not in g.tensors:
            return x
        causal, denoising = g.split(g.weight(f"{name}.output_gains.weight"), [1, 1], axis=0)
        return g.op("Mul", x, g.op("Where", self._gate, denoising, causal))

    def _mlp(self, name: str, x: ir.Value, residual: ir.Value | None = None) -> ir.Value:
        both = self._project(f"{name}.gate_up", x)
        inner = self._activate(both, self._shape_of(f"{name}.down")[1])
        return self._project(f"{name}.down", inner, residual)

    def _activate(self, both: ir.Value, width: int) -> ir.Value:
        g = self.g
        gate, up = g.split(both, [width, width], axis=1)
        if self.a.gelu:
            return g.op("Mul", g.op("Gelu", gate, approximate="tanh"), up)
        return g.op("Mul", g.op("Mul", gate, g.op("Sigmoid", gate)), up)

    def _rotate(self, norm: str, x: ir.Value, heads: int, size: int, rope: str) -> ir.Value:
        """To `RotaryEmbedding`, each position is a sequence of length 1."""
        g = self.g
        x = g.reshape(x, -1, heads, 1, size)
        x = self._optional_norm(norm, x) or x
        tables = g.weight(f"{rope}0"), g.weight(f"{rope}1")
        return g.reshape(g.op("RotaryEmbedding", x, *tables, self.rope_positions), -1, heads * size)

    def _project(self, name: str, x: ir.Value, residual: ir.Value | None = None) -> ir.Value:
        """The residual and the bias are folded into the product."""
        g, addend = self.g, residual
        if name + ".bias" in g.tensors:
            bias = g.weight(name + ".bias")
            addend = bias if residual is None else g.op("Add", residual, bias)
        y = self.linear(name + ".weight", self._shape_of(name), x, addend)
        if f"adapter.{name}.a" not in g.tensors:
            return y
        low = g.op("Gemm", x, g.weight(f"adapter.{name}.a"), transB=1)
        low = g.op("Mul", low, self._gate_as_number)
        return g.op("Gemm", low, g.weight(f"adapter.{name}.b"), y, transB=1)

    def _shape_of(self, matrix: str) -> tuple[int, int]:
        a = self.a
        return a.layer_matrices.get(matrix) or a.mlp_matrices(a.mlp)[matrix.rpartition(".")[2]]

    def _norm(self, name: str, x: ir.Value) -> ir.Value:
        return self.g.op("RMSNormalization", x, self.g.weight(name + ".weight"), epsilon=self.a.eps)

    def _optional_norm(self, name: str, x: ir.Value) -> ir.Value | None:
        return self._norm(name, x) if name + ".weight" in self.g.tensors else None

    def _plain_norm(self, x: ir.Value, size: int) -> ir.Value:
        return self.g.op("RMSNormalization", x, self.g.ones(size), epsilon=self.a.eps)

    def _name(self, kind: str, layer: int, x: ir.Value, width: int) -> ir.Value:
        return self.g.named(x, f"{kind}.{layer}", self.g.dtype, ["positions", width])

    @cached_property
    def _gate(self) -> ir.Value:
        return self._flags("gate")

    @cached_property
    def _gate_as_number(self) -> ir.Value:
        return self.g.op("Cast", self._gate, to=self.g.dtype)

    def _flags(self, name: str) -> ir.Value:
        return self.g.reshape(self.g.input(name, _BOOL, ["positions"]), -1, 1)
