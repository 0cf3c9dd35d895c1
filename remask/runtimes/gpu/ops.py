"""The operators on our GPU kernels, and the `torch` runtime. On a CPU, their references run.

A program is bound once into a list of steps, which a CUDA graph captures. Three fusions cross
operators. An addition stays `Pending` until a norm reads it. A kernel writes FP8 if the only reader
of its output is an FP8 matrix. And the QKV product applies RoPE and writes the KV cache.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import proxy

import numpy as np
import torch
from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.bundle.loras import DRAFT_ADAPTER
from remask.program import ops
from remask.program.ops import Op, Program, Value
from remask.runtimes.autograd import ACTIVATIONS
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu.collectives import Group
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.runtime import GpuRuntime, OpenWeights
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels import arguments
from remask.runtimes.kernels.arguments import Activations, Epilogue, Form, Pending, StepInputs

_LARGEST_FUSED_HEAD = 128  # a larger head doesn't fit one program of the QKV product

Result = Tensor | Pending | Activations


@dataclass
class Pass:
    """One forward pass in progress."""

    inputs: StepInputs
    dtype: torch.dtype
    buffers: Mapping[Value, Tensor]  # of the values that have a fixed address
    values: dict[Value, Result] = field(default_factory=dict)  # those that are still to be read
    own_rope: tuple[Tensor, ...] = ()  # with M-RoPE: indices, cosines and sines, for all layers
    _unused_ranks: dict[int, Tensor] = field(default_factory=dict)

    def run(self, steps: Iterable["Step"]) -> None:
        for step in steps:
            step(self)

    def rows(self, value: Value) -> int:
        return len(self.inputs.by_row.is_live if value.per_row else self.inputs.by_position.slots)

    def memory_for(self, value: Value) -> Tensor:
        """The value's buffer, or a new tensor if it has none."""
        if value in self.buffers:
            return self.buffers[value][: self.rows(value)]
        return self.inputs.heap.new_empty(self.rows(value), value.width, dtype=self.dtype)

    def plain(self, value: Value) -> Tensor:
        if value not in self.values:  # an input of the program, or an output of a TensorRT engine
            return self.buffers[value][: self.rows(value)]
        if isinstance(result := self.values[value], Pending):
            result = self.values[value] = result.computed()
        return result.operand if isinstance(result, Activations) else result

    def pending(self, value: Value) -> Pending:
        result = self.values.get(value)
        return result if isinstance(result, Pending) else Pending(self.plain(value).contiguous())

    def plus(self, x: Tensor, value: Value) -> Pending:
        return Pending(x.contiguous(), self.plain(value).contiguous())

    def unused_ranks(self, owners: Tensor) -> Tensor:
        """[positions, rank], given the owner of each row of a matrix's low-rank a."""
        if id(owners) not in self._unused_ranks:
            at = self.inputs.by_position
            is_used = torch.where(
                owners == DRAFT_ADAPTER, at.gate[:, None] != 0, owners == at.loras[:, None]
            )
            self._unused_ranks[id(owners)] = ~is_used
        return self._unused_ranks[id(owners)]


Step = Callable[[Pass], None]
_Compute = Callable[[Pass], Result]


