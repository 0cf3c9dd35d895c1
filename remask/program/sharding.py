"""Tensor parallelism: from a model's program to that of one rank.

As in Megatron, a rank computes some of a block's heads or MLP columns, multiplies them by its
columns of the block's last matrix, and the ranks' results are summed. No model file knows of it.
The ranks also divide the experts and the vocabulary. Each has the whole residual stream.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from remask.errors import ModelError
from remask.program import ops
from remask.program.caches import CacheLayout
from remask.program.ops import Op, Program, Slice, Value

_UNITS = (128, 32, 2)  # a quantiser's groups of inputs are cut only where that can't be avoided


def shard(program: Program, rank: int, ranks: int) -> Program:
    """Raises `ModelError` if the model can't be divided among that many ranks."""
    return program if ranks == 1 else _Sharder(program, rank, ranks).result()


class _Sharder:
    def __init__(self, program: Program, rank: int, ranks: int) -> None:
        self._program, self._rank, self._ranks = program, rank, ranks
        self._producers = {op.out: op for op in program.ops}
        self._ops: list[Op] = []
        self._slices: dict[str, Slice] = {}
        self._parts: list[Value] = []

    def result(self) -> Program:
        for op in self._program.ops:
            self._add_whole(op)
        # A whole value that only the parts' readers needed is never computed.
        needed, kept = set(self._program.outputs.values()), list[Op]()
        for op in reversed(self._ops):
            if op.out in needed:
                needed.update(op.inputs)
                kept.append(op)
        kept.reverse()
        caches = sorted({op.cache for op in kept if isinstance(op, ops.Attention | ops.Conv)})
        state = next((op.shape for op in kept if isinstance(op, ops.GatedDelta)), None)
        layout = CacheLayout.of(caches, keeps_all=self._keeps_all(caches))._replace(state=state)
        weights = {name: self._weight(name) for op in kept for name in self._weights_of(op)}
        return replace(
            self._program, ops=tuple(kept), weights=weights, layout=layout, slices=self._slices
        )

    def _add_whole(self, op: Op) -> None:
        """Add operators that leave all of `op.out` on every rank."""
        if isinstance(op, ops.Embed):
            rows = self._vocabulary(self._program.weights[op.table].shape[0])
            self._slices[op.table] = Slice(op.table, rows)
            self._ops.append(replace(op, first_row=self._rank * len(rows)))
        elif isinstance(op, ops.Experts):
            held = self._share(op.routing.count, "experts", may_differ=True)
            self._ops.append(ops.AllReduce(op.out, (self._add(op, op.out.width, held=held),)))
        elif isinstance(op, ops.Linear) and op.out.per_row:
            part = self._part(op.out, self._vocabulary(op.out.width), is_renamed=False)
            self._ops.append(ops.AllGather(op.out, (part,)))
        elif isinstance(op, ops.Linear) and not op.norm and (own := self._own(op.inputs[0])):
            x, name = self._part(op.inputs[0], np.array(own)), f"{op.name}.weight"
            self._slices[name] = Slice(name, columns=slice(own.start, own.stop))
            partial = self._add(op, op.out.width, inputs=(x,), bias=None if self._rank else op.bias)
            self._ops.append(ops.AllReduce(op.out, (partial, *op.inputs[1:])))
        else:
            self._ops.append(op)

    def _own(self, value: Value) -> range | None:
        """The columns that this rank should compute, if the value is worth dividing."""
        match op := self._producers.get(value):
            case ops.Attention(shape=shape) | ops.GatedDelta(shape=shape):
                heads, size = self._share(shape.heads, "heads"), value.width // shape.heads
                return range(heads.start * size, heads.stop * size)
            case ops.Conv():
                return self._share(value.width, "convolution channels")
            case ops.Linear(activation=str(), inputs=[_]):
                counts = ((unit, value.width // unit) for unit in _UNITS if not value.width % unit)
                even = (u for u, n in counts if not n % self._ranks or n >= 16 * self._ranks)
                unit = next(even, 1)
                own = self._share(value.width // unit, "MLP columns", may_differ=True)
                return range(own.start * unit, own.stop * unit)
            case ops.Gated() | ops.Pointwise(kind="mul"):
                return next(filter(None, map(self._own, op.inputs)), None)
            case ops.Norm(inputs=[x]) if op.size < value.width:
                return self._own(x)
        return None

    def _part(self, value: Value, columns: np.ndarray, is_renamed: bool = True) -> Value:
        """Add operators that compute only these columns of a value."""
        op, width = self._producers[value], len(columns)
        match op:
            case ops.Linear():
                rows = np.r_[columns, columns + value.width] if op.activation else columns
                name = f"{op.name}~{len(self._parts)}" if is_renamed else op.name
                self._slices[f"{name}.weight"] = Slice(f"{op.name}.weight", rows)
                bias = op.bias and self._rows(op.bias, rows, f"{name}.bias")
                return self._add(op, width, name=name, bias=bias)
            case ops.Columns(inputs=[x]):
                return self._part(x, columns + op.start)
            case ops.Attention():
                return self._attention(op)
            case ops.GatedDelta():
                return self._gated_delta(op)
        changes: dict[str, Any] = {"inputs": tuple(self._part(x, columns) for x in op.inputs)}
        if isinstance(op, ops.Conv):
            changes |= {
                "taps": self._rows(op.taps, columns),
                "cache": op.cache._replace(width=width),
            }
        return self._add(op, width, **changes)

    def _attention(self, op: ops.Attention) -> Value:
        s = op.shape
        heads, kv_heads = self._share(s.heads, "heads"), self._shared(s.kv_heads, "KV heads")
        own = np.array(heads)
        if not isinstance(op, ops.SharedAttention):
            own = np.r_[own, s.heads + np.add.outer([0, s.kv_heads], kv_heads).ravel()]
        return self._add(
            op,
            len(heads) * s.size,
            inputs=(self._part(op.inputs[0], _columns_of(own, s.size)),),
            shape=s._replace(heads=len(heads), kv_heads=len(kv_heads)),
            cache=op.cache._replace(width=len(kv_heads) * s.size),
            sinks=op.sinks and self._rows(op.sinks, np.array(heads)),
            first_kv_head=kv_heads.start,
        )

    def _gated_delta(self, op: ops.GatedDelta) -> Value:
        s = op.shape
        heads = np.array(self._share(s.heads, "recurrent heads"))
        keys = np.array(self._shared(s.key_heads, "recurrent key heads"))
        values = 2 * s.key_heads * s.key_size + _columns_of(heads, s.value_size)
        channels = np.r_[_columns_of(np.r_[keys, s.key_heads + keys], s.key_size), values]
        return self._add(
            op,
            len(values),
            inputs=tuple(map(self._part, op.inputs, (channels, np.r_[heads, s.heads + heads]))),
            shape=s._replace(key_heads=len(keys), heads=len(heads)),
            taps=self._rows(op.taps, channels),
            rates=self._rows(op.rates, heads),
            bias=self._rows(op.bias, heads),
        )

    def _share(self, count: int, what: str, may_differ: bool = False) -> range:
        if count < self._ranks or (count % self._ranks and not may_differ):
            raise ModelError(
                f"tensor_parallel_size is {self._ranks}, which doesn't divide the model's "
                f"{count} {what}"
            )
        return range(count * self._rank // self._ranks, count * (self._rank + 1) // self._ranks)

    def _shared(self, count: int, what: str) -> range:
        """With fewer of them than ranks, several ranks have a copy of the same one."""
        if self._ranks % count:
            return self._share(count, what)
        return range(first := self._rank * count // self._ranks, first + 1)

    def _vocabulary(self, count: int) -> np.ndarray:
        """All ranks have equally many rows, so the last may repeat one."""
        size = -(-count // self._ranks)
        return np.minimum(np.arange(size) + self._rank * size, count - 1)

    def _rows(self, weight: str, rows: np.ndarray, name: str = "") -> str:
        self._slices[name or weight] = Slice(weight, rows)
        return name or weight

    def _add(self, op: Op, width: int, **changes: Any) -> Value:
        out = replace(op.out, name=f"{op.out.name}~{len(self._parts)}", width=width)
        self._ops.append(replace(op, out=out, **changes))
        self._parts.append(out)
        return out

    def _keeps_all(self, caches: list[Any]) -> bool:
        """Whether the whole model's cache ignores the windows, as it does for some draft heads."""
        return any(each.window for each in caches) and not any(self._program.layout.windows)

    def _weights_of(self, op: Op) -> list[str]:
        matrices = op.matrices if isinstance(op, ops.Experts) else ()
        names = [f"{name}.{ending}" for name in matrices for ending in ("weight", "bias")]
        names += [f"{op.name}.weight"] if isinstance(op, ops.Linear) else []
        names += (each for each in vars(op).values() if isinstance(each, str))
        return [name for name in names if name in self._slices or name in self._program.weights]

    def _weight(self, name: str) -> ops.Weight:
        source, *picks = self._slices.get(name, Slice(name))
        whole = self._program.weights[source]
        sizes = (len(np.arange(size)[pick]) for size, pick in zip(whole.shape, picks, strict=False))
        return whole._replace(shape=(*sizes, *whole.shape[2:]))


def _columns_of(heads: np.ndarray, size: int) -> np.ndarray:
    return (heads[:, None] * size + np.arange(size)).ravel()
