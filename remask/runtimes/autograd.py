"""The denoiser in plain PyTorch, over padded sequences and with gradients."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.models.transitional import rope_weights
from remask_export.checkpoint.checkpoint import Checkpoint

# Takes a layer's index and its new keys and values; returns all that the layer attends to.
Memory = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
# Takes a layer's index and the residual stream after it.
AfterLayer = Callable[[int, Tensor], None]
AdapterWeights = Mapping[str, Tensor]

DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,
}


class Network:
    def __init__(
        self,
        architecture: Architecture,
        arrays: Iterable[tuple[str, np.ndarray]],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """`arrays` go by the graph's names."""
        self.architecture, self.device, self.dtype = architecture, device, dtype
        self.weights = weights = load_weights(arrays, device, dtype)
        self.adapter = {
            name.removeprefix("adapter."): weight
            for name, weight in weights.items()
            if name.startswith("adapter.")
        }
        # Sees each matrix's name, its input and its output.
        self.observe: Callable[[str, Tensor, Tensor], None] | None = None

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
    ) -> Self:
        stored = ((name, checkpoint.weights.read(name)) for name in checkpoint.weights.shapes)
        rope = rope_weights(checkpoint.architecture).items()
        return cls(checkpoint.architecture, chain(stored, rope), device, dtype)

    @classmethod
    def from_bundle(cls, bundle: Bundle, device: torch.device) -> Self:
        """Of a bundle that is not quantised."""
        return cls(
            bundle.architecture,
            ((n, x.copy()) for n, x in bundle.tensors()),
            device,
            dtype_of(bundle),
        )

    def embed(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.weights["embedding.weight"])

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.weights.get("head.weight", self.weights["embedding.weight"])
        return functional.linear(self._norm(hidden, "norm"), head).float()

    def run(
        self,
        x: Tensor,  # [batch, new, hidden]
        positions: Tensor,  # [batch, new]
        visible: Tensor,  # [batch, new, attended], boolean
        memory: Memory,
        adapter: AdapterWeights | None = None,
        gate: Tensor | None = None,  # [batch, new, 1]: where the adapter acts, if not everywhere
        after_layer: AfterLayer | None = None,
        layers: Iterable[int] | None = None,  # None for all
    ) -> Tensor:
        """Padded sequences under a dense mask. Sliding windows are not applied."""
        heads, hidden = RotaryHeads(self.architecture, self.weights, positions), ~visible
        project = partial(self._project, adapter=adapter or {}, gate=gate)
        for index in range(self.architecture.layers) if layers is None else layers:
            layer = f"layers.{index}."
            qkv = project(self._norm(x, layer + "attention_norm"), layer + "qkv")
            q, k, v = heads(index, qkv)
            attended = attend(q, *memory(index, k.transpose(1, 2), v.transpose(1, 2)), hidden)
            x = x + project(attended, layer + "out")
            opening, up = project(self._norm(x, layer + "mlp_norm"), layer + "gate_up").chunk(2, -1)
            x = x + project(functional.silu(opening) * up, layer + "down")
            if after_layer:
                after_layer(index, x)
        return x

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return _rms_norm(x, self.weights[name + ".weight"], self.architecture.eps)

    def _project(
        self, x: Tensor, name: str, adapter: AdapterWeights, gate: Tensor | None
    ) -> Tensor:
        y = functional.linear(x, self.weights[name + ".weight"], self.weights.get(name + ".bias"))
        if self.observe:
            self.observe(name, x, y)
        if name + ".a" not in adapter:
            return y
        low = functional.linear(x, adapter[name + ".a"].to(x.dtype))
        low = low if gate is None else low * gate
        return y + functional.linear(low, adapter[name + ".b"].to(x.dtype))


class RotaryHeads:
    """Splits a QKV projection into heads, and applies the QK norms and rope."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, Tensor], positions: Tensor
    ) -> None:
        self._a, self._weights = architecture, weights
        self._rotate_q = self._rotate_k = rotation(weights, "rope.", positions)
        if "rope.q0" in weights:
            self._rotate_q = rotation(weights, "rope.q", positions)

    def __call__(self, layer: int, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each result is [..., heads, head_dim]."""
        a = self._a
        q, k, v = qkv.unflatten(-1, (-1, a.head_dim)).split([a.heads, a.kv_heads, a.kv_heads], -2)
        if f"layers.{layer}.q_norm.weight" in self._weights:
            q = _rms_norm(q, self._weights[f"layers.{layer}.q_norm.weight"], a.eps)
        return self._rotate_q(q), self.keys(layer, k), v

    def keys(self, layer: int, k: Tensor) -> Tensor:
        """The norm and rope of keys that are split into heads already."""
        if (gains := self._weights.get(f"layers.{layer}.k_norm.weight")) is not None:
            k = _rms_norm(k, gains, self._a.eps)
        return self._rotate_k(k)


def rotation(
    weights: Mapping[str, Tensor], table: str, positions: Tensor
) -> Callable[[Tensor], Tensor]:
    """Rope for [..., positions, heads, head_dim]."""
    cos, sin = (weights[f"{table}{index}"][positions].unsqueeze(-2) for index in (0, 1))
    cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    return lambda x: x * cos + x.roll(x.shape[-1] // 2, -1) * sin


def attend(
    q: Tensor,  # [batch, new, heads, head_dim]
    k: Tensor,  # [batch, kv_heads, keys, head_dim]
    v: Tensor,
    hidden: Tensor,  # [batch, new, keys], boolean
) -> Tensor:
    """Return [batch, new, heads * head_dim]."""
    (batch, new, heads, size), (_, kv_heads, keys, _) = q.shape, k.shape
    # Query heads that share keys are folded into the query axis, so no key is repeated.
    q = q.transpose(1, 2).reshape(batch, kv_heads, -1, size)
    bias = q.new_zeros(batch, heads // kv_heads, new, keys)
    bias = bias.masked_fill_(hidden[:, None], torch.finfo(q.dtype).min / 2).view(batch, 1, -1, keys)
    if q.is_cuda:
        mixed = functional.scaled_dot_product_attention(q, k, v, bias)
    else:  # plain products take half the time of the fused kernel at these lengths
        mixed = ((q * size**-0.5) @ k.transpose(-1, -2) + bias).softmax(-1) @ v
    return mixed.reshape(batch, heads, new, size).transpose(1, 2).flatten(2)


def dtype_of(bundle: Bundle) -> torch.dtype:
    """That of its activations."""
    if bundle.recipe.precision not in DTYPES:
        raise ModelError(f"{bundle.recipe.precision} runs only on a CPU, on native or onnxruntime")
    return DTYPES[bundle.recipe.precision]


def load_weights(
    arrays: Iterable[tuple[str, np.ndarray]], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    return {name: to_tensor(array).to(device).to(dtype) for name, array in arrays}


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, eps)


def to_tensor(array: np.ndarray) -> Tensor:
    """By its bytes, since PyTorch doesn't know NumPy's bf16 and FP8."""
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).view(array.shape)
