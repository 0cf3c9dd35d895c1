"""A DFlash head on ONNX Runtime's CUDA provider."""

import numpy as np
import torch
from torch import Tensor

from remask.forward import ForwardBatch
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.device import Device
from remask.runtimes.onnx_gpu import OnnxGpuRuntime, open_on
from remask_export import Bundle
from remask_export.dflash.graphs import FEATURES


class OnnxGpuHead(OnnxGpuRuntime):
    def __init__(self, bundle: Bundle, limits: RuntimeLimits, device: Device) -> None:
        super().__init__(bundle, limits, device)
        self._context = open_on(device, bundle, bundle.context_graph())

    @torch.inference_mode()
    def write_context(self, batch: ForwardBatch, features: Tensor) -> None:
        with self.device.active():
            positions, slots = self.device.upload(np.stack([batch.positions, batch.slots]))
            self._execute(
                self._context, {FEATURES: features, "positions": positions, "slots": slots}
            )