class Binder:
    """Loads an operator's weights, and makes the step that runs it. Bind them in their order."""

    def __init__(self, runtime: GpuRuntime, program: Program) -> None:
        self._runtime: GpuRuntime = proxy(runtime)  # a cycle would delay freeing its memory
        self._weights, self._places = runtime.weights, runtime.layout.places
        self._kernels, self._products = runtime.device.kernels(), runtime.products
        self._summed = partial(runtime.group.summed, batch_invariant=runtime.limits.batch_invariant)
        self._readers = defaultdict[Value, list[Op]](list)
        for op in program.ops:
            for value in op.inputs:
                self._readers[value].append(op)
        self._forms: dict[Value, Form] = {}  # that a value's only reader wants
        self._rotated: set[Value] = set()  # outputs of QKV products that apply RoPE themselves

    def bind(self, op: Op) -> Step:
        compute = getattr(self, op.method)(op)
        finished = [value for value in op.inputs if self._readers[value][-1] is op]

        def step(p: Pass) -> None:
            p.values[op.out] = compute(p)
            if op.out in p.buffers:
                buffer, result = p.memory_for(op.out), p.plain(op.out)
                if result.data_ptr() != buffer.data_ptr():
                    buffer.copy_(result)
            for value in finished:
                p.values.pop(value, None)

        return step

    def embed(self, op: ops.Embed) -> _Compute:
        table, mask_row = self._weights[op.table], self._weights.optional(op.mask_row)
        images = self._runtime.images if op.takes_images else None

        def compute(p: Pass) -> Tensor:
            ids = p.inputs.by_position.input_ids
            if op.first_row is None:
                x = table.index_select(0, ids)
            else:
                own = (ids := ids - op.first_row).clamp(0, len(table) - 1)
                x = self._summed(table.index_select(0, own).where((own == ids)[:, None], 0))
            if mask_row is not None:
                x = torch.where(p.inputs.by_position.is_mask[:, None] != 0, mask_row, x)
            x = x if op.scale == 1 else x * op.scale
            return images.put_into(x) if images else x

        return compute

    def linear(self, op: ops.Linear) -> _Compute:
        (source, *add), weights = op.inputs, self._weights
        gains, rope = weights.optional(op.norm), None
        matrix = weights.exact_matrix(op.name) if op.is_exact else weights.matrix(op.name)
        owners = weights.owners(op.name) if matrix.adapter else None
        if not op.norm and self._readers[source] == [op]:
            self._forms[source] = self._products.form_in_blocks(matrix)
        match self._readers[op.out]:
            case [ops.Attention(shape=shape) as reader] if shape.size <= _LARGEST_FUSED_HEAD:
                if not (add or op.activation or isinstance(reader, ops.SharedAttention)):
                    rope = self._rope(reader)
                    self._rotated.add(op.out)

        def compute(p: Pass) -> Result:
            x = p.values.get(source)
            if op.norm:
                x = self._normed(p, source, gains, op.eps, matrix.form)
            elif not isinstance(x, Activations) or x.codes is None:
                x = self._kernels.quantise(p.plain(source).contiguous(), matrix.form)
            epilogue, out = Epilogue(p.dtype, rope=rope(p) if rope else None), None
            if op.is_exact:
                x, epilogue = Activations(x.operand.float()), Epilogue(torch.float32)
            elif op.activation:
                form = Form.PLAIN if add else self._forms.get(op.out, Form.PLAIN)
                epilogue = Epilogue(p.dtype, activation=op.activation, form=form)
            elif op.out in p.buffers:
                out = p.memory_for(op.out)
            is_unused = None if owners is None else p.unused_ranks(owners)
            y = self._products.project(matrix, x, epilogue, is_unused, out)
            return p.plus(y.operand, add[0]) if add else y

        return compute

    def norm(self, op: ops.Norm) -> _Compute:
        (source, *add), gains = op.inputs, self._weights.optional(op.gains)

        def compute(p: Pass) -> Result:
            if op.size == source.width:
                y = self._normed(p, source, gains, op.eps, Form.PLAIN).operand
            else:
                by_head = Pending(p.plain(source).reshape(-1, op.size))
                y = self._kernels.norm(by_head, gains, op.eps, Form.PLAIN)[1].operand
                y = y.view(-1, source.width)
            return p.plus(y, add[0]) if add else y

        return compute

    def attention(self, op: ops.Attention) -> _Compute:
        shape, rope_of, group = op.shape, self._rope(op), self._places[op.cache].group
        sinks = self._weights.in_fp32(op.sinks) if op.sinks else None

        def compute(p: Pass) -> Result:
            qkv, rope = p.plain(op.inputs[0]), rope_of(p)
            if op.inputs[0] not in self._rotated:
                self._kernels.rope(qkv, rope)  # it overwrites the queries
            if not shape.heads:
                return qkv
            if form := self._forms.get(op.out):
                out = Activations.empty(qkv, op.out.width, form, shape.size)
            else:
                out = Activations(p.memory_for(op.out))
            inputs, arrivals = p.inputs.in_group(group), self._runtime.attention_arrivals
            at, window = inputs.by_position, shape.window
            if shape.is_causal:
                at = at._replace(visible_until=at.visible_until.minimum(at.positions + 1))
            if shape.skips_first:  # a window that starts at slot 1
                at, window = at._replace(window_ends=at.positions.clamp(max=1)), 1
            inputs = inputs._replace(by_position=at)
            self._kernels.attention(
                qkv, rope.cache, inputs, window, shape.scale, arrivals, out, sinks
            )
            return out

        return compute

    shared_attention = attention

    def gated_delta(self, op: ops.GatedDelta) -> _Compute:
        weights = self._weights[op.taps], *map(self._weights.in_fp32, (op.rates, op.bias))

        def compute(p: Pass) -> Tensor:
            (x, gates), out = (p.plain(v).contiguous() for v in op.inputs), p.memory_for(op.out)
            layer = arguments.DeltaLayer(
                *weights, *(pool[op.index] for pool in self._runtime.states)
            )
            self._kernels.delta(x, gates, layer, p.inputs, out)
            return out

        return compute

    def gated(self, op: ops.Gated) -> _Compute:
        (x, gate), activate = op.inputs, ACTIVATIONS[op.activation]
        return lambda p: p.plain(x) * activate(p.plain(gate)).to(p.dtype)

    def conv(self, op: ops.Conv) -> _Compute:
        taps, group = self._weights[op.taps], self._places[op.cache].group

        def compute(p: Pass) -> Tensor:
            x, out = p.plain(op.inputs[0]).contiguous(), p.memory_for(op.out)
            self._kernels.conv(
                x, taps, self._runtime.lanes(op.cache), p.inputs.in_group(group), out
            )
            return out

        return compute

    def block_conv(self, op: ops.BlockConv) -> _Compute:
        base = self._weights[op.base][op.side]

        def compute(p: Pass) -> Tensor:
            (x, dynamic), tables = map(p.plain, op.inputs), p.inputs.by_position.tables[:, None]
            group = x.shape[1] * op.taps // dynamic.shape[1]
            taps = base + dynamic.repeat_interleave(group, 1).unflatten(1, (op.taps, -1))
            total = taps[:, 0] * x
            for age in range(1, op.taps):  # a sequence's positions have one block table
                is_own = tables[age:] == tables[:-age]
                total[age:] += (taps[age:, age] * x[:-age]).where(is_own, 0)
            return total

        return compute

    def experts(self, op: ops.Experts) -> _Compute:
        bias, gains = (
            self._weights.in_fp32(name) if name else None for name in (op.bias, op.gains)
        )
        router = arguments.Router(op.routing, bias, gains)
        names = [[name for name in op.matrices if name.endswith(m)] for m in ("gate_up", "down")]
        matrices, biases = zip(*map(self._weights.stacked, names), strict=True)

        def compute(p: Pass) -> Tensor:
            (x, logits), out = map(p.plain, op.inputs), p.memory_for(op.out)
            ids, shares = self._kernels.route(logits, router, p.inputs.by_position.slots)
            if held := op.held:  # another rank's expert counts as padding
                ids = (ids - held.start).where((ids >= held.start) & (ids < held.stop), len(held))
            self._kernels.experts(
                x.contiguous(), (ids, shares), matrices, op.activation, out, biases
            )
            return out

        return compute

    def pointwise(self, op: ops.Pointwise) -> _Compute:
        gains = self._weights.optional(op.weight)

        def compute(p: Pass) -> Result:
            x, y = p.plain(op.inputs[0]), op.inputs[-1]
            match op.kind:
                case "add":
                    return p.plus(x, y)
                case "mul":
                    return x * p.plain(y)
                case "scale":
                    return x.to(p.dtype) * op.constant
                case "softcap":
                    out = torch.div(x, op.constant, out=p.memory_for(op.out))
                    return out.tanh_().mul_(op.constant)
                case "select":
                    return torch.where(p.inputs.by_position.gate[:, None] != 0, x, p.plain(y))
                case "gate_gains":
                    assert gains is not None
                    return x * gains.index_select(0, p.inputs.by_position.gate)[:, None]

        return compute

    def columns(self, op: ops.Columns) -> _Compute:
        def compute(p: Pass) -> Tensor:
            first, *more = map(p.plain, op.inputs)
            joined = torch.cat([first, *more], 1) if more else first
            return joined[:, op.start : op.start + op.out.width]

        return compute

    def logit_rows(self, op: ops.LogitRows) -> _Compute:
        return lambda p: p.pending(op.inputs[0])._replace(rows=p.inputs.by_row.logit_indices)

    def all_reduce(self, op: ops.AllReduce) -> _Compute:
        def compute(p: Pass) -> Result:
            total = self._summed(p.plain(op.inputs[0]))
            return p.plus(total, op.inputs[1]) if op.inputs[1:] else total

        return compute

    def all_gather(self, op: ops.AllGather) -> _Compute:
        def compute(p: Pass) -> Tensor:
            parts = self._runtime.group.gathered(p.plain(op.inputs[0]))
            return parts.transpose(0, 1).flatten(1)[:, : op.out.width]

        return compute

    def _normed(
        self, p: Pass, value: Value, gains: Tensor | None, eps: float, form: Form
    ) -> Activations:
        p.values[value], normed = self._kernels.norm(p.pending(value), gains, eps, form)
        return normed

    def _rope(self, op: ops.Attention) -> Callable[[Pass], arguments.Rope]:
        weights, runtime, group = self._weights, self._runtime, self._places[op.cache].group
        own = arguments.RopeWeights(
            (weights[op.query_rope[0]], weights[op.query_rope[1]]),
            (weights[op.key_rope[0]], weights[op.key_rope[1]]),
            weights.optional(op.query_norm),
            weights.optional(op.key_norm),
            op.eps,
            op.shape.value_norm,
        )
        writes = not isinstance(op, ops.SharedAttention)
        axes = runtime.device.upload(np.array(op.rope_axes)) if op.rope_axes else None

        def rope(p: Pass) -> arguments.Rope:
            at, tables = p.inputs.in_group(group).by_position, own
            if axes is not None and runtime.images:
                # For M-RoPE, the kernels read tables with a row for each position of this pass.
                if not p.own_rope:
                    rows = runtime.images.rope_rows(at.positions, axes)
                    places = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
                    p.own_rope = places, *(each.gather(0, rows) for each in own.key_tables)
                places, cosines, sines = p.own_rope
                at = at._replace(positions=places)
                tables = own._replace(query_tables=(cosines, sines), key_tables=(cosines, sines))
            return arguments.Rope(tables, runtime.kv_cache(op), at, writes)

        return rope


