"""The forward pass as GPU kernels and cuBLAS products. On a CPU, the kernels' references run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from remask.runtimes.base import RuntimeLimits
from remask.runtimes.buffered import BufferedRuntime
from remask.runtimes.device import Device
from remask.runtimes.kernels.arguments import Activations, Form, StepInputs
from remask.runtimes.matrices import Matrix, Products
from remask.runtimes.network import dtype_of, to_tensor
from remask.runtimes.paged_attention import PagedAttention
from remask_export import Bundle


class TorchRuntime(BufferedRuntime):
    name = "torch"

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, device: Device, taps: Sequence[int] = ()
    ) -> None:
        a, dtype = bundle.architecture, dtype_of(bundle)
        super().__init__(bundle, limits, device, taps, logits_dtype=dtype)
        with device.active():
            stored = ((name, to_tensor(x).to(device.torch)) for name, x in bundle.weights())
            self.weights = {name: x if x.itemsize == 1 else x.to(dtype) for name, x in stored}
            names = [f"layers.{n}.{module}" for n in range(a.layers) for module in a.projections]
            self.matrices = {name: self._take_matrix(name) for name in names}
        self._head = self.weights.get("head.weight", self.weights["embedding.weight"])
        self._products = Products(self._kernels, dtype, limits.batch_invariant)
        self._attention = PagedAttention(a, self.weights, self._pool, self._kernels)
        self._has_adapter = any(matrix.adapter for matrix in self.matrices.values())

    def _forward(self, inputs: StepInputs, logits: Tensor) -> None:
        weights, at = self.weights, inputs.by_position
        residual, addend = weights["embedding.weight"].index_select(0, at.input_ids), None
        if (mask := weights.get("adapter.mask_embedding")) is not None:
            residual = torch.where(at.is_mask[:, None] != 0, mask, residual)
        gate = at.gate[:, None].to(self._dtype) if self._has_adapter else None
        for layer in range(self._architecture.layers):
            addend = self._layer(layer, residual, addend, inputs, gate)
        x = self._norm(residual, addend, "norm", Form.PLAIN).values
        self._tap(self._architecture.layers - 1, residual)
        assert x is not None
        self._products.plain(x.index_select(0, inputs.by_row.logit_indices), self._head, logits)

    def _layer(
        self,
        layer: int,
        residual: Tensor,
        addend: Tensor | None,
        inputs: StepInputs,
        gate: Tensor | None,
    ) -> Tensor:
        """Returns the MLP's output. The next norm adds it to `residual`, as this adds `addend`.

        QKV and gate/up can be sharded by rows, and the other two by columns. The kernels take
        their numbers of heads and their widths from the tensors.
        """
        a, name, project = self._architecture, f"layers.{layer}.", self._products.project
        qkv, out, gate_up, down = (self.matrices[name + module] for module in a.projections)
        x = self._norm(residual, addend, name + "attention_norm", qkv.form)
        self._tap(layer - 1, residual)
        attended = residual.new_empty(len(residual), out.weight.shape[1])
        self._attention(layer, project(qkv, x, gate), inputs, attended)
        addend = project(out, self._kernels.quantise(attended, out.form), gate)
        x = self._norm(residual, addend, name + "mlp_norm", gate_up.form)
        return project(down, self._kernels.swiglu(project(gate_up, x, gate), down.form), gate)

    def _norm(self, residual: Tensor, addend: Tensor | None, name: str, form: Form) -> Activations:
        gains = self.weights[name + ".weight"]
        return self._kernels.norm(residual, addend, gains, self._architecture.eps, form)

    def _take_matrix(self, name: str) -> Matrix:
        weights, lora = self.weights, f"adapter.{name}"
        adapter = (weights[lora + ".a"], weights[lora + ".b"]) if lora + ".a" in weights else None
        bias = weights.get(name + ".bias")
        if name + ".weight" in weights:
            return Matrix(weights[name + ".weight"], None, bias, adapter)
        codes, scales = (weights.pop(f"{name}.weight.{kind}") for kind in ("codes", "scales"))
        matrix = Matrix(codes, None, bias, adapter)
        return matrix.with_codes(codes, scales, self.device.has_fp8_products)
