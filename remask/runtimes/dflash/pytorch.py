"""A DFlash head on the `torch` runtime, for a target on `torch` or TensorRT."""

from torch import Tensor

from remask.models.transitional import CONTEXT_KV, CONTEXT_NORM, FC
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.gpu.runtime import GpuRuntime
from remask.runtimes.kernels.arguments import Form, StepInputs


class TorchHead(TorchRuntime):
    def join_steps_of(self, target: GpuRuntime) -> None:
        target.after_pass = self._write_context

    def _write_context(self, inputs: StepInputs, features: Tensor) -> None:
        """One product gives the keys and values of all layers."""
        a, weights, product = self._architecture, self.weights, self._products.plain
        joined = product(features, weights[FC])
        context = self._kernels.norm(joined, None, weights[CONTEXT_NORM], a.eps, Form.PLAIN).values
        assert context is not None
        for layer, new in enumerate(product(context, weights[CONTEXT_KV]).chunk(a.layers, 1)):
            self._kernels.rope(new, self._attention.rope(layer, inputs))
