"""The denoiser in PyTorch: a frozen backbone, and the adapter that acts on masks."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from remask_export import Architecture, Checkpoint
from remask_export.adapter import adapter_shapes
from remask_export.rope import rope_tables

# Takes a layer's index and its new keys and values; returns all that the layer attends to.
Memory = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
AdapterWeights = Mapping[str, Tensor]


def best_device() -> tuple[torch.device, torch.dtype]:
    """bf16 is several times faster where the hardware has it, and far slower where not."""
    if torch.cuda.is_available():
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.device("cuda"), torch.bfloat16 if fast else torch.float32
    fast = torch.cpu._is_avx512_bf16_supported()
    return torch.device("cpu"), torch.bfloat16 if fast else torch.float32


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    if q.is_cuda:
        return functional.scaled_dot_product_attention(q, k, v, bias)
    # On a CPU, plain products take half the time of the fused kernel at these lengths.
    return ((q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2) + bias).softmax(-1) @ v


class Network:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.architecture: Architecture = checkpoint.architecture
        self.device, self.dtype = device, dtype
        self._weights = {
            name: torch.from_numpy(checkpoint.weights.read(name)).to(device, dtype)
            for name in checkpoint.weights.shapes
        }
        self._head = self._weights[checkpoint.weights.head]
        a = self.architecture
        cos, sin = map(torch.from_numpy, rope_tables(a.rope, a.head_dim, a.max_positions))
        self._cos = torch.cat([cos, cos], -1).to(device, dtype)
        self._sin = torch.cat([-sin, sin], -1).to(device, dtype)

    def new_adapter(self, rank: int) -> dict[str, Tensor]:
        """An adapter that changes nothing yet, with the average token as its mask."""
        generator = torch.Generator().manual_seed(0)
        adapter = {}
        for name, shape in adapter_shapes(self.architecture, rank).items():
            noise = torch.randn(shape, generator=generator) / (3 * shape[-1]) ** 0.5
            adapter[name] = (noise if name.endswith(".a") else torch.zeros(shape)).to(self.device)
        adapter["mask_embedding"] = self._weights["embedding.weight"].float().mean(0)
        return adapter

    def embed(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self._weights["embedding.weight"])

    def logits(self, hidden: Tensor) -> Tensor:
        return functional.linear(self._norm(hidden, "norm"), self._head).float()

    def run(
        self,
        x: Tensor,  # [batch, new, hidden]
        positions: Tensor,  # [batch, new]
        visible: Tensor,  # [batch, new, attended], boolean
        memory: Memory,
        adapter: AdapterWeights | None = None,
    ) -> Tensor:
        a = self.architecture
        group = a.heads // a.kv_heads
        batch, new = positions.shape
        cos, sin = self._cos[positions][:, None], self._sin[positions][:, None]
        # Query heads that share keys are folded into the query axis, so no key is repeated.
        bias = torch.where(visible, 0.0, -1e30).to(self.dtype).repeat(1, group, 1)[:, None]
        for index in range(a.layers):
            layer = f"layers.{index}."
            qkv = self._project(self._norm(x, layer + "attention_norm"), layer + "qkv", adapter)
            heads = qkv.view(batch, new, -1, a.head_dim).transpose(1, 2)
            q, k, v = heads.split([a.heads, a.kv_heads, a.kv_heads], 1)
            if layer + "q_norm.weight" in self._weights:
                q, k = self._norm(q, layer + "q_norm"), self._norm(k, layer + "k_norm")
            q, k = (t * cos + t.roll(a.head_dim // 2, -1) * sin for t in (q, k))
            k, v = memory(index, k, v)
            q = q.reshape(batch, a.kv_heads, group * new, a.head_dim)
            mixed = _attend(q, k, v, bias)
            mixed = mixed.reshape(batch, a.heads, new, a.head_dim).transpose(1, 2).flatten(2)
            x = x + self._project(mixed, layer + "out", adapter)
            both = self._project(self._norm(x, layer + "mlp_norm"), layer + "gate_up", adapter)
            gate, up = both.chunk(2, -1)
            x = x + self._project(functional.silu(gate) * up, layer + "down", adapter)
        return x

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight = self._weights[name + ".weight"]
        return functional.rms_norm(x, weight.shape, weight, self.architecture.eps)

    def _project(self, x: Tensor, name: str, adapter: AdapterWeights | None) -> Tensor:
        y = functional.linear(x, self._weights[name + ".weight"], self._weights.get(name + ".bias"))
        if adapter is None:
            return y
        a, b = adapter[name + ".a"].to(x.dtype), adapter[name + ".b"].to(x.dtype)
        return y + functional.linear(functional.linear(x, a), b)
