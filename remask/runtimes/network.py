"""The denoiser in PyTorch, for training, for serving, and as the reference for compiled engines."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from remask_export import Architecture, Bundle, Checkpoint, ModelError
from remask_export.graph import rope_weights
from remask_export.linear import FP8_MAX

# Takes a layer's index and its new keys and values; returns all that the layer attends to.
Memory = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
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
        """`arrays` go by the graph's names. FP8 is emulated: its rounding, but not its speed."""
        self.architecture, self.device, self.dtype = architecture, device, dtype
        weights = {name: _to_tensor(array).to(device).to(dtype) for name, array in arrays}
        for name in [name.removesuffix(".codes") for name in weights if name.endswith(".codes")]:
            weights[name] = weights.pop(f"{name}.codes") * weights.pop(f"{name}.scales")[:, None]
        self.weights = weights
        self.adapter = {
            name.removeprefix("adapter."): weight
            for name, weight in weights.items()
            if name.startswith("adapter.")
        }
        self.observe: Callable[[str, Tensor], None] | None = None  # sees each matrix's input

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
    ) -> Self:
        stored = ((name, checkpoint.weights.read(name)) for name in checkpoint.weights.shapes)
        rope = rope_weights(checkpoint.architecture).items()
        return cls(checkpoint.architecture, chain(stored, rope), device, dtype)

    @classmethod
    def from_bundle(cls, bundle: Bundle, device: torch.device) -> Self:
        if bundle.recipe.precision not in DTYPES:
            raise ModelError(f"{bundle.recipe.precision} runs only on ONNX Runtime, on a CPU")
        return cls(bundle.architecture, bundle.weights(), device, DTYPES[bundle.recipe.precision])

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
    ) -> Tensor:
        a = self.architecture
        group, (batch, new) = a.heads // a.kv_heads, positions.shape
        rotate_k = self._rotation("rope.", positions)
        rotate_q = self._rotation("rope.q", positions) if "rope.q0" in self.weights else rotate_k
        # Query heads that share keys are folded into the query axis, so no key is repeated.
        bias = (~visible).to(self.dtype) * (torch.finfo(self.dtype).min / 2)
        bias = bias.repeat(1, group, 1)[:, None]
        project = partial(self._project, adapter=adapter or {}, gate=gate)
        for index in range(a.layers):
            layer = f"layers.{index}."
            qkv = project(self._norm(x, layer + "attention_norm"), layer + "qkv")
            heads = qkv.view(batch, new, -1, a.head_dim).transpose(1, 2)
            q, k, v = heads.split([a.heads, a.kv_heads, a.kv_heads], 1)
            if layer + "q_norm.weight" in self.weights:
                q, k = self._norm(q, layer + "q_norm"), self._norm(k, layer + "k_norm")
            q = rotate_q(q).reshape(batch, a.kv_heads, group * new, a.head_dim)
            mixed = _attend(q, *memory(index, rotate_k(k), v), bias)
            mixed = mixed.reshape(batch, a.heads, new, a.head_dim).transpose(1, 2).flatten(2)
            x = x + project(mixed, layer + "out")
            opening, up = project(self._norm(x, layer + "mlp_norm"), layer + "gate_up").chunk(2, -1)
            x = x + project(functional.silu(opening) * up, layer + "down")
        return x

    def _rotation(self, table: str, positions: Tensor) -> Callable[[Tensor], Tensor]:
        cos, sin = (self.weights[f"{table}{index}"][positions][:, None] for index in (0, 1))
        cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        return lambda x: x * cos + x.roll(x.shape[-1] // 2, -1) * sin

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight = self.weights[name + ".weight"]
        return functional.rms_norm(x, weight.shape, weight, self.architecture.eps)

    def _project(
        self, x: Tensor, name: str, adapter: AdapterWeights, gate: Tensor | None
    ) -> Tensor:
        if self.observe:
            self.observe(name + ".weight", x)
        rounded = x
        if (scale := self.weights.get(name + ".weight.input_scale")) is not None:
            codes = (x.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
            rounded = codes.to(x.dtype) * scale
        y = functional.linear(
            rounded, self.weights[name + ".weight"], self.weights.get(name + ".bias")
        )
        if name + ".a" not in adapter:
            return y
        low = functional.linear(x, adapter[name + ".a"].to(x.dtype))
        low = low if gate is None else low * gate
        return y + functional.linear(low, adapter[name + ".b"].to(x.dtype))


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    if q.is_cuda:
        return functional.scaled_dot_product_attention(q, k, v, bias)
    # On a CPU, plain products take half the time of the fused kernel at these lengths.
    return ((q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2) + bias).softmax(-1) @ v


def _to_tensor(array: np.ndarray) -> Tensor:
    """By its bytes, since PyTorch doesn't know NumPy's bf16 and FP8."""
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, array.dtype.name)).view(array.shape)
