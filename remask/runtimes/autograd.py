"""The training backend: the operators in plain PyTorch, over padded rows and with gradients."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from remask.bundle.bundle import Bundle
from remask.bundle.precisions import PRECISIONS
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.program import ops
from remask.program.ops import Program, Value

# Stands in for the KV cache. It takes a layer's index and its new keys and values, each
# [batch, kv_heads, new, head_dim], and returns all the keys and values that the layer attends to.
Memory = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


@dataclass(frozen=True)
class PaddedBatch:
    ids: Tensor  # [batch, new]
    positions: Tensor  # [batch, new]
    visible: Tensor  # [batch, new, keys], boolean. A layer's sliding window narrows it further
    key_positions: Tensor  # [batch, keys]
    memory: Memory = lambda layer, keys, values: (keys, values)
    logit_rows: Any = ...  # an index into [batch, new]
    adapter: Mapping[str, Tensor] = field(default_factory=dict)  # by an adapter file's names
    # [batch, new, 1], boolean. If given, these take the mask embedding, and only they the adapter.
    is_mask: Tensor | None = None
    # Called with the name, the input and the output of each matrix product.
    observe: Callable[[str, Tensor, Tensor], None] | None = None

    @classmethod
    def causal(cls, ids: Tensor, **others: Any) -> Self:
        """One text, in which each token sees those before it."""
        at = torch.arange(len(ids), device=ids.device)
        return cls(ids[None], at[None], (at <= at[:, None])[None], at[None], **others)


@dataclass
class Network:
    architecture: Architecture
    weights: dict[str, Tensor]  # by a bundle's names, rope tables included
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def load(
        cls,
        architecture: Architecture,
        read: Callable[[str], np.ndarray] | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> Self:
        """`read` gives a weight by its name. Without it, only the rope tables are loaded."""
        program, weights = architecture.program, {}
        for name, table in program.ropes.items():
            weights[name] = to_tensor(table.rows()).to(device, dtype)
        if read:
            weights |= {name: to_tensor(read(name)).to(device, dtype) for name in program.weights}
        return cls(architecture, weights, device, dtype)

    def logits(self, batch: PaddedBatch) -> Tensor:
        program = self.architecture.program
        return self.compute(program, [program.outputs[ops.LOGITS]], batch, {})[0]

    def compute(
        self,
        program: Program,
        wanted: Sequence[Value],
        batch: PaddedBatch,
        given: Mapping[Value, Tensor],
    ) -> list[Tensor]:
        """Run only the operators that lead from the batch and the `given` values to `wanted`."""
        needed, steps = set(wanted), []
        for op in reversed(program.ops):
            if op.out in needed and op.out not in given:
                steps.append((op, set(op.inputs) - needed))
                needed.update(op.inputs)
        values, forward = dict(given), Operators(self.weights, batch)
        for op, last_used in reversed(steps):
            values[op.out] = getattr(forward, op.method)(op, *(values[x] for x in op.inputs))
            for each in last_used:
                del values[each]
        return [values[each] for each in wanted]


class Operators:
    """A method for each operator. Values are [batch, new, width]."""

    def __init__(self, weights: Mapping[str, Tensor], batch: PaddedBatch) -> None:
        self._weights, self._batch = weights, batch
        self._angles: dict[tuple[str, str], tuple[Tensor, Tensor]] = {}

    def embed(self, op: ops.Embed) -> Tensor:
        batch = self._batch
        x = functional.embedding(batch.ids, self._weights[op.table])
        if batch.is_mask is not None:
            x = batch.adapter["mask_embedding"].to(x.dtype).where(batch.is_mask, x)
        return x * op.scale

    def linear(self, op: ops.Linear, x: Tensor, add: Tensor | None = None) -> Tensor:
        batch, bias = self._batch, self._weights[op.bias] if op.bias else None
        x = self._norm(x, op.norm, op.eps) if op.norm else x
        y = functional.linear(x, self._weights[f"{op.name}.weight"], bias)
        if batch.observe:
            batch.observe(op.name, x, y)
        if f"{op.name}.a" in batch.adapter:
            low = functional.linear(x, batch.adapter[f"{op.name}.a"].to(x.dtype))
            low = low if batch.is_mask is None else low * batch.is_mask
            y = y + functional.linear(low, batch.adapter[f"{op.name}.b"].to(x.dtype))
        if op.activation:
            gate, up = y.chunk(2, -1)
            y = up * ACTIVATIONS[op.activation](gate)
        y = y if add is None else add + y
        return y.float() if op.out.is_fp32 else y

    def norm(self, op: ops.Norm, x: Tensor, add: Tensor | None = None) -> Tensor:
        y = self._norm(x.unflatten(-1, (-1, op.size)), op.gains, op.eps).flatten(-2)
        return y if add is None else add + y

    def attention(self, op: ops.Attention, qkv: Tensor) -> Tensor:
        shape, batch = op.shape, self._batch
        heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        q, k, v = qkv.unflatten(-1, (-1, shape.size)).split(heads, -2)
        k = self._rotate(k, op.key_norm, op.eps, op.key_rope)
        v = self._norm(v, None, op.eps) if shape.value_norm else v
        k, v = batch.memory(op.cache.layer, k.transpose(1, 2), v.transpose(1, 2))
        if not shape.heads:
            return q.flatten(2)
        visible = batch.visible
        if shape.window:
            distances = batch.positions[:, :, None] - batch.key_positions[:, None]
            visible = visible & (distances < shape.window)
        q = self._rotate(q, op.query_norm, op.eps, op.query_rope)
        return _attend(q, k, v, visible, shape.scale)

    def pointwise(self, op: ops.Pointwise, x: Tensor, *y: Tensor) -> Tensor:
        match op.kind:
            case "add" | "mul":
                return getattr(torch, op.kind)(x, *y)
            case "scale":
                return x * op.constant
            case "softcap":
                return (x / op.constant).tanh() * op.constant
            case "gate_gains":
                is_mask, (usual, gated) = self._batch.is_mask, self._weights[str(op.weight)]
                return x * (usual if is_mask is None else gated.where(is_mask, usual))
        raise ModelError(f"the pointwise operator {op.kind} can't be trained")

    def columns(self, op: ops.Columns, *parts: Tensor) -> Tensor:
        joined = torch.cat(parts, -1) if parts[1:] else parts[0]
        return joined.narrow(-1, op.start, op.out.width)

    def logit_rows(self, op: ops.LogitRows, x: Tensor) -> Tensor:
        return x[self._batch.logit_rows]

    def _norm(self, x: Tensor, gains: str | None, eps: float) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._weights[gains] if gains else None, eps)

    def _rotate(self, x: Tensor, norm: str | None, eps: float, rope: tuple[str, str]) -> Tensor:
        """Apply the QK norm and rope to [batch, new, heads, head_dim]."""
        if rope not in self._angles:
            cos, sin = (self._weights[name][self._batch.positions].unsqueeze(-2) for name in rope)
            self._angles[rope] = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        cos, sin = self._angles[rope]
        x = self._norm(x, norm, eps) if norm else x
        return x * cos + x.roll(x.shape[-1] // 2, -1) * sin


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float) -> Tensor:
    """`q` is [batch, new, heads, head_dim], and `k` and `v` [batch, kv_heads, keys, head_dim]."""
    (batch, new, heads, size), (_, kv_heads, keys, _) = q.shape, k.shape
    # Query heads that share keys are folded into the query axis, so no key is repeated.
    q = q.transpose(1, 2).reshape(batch, kv_heads, -1, size)
    bias = q.new_zeros(batch, heads // kv_heads, new, keys)
    bias.masked_fill_(~visible[:, None], torch.finfo(q.dtype).min / 2)
    bias = bias.view(batch, 1, -1, keys)
    if q.is_cuda:
        mixed = functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    else:  # plain products take half the time of the fused kernel at these lengths
        mixed = ((q * scale) @ k.transpose(-1, -2) + bias).softmax(-1) @ v
    return mixed.reshape(batch, heads, new, size).transpose(1, 2).flatten(2)


def dtype_of(bundle: Bundle) -> torch.dtype:
    """The PyTorch type of a bundle's activations."""
    if (precision := PRECISIONS[bundle.recipe.precision]).bits:
        raise ModelError(f"{bundle.recipe.precision} runs only on a CPU, on native or onnxruntime")
    return getattr(torch, precision.dtype.numpy().name)


def to_tensor(array: np.ndarray) -> Tensor:
    """Convert through bytes, because PyTorch can't read NumPy's bf16 and FP8 types."""
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).view(array.shape)
