"""Records the operators and the weights that a model's `forward` uses."""

from collections.abc import Container, Iterator, Sequence
from copy import copy
from typing import Any, Self

import numpy as np

from remask.program import ops
from remask.program.caches import Cache, CacheLayout, StateShape
from remask.program.ops import Activation, AttentionShape, Op, Program, Routing, Value, Weight
from remask.program.rope import Rope, RopeTable, paired_order

SHIFT = "shift"  # the taps of `Tracer.previous`, which no checkpoint has: 1 and then 0


class Tracer:
    """Each method adds an operator, and returns its output.

    A weight is named by its `module`, such as `qkv`. That is its key in the family's table of
    tensor names, unless `source` gives another, and a layer's tracer puts `layers.N.` before it.
    """

    def __init__(
        self,
        eps: float,
        positions: int,
        optional: Container[str] = (),
        adapter: Container[str] = (),
        norm_offset: float = 0,
    ) -> None:
        """`optional` has the weights that a checkpoint need not have but does, such as `qkv.bias`.
        `adapter` has the names of an adapter's weights. `norm_offset` is added to all gains."""
        self._eps, self._positions, self._norm_offset = eps, positions, norm_offset
        self._optional, self._adapter = optional, adapter
        self._prefix, self._source_prefix = "", ""
        self._numbers: tuple[int, ...] = ()
        self._ops: list[Op] = []
        self._inputs: list[Value] = []
        self._weights: dict[str, Weight] = {}
        self._ropes: dict[str, RopeTable] = {}
        self.layer_outputs: list[Value] = []
        self.selection: ops.Selection | None = None  # a draft head sets it

    def layers(self, count: int) -> Iterator[Self]:
        """A tracer for each layer. The last value that a layer makes is taken as its output."""
        for index in range(count):
            layer = self.scope(f"layers.{index}")
            layer._numbers = (index,)
            yield layer
            self.layer_outputs.append(self._ops[-1].out)

    def scope(self, name: str, source_prefix: str = "") -> Self:
        inner = copy(self)
        inner._prefix, inner._source_prefix = f"{self._prefix}{name}.", source_prefix
        return inner

    @property
    def index(self) -> int:
        """Of the layer that it traces."""
        return self._numbers[0]

    def input(self, name: str, width: int, is_fp32: bool = False) -> Value:
        self._inputs.append(value := Value(name, width, is_fp32=is_fp32))
        return value

    def embed(self, vocab: int, width: int, scale: float = 1, module: str = "embedding") -> Value:
        table, mask_row = self.weight(module, (vocab, width)), f"adapter.mask_{module}"
        has_masks = mask_row in self._adapter
        return self._add(ops.Embed, width, (), table, mask_row if has_masks else None, scale)

    def linear(
        self,
        module: str,
        x: Value,
        width: int,
        *,
        norm: str | None = None,
        activation: Activation | None = None,
        add: Value | None = None,
        is_exact: bool = False,
        **origin: Any,
    ) -> Value:
        """`norm` is from `gains`. `origin` has fields of `Weight`."""
        name, rows = self._prefix + module, width * (2 if activation else 1)
        self.weight(module, (rows, x.width), **origin)
        bias = self.optional(module, (rows,), ending="bias", **origin) if self._numbers else None
        fields = name, bias, norm, self._eps, activation, f"adapter.{name}.a" in self._adapter
        inputs, is_fp32 = (x, add) if add else (x,), is_exact or x.per_row
        return self._add(ops.Linear, width, inputs, *fields, is_exact, is_fp32=is_fp32)

    def norm(
        self, gains: str | None, x: Value, add: Value | None = None, scale: float = 1
    ) -> Value:
        """The norm of `x * scale`. Gains that are narrower than `x` norm each head by itself."""
        size = self._weights[gains].shape[0] if gains else x.width
        inputs, eps = (x, add) if add else (x,), self._eps / scale**2
        return self._add(ops.Norm, x.width, inputs, gains, eps, size)

    def attention(
        self,
        qkv: Value,
        shape: AttentionShape,
        rope: Rope,
        rope_name: str = "rope.",
        source: int | None = None,
    ) -> Value:
        """With a `source`, `qkv` has only queries, which attend to the KV cache of that layer."""
        tables = RopeTable.all_of(rope, shape.size, self._positions)
        self._ropes |= {rope_name + ending: table for ending, table in tables.items()}
        key_rope = f"{rope_name}0", f"{rope_name}1"
        query_rope = (f"{rope_name}q0", f"{rope_name}q1") if "q0" in tables else key_rope
        origin: dict[str, Any] = {
            "offset": self._norm_offset,
            "order": paired_order(rope, shape.size),
        }
        query_norm = key_norm = self.optional("q_norm", (shape.size,), **origin)
        kind: type[Op] = ops.SharedAttention
        if source is None:
            kind, source = ops.Attention, self.index
            key_norm = self.optional("k_norm", (shape.size,), **origin)
        cache = Cache(source, shape.kv_heads * shape.size, 2, shape.window)
        sinks = self.optional("sinks", (shape.heads,), is_fp32=True)
        fields = shape, cache, query_rope, key_rope, query_norm, key_norm, self._eps, sinks
        return self._add(kind, shape.heads * shape.size, (qkv,), *fields)

    def gated_delta(self, qkv: Value, gates: Value, shape: StateShape) -> Value:
        index = sum(isinstance(op, ops.GatedDelta) for op in self._ops)
        taps = self.weight("conv", (shape.channels, 1, shape.taps))
        decay = (self.weight(each, (shape.heads,), is_fp32=True) for each in ("rates", "rate_bias"))
        width = shape.heads * shape.value_size
        return self._add(ops.GatedDelta, width, (qkv, gates), shape, index, taps, *decay)

    def conv(self, module: str, x: Value, taps: int) -> Value:
        weight = self.weight(module, (x.width, 1, taps))
        return self._add(ops.Conv, x.width, (x,), weight, Cache(self.index, x.width, 1, taps))

    def previous(self, x: Value) -> Value:
        """`x` as it was at the slot before, which may be of an earlier pass."""
        taps = self.weight(SHIFT, (x.width, 1, 2))
        return self._add(ops.Conv, x.width, (x,), taps, Cache(-1, x.width, 1, 2))

    def block_conv(self, x: Value, dynamic: Value, base: str, side: int) -> Value:
        taps = self._weights[base].shape[1]
        return self._add(ops.BlockConv, x.width, (x, dynamic), base, side, taps)

    def experts(
        self,
        x: Value,
        logits: Value,
        routing: Routing,
        activation: Activation,
        gains: bool = False,
        biases: bool = False,
        order: np.ndarray | None = None,
    ) -> Value:
        """`order` is that of the rows of each expert's `gate_up`."""
        vector, width = (routing.count,), routing.width
        bias = self.optional("router_bias", vector, is_fp32=True)
        own_gains = self.weight("router_gains", vector, is_fp32=True) if gains else None
        for number in range(routing.count):
            expert = self.scope(f"experts.{number}", "expert_")
            expert._numbers += (number,)
            expert.weight("gate_up", (2 * width, x.width), order=order)
            expert.weight("down", (x.width, width))
            if biases:
                expert.weight("gate_up", (2 * width,), "bias", order=order)
                expert.weight("down", (x.width,), "bias")
        fields = f"{self._prefix}experts", routing, activation, bias, own_gains, biases
        return self._add(ops.Experts, x.width, (x, logits), *fields)

    def pointwise(
        self, kind: str, *inputs: Value, constant: float = 0, weight: str | None = None
    ) -> Value:
        x = inputs[0]
        is_fp32 = x.is_fp32 and x.per_row  # logits stay so, and an fp32 input is narrowed
        return self._add(ops.Pointwise, x.width, inputs, kind, constant, weight, is_fp32=is_fp32)

    def gated(self, x: Value, activation: str, gate: Value) -> Value:
        return self._add(ops.Gated, x.width, (x, gate), activation)

    def columns(self, x: Value, start: int, width: int) -> Value:
        return self._add(ops.Columns, width, (x,), start)

    def join(self, *parts: Value) -> Value:
        width, is_fp32 = sum(each.width for each in parts), parts[0].is_fp32
        return self._add(ops.Columns, width, parts, 0, is_fp32=is_fp32)

    def split(self, x: Value, parts: int) -> list[Value]:
        width = x.width // parts
        return [self.columns(x, part * width, width) for part in range(parts)]

    def logit_rows(self, x: Value) -> Value:
        return self._add(ops.LogitRows, x.width, (x,))

    def weight(
        self, module: str, shape: tuple[int, ...], ending: str = "weight", **origin: Any
    ) -> str:
        name = f"{self._prefix}{module}.{ending}"
        source = self._source_prefix + origin.pop("source", module)
        self._weights[name] = Weight(shape, source, self._numbers, **origin)
        return name

    def optional(
        self, module: str, shape: tuple[int, ...], ending: str = "weight", **origin: Any
    ) -> str | None:
        is_there = f"{module}.{ending}" in self._optional
        return self.weight(module, shape, ending, **origin) if is_there else None

    def gains(self, module: str, x: Value, factor: float = 1) -> str:
        """The weight of an RMSNorm of `x`. The exporter multiplies it by `factor`."""
        return self.weight(module, (x.width,), offset=self._norm_offset, factor=factor)

    def finish(
        self, logits: Value | None, taps: Sequence[int] = (), is_head: bool = False
    ) -> Program:
        """`taps` are the layers whose outputs a draft head reads, with -1 for the embedding."""
        outputs, streams = {ops.LOGITS: logits} if logits else {}, self.layer_outputs
        if taps:
            outputs[ops.FEATURES] = self.join(*([*streams, self._ops[0].out][n] for n in taps))
        caches = sorted({op.cache for op in self._ops if isinstance(op, ops.Attention | ops.Conv)})
        # A draft head's KV cache goes by the block table of the first group, and needs all of it.
        keeps_all = is_head or (bool(taps) and all(each.window for each in caches))
        state = next((op.shape for op in self._ops if isinstance(op, ops.GatedDelta)), None)
        layout = CacheLayout.of(caches, keeps_all)._replace(state=state)
        parts = tuple(self._ops), tuple(self._inputs), outputs, self._weights, self._ropes
        return Program(*parts, layout, self.selection)

    def _add(
        self,
        kind: type[Op],
        width: int,
        inputs: tuple[Value, ...],
        *fields: Any,
        is_fp32: bool = False,
    ) -> Value:
        name = f"{self._prefix}{kind.__name__.lower()}_{len(self._ops)}"
        per_row = kind is ops.LogitRows or any(each.per_row for each in inputs)
        self._ops.append(kind(Value(name, width, per_row, is_fp32), inputs, *fields))
        return self._ops[-1].out