class TorchRuntime(GpuRuntime):
    name = "torch"
    has_fp32_logits = False

    def __init__(
        self,
        bundle: Bundle,
        limits: RuntimeLimits,
        device: Device,
        taps: Sequence[int] = (),
        weights: OpenWeights = DeviceWeights,
        group: Group | None = None,
    ) -> None:
        super().__init__(bundle, limits, device, taps, weights, group)
        by_name = {ops.LOGITS: self._logits, ops.FEATURES: self._features}
        self._buffers = {value: by_name[name] for name, value in self.program.outputs.items()}
        self._buffers |= dict.fromkeys(self.program.inputs, self._conditioning)
        self._context = bundle.context_program()
        with device.active():
            self.steps = self._bind(self.program)
            self._context_steps = self._bind(self._context) if self._context else []
        self.group.connect()

    def join_steps_of(self, target: GpuRuntime) -> None:
        """For a draft head: from now on, each step of `target` also writes this one's KV cache."""
        target.after_pass = self._write_context

    def _write_context(self, inputs: StepInputs, features: Tensor) -> None:
        assert self._context
        Pass(inputs, self._dtype, {self._context.inputs[0]: features}).run(self._context_steps)

    def _bind(self, program: Program) -> list[Step]:
        return list(map(Binder(self, program).bind, program.ops))

    def _forward(self, inputs: StepInputs) -> None:
        Pass(inputs, self._dtype, self._buffers).run(self.steps)
