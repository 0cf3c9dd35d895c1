"""The forward pass as GPU kernels. On a CPU, the kernels' references run."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.runtimes.autograd import dtype_of
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.expert_layers import ExpertLayers
from remask.runtimes.gpu.products import COUNTERS, Products
from remask.runtimes.gpu.runtime import GpuRuntime
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels.arguments import Activations, Form, StepInputs


class TorchRuntime(GpuRuntime):
    """A block's output waits as an `addend`, which the next norm adds to the residual stream.

    QKV and gate/up can be sharded by rows, and the other two matrices by columns. The kernels take
    their numbers of heads and their widths from the tensors.
    """

    name = "torch"

    def __init__(
        self,
        bundle: Bundle,
        limits: RuntimeLimits,
        device: Device,
        taps: Sequence[int] = (),
        weights: DeviceWeights | None = None,
    ) -> None:
        a, dtype = bundle.architecture, dtype_of(bundle)
        super().__init__(bundle, limits, device, taps, logits_dtype=dtype, weights=weights)
        with device.active():
            arrivals = self._allocate([COUNTERS], torch.int32)
            self._products = Products(self._kernels, dtype, limits.batch_invariant, arrivals)
            weights = self.weights
            self._load_layers(range(a.layers))
            self._attention = self._paged_attention()
            self._routers = {
                layer: weights.optional(f"layers.{layer}.router.weight", torch.float32)
                for layer in range(a.layers)
            }
            self._embedding = weights["embedding.weight"]
            self.head = self._embedding if a.tied else weights.matrix("head").weight
        self._has_adapter = any(weights.has(f"adapter.{name}.a") for name in a.layer_matrices)

    def capture_graphs(self) -> int:
        self._products.timer = self.device.fastest  # each bucket runs once before it is captured
        return super().capture_graphs()

    def _load_layers(self, layers: Sequence[int]) -> None:
        """The FP8 gate loads one at a time."""
        a = self._architecture
        names = [f"layers.{n}.{module}" for n in layers for module in a.matrices(n)]
        names += ["conditioning.gate_up", "conditioning.down"] * a.self_conditioning
        self.matrices = {name: self.weights.matrix(name) for name in names}
        self.experts = ExpertLayers(a, self.weights, self._kernels, layers)

    def _forward(self, inputs: StepInputs, logits: Tensor) -> None:
        for _ in self._forward_by_layer(inputs, logits):
            pass

    def _forward_by_layer(self, inputs: StepInputs, logits: Tensor) -> Iterator[None]:
        """Pauses after each layer, so that the FP8 gate can load the next."""
        a, at = self._architecture, inputs.by_position
        has_gate = self._has_adapter or a.self_conditioning
        gate = at.gate[:, None].to(self._dtype) if has_gate else None
        residual, addend = self._embed(inputs, gate), None
        for layer in range(a.layers):
            addend = self._layer(layer, residual, addend, inputs, gate)
            yield
        x = self._normed(residual, "norm", addend)
        self._tap(a.layers - 1, residual)
        self._products.plain(x.index_select(0, inputs.by_row.logit_indices), self.head, logits)
        if a.logit_cap:
            logits.div_(a.logit_cap).tanh_().mul_(a.logit_cap)

    def _soft_embeddings(self, probabilities: Tensor) -> Tensor:
        return self._products.plain(probabilities, self._embedding.T)

    def _embed(self, inputs: StepInputs, gate: Tensor | None) -> Tensor:
        a, at = self._architecture, inputs.by_position
        x = self._embedding.index_select(0, at.input_ids)
        if (mask := self.weights.optional("adapter.mask_embedding")) is not None:
            x = torch.where(at.is_mask[:, None] != 0, mask, x)
        if not a.self_conditioning:
            return x if a.embedding_scale == 1 else x * a.embedding_scale
        assert gate is not None
        x, earlier = (
            each.to(x.dtype) * a.embedding_scale for each in (x, self._conditioning[: len(x)])
        )
        both = self._mlp("conditioning", "conditioning.norm", earlier, None, None)
        normed = self._kernels.norm(both, x, None, a.eps, Form.PLAIN).values
        assert normed is not None
        return torch.where(gate != 0, normed, x)

    def _layer(
        self,
        layer: int,
        residual: Tensor,
        addend: Tensor | None,
        inputs: StepInputs,
        gate: Tensor | None,
    ) -> Tensor | None:
        name, products = f"layers.{layer}", self._products
        qkv, out = self.matrices[f"{name}.qkv"], self.matrices[f"{name}.out"]
        x = self._norm(residual, addend, f"{name}.attention_norm", qkv.form)
        self._tap(layer - 1, residual)
        queries = products.rotated(qkv, x, gate, self._attention.rope(layer, inputs))
        heads, size = self._architecture.heads, self._architecture.heads_of(layer).size
        attended = Activations.empty(residual, heads * size, products.form_in_blocks(out), size)
        self._attention.attend(layer, queries, inputs, attended)
        addend = products.project(out, attended, gate)
        addend = self._optionally_normed(addend, f"{name}.attended_norm")
        if (router := self._routers[layer]) is None:
            y = self._mlp(name, f"{name}.mlp_norm", residual, addend, gate)
            return self._optionally_normed(y, f"{name}.sum_norm")

        for_router = for_experts = self._normed(residual, f"{name}.mlp_norm", addend)
        if self.weights.has(f"{name}.router_norm.weight"):
            for_router = self._normed(residual, f"{name}.router_norm")
            for_experts = self._normed(residual, f"{name}.experts_norm")
        y = torch.empty_like(residual)
        self.experts(
            layer, for_experts, self._products.plain(for_router.float(), router), inputs, y
        )
        y = self._optionally_normed(y, f"{name}.routed_norm")
        if f"{name}.down" in self.matrices:
            shared = self._mlp(name, f"{name}.mlp_norm", residual, None, gate)
            y += self._optionally_normed(shared, f"{name}.shared_norm")
        y = self._optionally_normed(y, f"{name}.sum_norm")
        if (gains := self.weights.optional(f"{name}.output_gains.weight")) is None:
            return y
        residual.add_(y).mul_(gains.index_select(0, inputs.by_position.gate)[:, None])
        return None

    def _mlp(
        self, name: str, norm: str, residual: Tensor, addend: Tensor | None, gate: Tensor | None
    ) -> Tensor:
        gate_up, down = self.matrices[f"{name}.gate_up"], self.matrices[f"{name}.down"]
        x, form = (
            self._norm(residual, addend, norm, gate_up.form),
            self._products.form_in_blocks(down),
        )
        inner = self._products.gated(gate_up, x, gate, self._architecture.gelu, form)
        return self._products.project(down, inner, gate)

    def _norm(self, residual: Tensor, addend: Tensor | None, name: str, form: Form) -> Activations:
        gains = self.weights[name + ".weight"]
        return self._kernels.norm(residual, addend, gains, self._architecture.eps, form)

    def _normed(self, x: Tensor, name: str, addend: Tensor | None = None) -> Tensor:
        values = self._norm(x, addend, name, Form.PLAIN).values
        assert values is not None
        return values

    def _optionally_normed(self, x: Tensor, name: str) -> Tensor:
        return self._normed(x, name) if self.weights.has(name + ".weight") else x
