"""Turns a program into the structures of ops.h, and plans its buffers and its prefetches."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from remask.program import ops
from remask.program.caches import PAGE_SIZE, Cache
from remask.program.ops import Program, Value
from remask.runtimes.native.library import address_of, ffi, load_library
from remask.runtimes.native.packed_weights import PackedWeights

Fields = dict[str, Any]  # of a C structure. Those that are left out are zero
_ROW_BY_ROW = ops.Linear, ops.Norm, ops.Experts, ops.Pointwise, ops.Gated, ops.Columns


class LoweredProgram:
    """`struct` is valid for as long as this object is."""

    def __init__(
        self,
        program: Program,
        weights: PackedWeights,
        pool: np.ndarray,
        states: Sequence[np.ndarray] = (),
    ) -> None:
        """`pool` is [pages, lanes, ...]. `states` has matrices and logs: [states, layers, ...]."""
        self.program = program = _with_early_logit_rows(program)
        self._weights, self._pool, self._states = weights, pool, states
        self._library, self._kept = load_library(), list[Any]()
        self.embeds = [op for op in program.ops if isinstance(op, ops.Embed)]
        # The caller has the buffers of these values, which follow the null buffer in this order.
        given = [*(op.out for op in self.embeds), *program.inputs, *program.outputs.values()]
        self._buffers, widths = _plan_buffers(program, given)
        pairs = [(op, each) for op in program.ops for each in getattr(self, op.method)(op)]
        self.origins, lowered = [op for op, _ in pairs], [each for _, each in pairs]
        _plan_prefetches(lowered)
        self._arrays = ffi().new("Op[]", lowered), ffi().new("int32_t[]", widths)
        counts = len(lowered), 1 + len(given), len(widths)
        self.struct = ffi().new("Program *", self._arrays + counts)

    def record_seconds(self) -> np.ndarray:
        """From now on, each pass adds its time for each of `origins` to this array."""
        self.struct.seconds = self._seconds = address_of(seconds := np.zeros(len(self.origins)))
        return seconds

    def record_inputs(self) -> dict[str, np.ndarray]:
        """From now on, each pass adds the squares of each matrix's inputs to these arrays."""
        products = [op if isinstance(op, ops.Linear) else None for op in self.origins]
        squares = {op: np.zeros(op.shape[1], np.float32) for op in products if op}
        self._squares = [address_of(squares[op]) if op else ffi().NULL for op in products]
        self.struct.input_squares = self._pointers = ffi().new("float *[]", self._squares)
        return {f"{op.name}.weight": each for op, each in squares.items()}

    def matrix_bytes(self, op: ops.Linear) -> int:
        _, panel_bytes, _, _, outputs, *_ = self._weights.matrices[f"{op.name}.weight"]
        return panel_bytes * outputs // (2 * self._library.lanes)

    def slot_bytes(self, op: ops.Attention) -> int:
        return 2 * self._pool.strides[1] // PAGE_SIZE

    def _op(self, kind: str, op: ops.Op, **own: Any) -> Fields:
        inputs = dict(zip("xy", (self._buffers[each] for each in op.inputs), strict=False))
        output = {"out": self._buffers[op.out], "width": op.out.width, "per_row": op.out.per_row}
        return {"kind": getattr(self._library, kind.upper())} | inputs | output | own

    def embed(self, op: ops.Embed) -> Iterator[Fields]:
        """The runtime gathers the rows itself, since the table is not packed."""
        yield from ()

    def linear(self, op: ops.Linear) -> Iterator[Fields]:
        vector = self._weights.vector
        linear = self._product(op.name, op.out.width, op.activation)
        linear |= {"norm": vector(op.norm), "bias": vector(op.bias), "eps": op.eps}
        linear |= self._weights.low_ranks(op)
        yield self._op("linear", op, linear=linear)

    def attention(self, op: ops.Attention) -> Iterator[Fields]:
        vector, shape = self._weights.vector, op.shape
        attention = {
            "cache": self._cache(op.cache),
            "q_cos": vector(op.query_rope[0]),
            "q_sin": vector(op.query_rope[1]),
            "k_cos": vector(op.key_rope[0]),
            "k_sin": vector(op.key_rope[1]),
            "q_norm": vector(op.query_norm),
            "k_norm": vector(op.key_norm),
            "sinks": vector(op.sinks),
            "heads": shape.heads,
            "kv_heads": shape.kv_heads,
            "size": shape.size,
            "value_norm": shape.value_norm,
            "is_shared": isinstance(op, ops.SharedAttention),
            "is_causal": shape.is_causal,
            "skips_first": shape.skips_first,
            "divisor": 1 / shape.scale,
            "eps": op.eps,
        }
        if op.rope_axes:
            self._kept.append(axes := ffi().new("uint8_t[]", op.rope_axes))
            attention["rope_axes"] = axes
        yield self._op("attention", op, attention=attention)

    shared_attention = attention

    def gated_delta(self, op: ops.GatedDelta) -> Iterator[Fields]:
        places = [address_of(each[0, op.index]) for each in self._states]
        steps = [each[0].size for each in self._states]
        vectors = map(self._weights.vector, (op.taps, op.rates, op.bias))
        yield self._op("gated_delta", op, delta=(*places, *steps, *vectors, *op.shape[1:]))

    def conv(self, op: ops.Conv) -> Iterator[Fields]:
        conv = {"cache": self._cache(op.cache), "taps": self._weights.vector(op.taps)}
        yield self._op("conv", op, conv=conv)

    def block_conv(self, op: ops.BlockConv) -> Iterator[Fields]:
        base = ffi().cast("float *", self._weights.vector(op.base))
        base += op.side * op.taps * op.out.width
        yield self._op("block_conv", op, block_conv=(base, op.taps, op.inputs[1].width // op.taps))

    def experts(self, op: ops.Experts) -> Iterator[Fields]:
        mlps, vector = [], self._weights.vector
        for number in range(op.routing.count):
            name = f"{op.name}.{number}"
            mlps.append(self._product(f"{name}.gate_up", op.routing.width, op.activation))
            mlps.append(self._product(f"{name}.down", op.out.width, None))
        if op.has_biases:
            for mlp, name in zip(mlps, op.matrices, strict=True):
                mlp["bias"] = vector(f"{name}.bias")
        self._kept.append(array := ffi().new("Linear[]", mlps))
        weights = {"mlps": array, "bias": vector(op.bias), "gains": vector(op.gains)}
        yield self._op("experts", op, experts=asdict(op.routing) | weights)

    def norm(self, op: ops.Norm) -> Iterator[Fields]:
        yield self._op("norm", op, pointwise=(self._weights.vector(op.gains), op.eps, op.size))

    def gated(self, op: ops.Gated) -> Iterator[Fields]:
        activation = getattr(self._library, op.activation.upper())
        yield self._op(
            "gated", op, pointwise={"size": op.inputs[1].width, "activation": activation}
        )

    def pointwise(self, op: ops.Pointwise) -> Iterator[Fields]:
        yield self._op(op.kind, op, pointwise=(self._weights.vector(op.weight), op.constant))

    def columns(self, op: ops.Columns) -> Iterator[Fields]:
        """One copy for each input that overlaps the output."""
        left = -op.start  # where the input begins, in the output's columns
        for each in op.inputs:
            start, end = max(left, 0), min(left + each.width, op.out.width)
            if start < end:
                columns = each.width, start - left, start, end - start
                yield self._op("columns", op, x=self._buffers[each], columns=columns)
            left += each.width

    def logit_rows(self, op: ops.LogitRows) -> Iterator[Fields]:
        yield self._op("logit_rows", op)

    def _product(self, name: str, width: int, activation: ops.Activation | None) -> Fields:
        return {
            "weights": self._weights.matrices[f"{name}.weight"],
            "activation": getattr(self._library, (activation or "no_activation").upper()),
            "width": width,
        }

    def _cache(self, cache: Cache) -> Fields:
        pool, place = self._pool, self.program.layout.places[cache]
        return {
            "data": address_of(pool[0, place.lanes.start]),
            "page_bytes": pool.strides[0],
            "lane_bytes": pool.strides[1],
            "kind": getattr(self._library, pool.dtype.name.replace("float", "fp").upper()),
            "group": place.group,
            "window": cache.window,
        }


def _with_early_logit_rows(program: Program) -> Program:
    """After the last layer's attention, only the positions whose logits are read go on."""
    steps = list(program.ops)
    end = next((n for n, op in enumerate(steps) if isinstance(op, ops.LogitRows)), 0)
    start = end
    while start and isinstance(steps[start - 1], _ROW_BY_ROW):
        if program.last_uses.get(steps[start - 1].out, 0) > end:  # a draft head reads it
            break
        start -= 1
    if start == end:
        return program
    moved, rows = list[ops.Op](), dict[Value, Value]()
    for op in steps[start:end]:
        for value in (each for each in op.inputs if each not in rows):
            rows[value] = replace(value, per_row=True)
            moved.append(ops.LogitRows(rows[value], (value,)))
        rows[op.out] = steps[end].out if op is steps[end - 1] else replace(op.out, per_row=True)
        moved.append(replace(op, out=rows[op.out], inputs=tuple(rows[x] for x in op.inputs)))
    return replace(program, ops=(*steps[:start], *moved, *steps[end + 1 :]))


def _plan_buffers(program: Program, given: Sequence[Value]) -> tuple[dict[Value, int], list[int]]:
    """Each value's buffer, and the widths of the temporary ones.

    A temporary buffer is used again once its value has been read for the last time. An operator
    that is the last to read its addend writes over it, so the residual stream stays in one buffer.
    """
    buffers, widths = {value: n for n, value in enumerate(given, 1)}, list[int]()
    free = defaultdict[int, list[int]](list)  # by width
    for index, op in enumerate(program.ops):
        dying = [each for each in op.inputs if program.last_uses[each] == index]
        if op.out not in buffers:
            addend = _addend_of(op)
            if addend and addend in dying and addend not in program.inputs:
                buffers[op.out] = buffers[addend]
            elif free[op.out.width]:
                buffers[op.out] = free[op.out.width].pop()
            else:
                widths.append(op.out.width)
                buffers[op.out] = len(given) + len(widths)
        for each in dict.fromkeys(dying):
            if len(given) < buffers[each] != buffers[op.out]:
                free[each.width].append(buffers[each])
    return buffers, widths


def _addend_of(op: ops.Op) -> Value | None:
    """None unless it is read for the addition alone."""
    adds = isinstance(op, ops.Linear | ops.Norm) and op.inputs[-1] is not op.inputs[0]
    return op.inputs[-1] if adds else None


def _plan_prefetches(lowered: Sequence[Fields]) -> None:
    """Each product fetches the start of the next one's weights, unless those are yet to be chosen
    by a router. Then, as at the end of the pass, it names itself."""
    following = None
    for index, op in reversed(list(enumerate(lowered))):
        if "linear" in op:
            op["prefetch"], following = following or index, index
        elif "experts" in op:
            following = None
