"""The two ways in which the FP8 gate runs a bf16 bundle. Neither holds all of it in bf16."""

from collections.abc import Container, Iterator, Sequence

from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.forward import ForwardBatch
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.gpu.products import Matrix
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels.arguments import StepInputs


class RoundedWeights(DeviceWeights):
    """Rounds the layers' matrices to FP8 as they are loaded, but for those `in_bf16`."""

    def __init__(self, bundle: Bundle, device: Device, in_bf16: Container[str]) -> None:
        super().__init__(bundle, device)
        self.keeps_four_bits = False
        self._in_fp8 = {name for name in bundle.architecture.layer_matrices if name not in in_bf16}

    def matrix(self, name: str) -> Matrix:
        matrix = super().matrix(name)
        return matrix.quantised(self._device.has_fp8_products) if name in self._in_fp8 else matrix


class LayerwiseRuntime(TorchRuntime):
    """Holds one layer at a time, and takes all batches through it before it loads the next.

    So the weights are read only once. A layer's KV cache sees the batches in their usual order.
    """

    def replay(self, batches: Sequence[ForwardBatch]) -> Iterator[Tensor]:
        """Each batch's logits, as `run` gives them on a whole model."""
        self._paused: dict[int, Iterator[None]] = {}
        self._is_at_head = False
        for layer in range(self._architecture.layers):
            with self.device.active():
                self._load_layers([layer])
            for index, batch in enumerate(batches):
                self._index = index
                self.run(batch)
        self._is_at_head = True
        for index, batch in enumerate(batches):
            self._index = index
            yield self.run(batch)

    def _load_layers(self, layers: Sequence[int]) -> None:
        super()._load_layers(layers[:1])

    def _step(self, inputs: StepInputs) -> None:
        """Until the last layer is done, there is nothing to sample."""
        if self._is_at_head:
            super()._step(inputs)
        else:
            self._forward(inputs, self._logits[: len(inputs.by_row.is_live)])

    def _forward(self, inputs: StepInputs, logits: Tensor) -> None:
        """A paused pass finds its inputs where it left them, since `run` uploads them again."""
        if self._index not in self._paused:
            self._paused[self._index] = self._forward_by_layer(inputs, logits)
        next(self._paused[self._index], None)
