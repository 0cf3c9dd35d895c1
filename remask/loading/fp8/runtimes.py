"""The ways in which the FP8 gates run a 16-bit bundle."""

from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.forward import ForwardBatch
from remask.program.ops import Attention, Program, Value
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.ops import Binder, Pass, Result, Step, TorchRuntime
from remask.runtimes.gpu.products import Matrix
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels.arguments import StepInputs


class RoundedWeights(DeviceWeights):
    """Rounds the layers' matrices to FP8 as they are loaded, but for those `in_bf16`."""

    def __init__(
        self, bundle: Bundle, device: Device, program: Program, in_bf16: Container[str]
    ) -> None:
        super().__init__(bundle, device, program)
        self.keeps_four_bits = False
        self._in_fp8 = {name for name in bundle.architecture.layer_matrices if name not in in_bf16}

    def matrix(self, name: str) -> Matrix:
        matrix = super().matrix(name)
        is_rounded = name.partition("~")[0] in self._in_fp8  # a rank's part has that after its name
        return matrix.quantised(self._device.has_fp8_products) if is_rounded else matrix


class LayerwiseRuntime(TorchRuntime):
    """Holds one layer at a time, and takes all batches through it before it loads the next.

    So the weights are read only once. A layer's KV cache sees the batches in their usual order.
    """

    def replay(self, batches: Sequence[ForwardBatch]) -> Iterator[Tensor]:
        """Each batch's logits, as `run` gives them on a whole model."""
        binder, paused = Binder(self, self.program), [dict[Value, Result]() for _ in batches]
        for _, layer in groupby(self.program.ops, lambda op: op.out.name.rpartition(".")[0]):
            ops = list(layer)
            self._is_last = ops[-1] is self.program.ops[-1]
            self.steps.clear()
            with self.device.active():
                self.steps += map(binder.bind, ops)
            for batch, self._values in zip(batches, paused, strict=True):
                logits = self.run(batch)
                if self._is_last:
                    yield logits

    def _bind(self, program: Program) -> list[Step]:
        return []

    def _step(self, inputs: StepInputs) -> None:
        """Until the last layer is done, there is nothing to sample."""
        if self._is_last:
            super()._step(inputs)
        else:
            self._forward(inputs)

    def _forward(self, inputs: StepInputs) -> None:
        Pass(inputs, self._dtype, self._buffers, self._values).run(self.steps)


class PeakRuntime(TorchRuntime):
    """Notes the largest keys and values as they are written: cache groups share the lanes."""

    @cached_property
    def peaks(self) -> Tensor:
        """In the layout of `cache_scales`."""
        return self._allocate(
            (self._architecture.layers, self._architecture.heads, 2), torch.float32
        )

    def _forward(self, inputs: StepInputs) -> None:
        super()._forward(inputs)
        for op in (op for op in self.program.ops if isinstance(op, Attention)):
            slots = inputs.in_group(self.layout.places[op.cache].group).by_position.slots
            new = [each[slots].abs().amax((0, 2)) for each in self.kv_cache(op)[:2]]
            own = self.peaks[op.cache.layer, op.first_kv_head :][: op.shape.kv_heads]
            own.clamp_(min=torch.stack(new, 1))
        self.peaks.copy_(self.group.gathered(self.peaks).amax(0))
