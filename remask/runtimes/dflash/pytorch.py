"""A DFlash head on PyTorch, for a target on PyTorch or TensorRT."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from remask.forward import ForwardBatch
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.device import Device
from remask.runtimes.network import rotation
from remask.runtimes.pytorch import TorchRuntime
from remask_export import Bundle
from remask_export.dflash.weights import CONTEXT_KV, CONTEXT_NORM, FC


class TorchHead(TorchRuntime):
    def __init__(self, bundle: Bundle, limits: RuntimeLimits, device: Device) -> None:
        super().__init__(bundle, limits, device)
        layers, weights = range(bundle.architecture.layers), self.network.weights
        with device.active():
            self._key_gains = torch.stack([weights[f"layers.{n}.k_norm.weight"] for n in layers])

    @torch.inference_mode()
    def write_context(self, batch: ForwardBatch, features: Tensor) -> None:
        """All layers at once, in few kernels. It is queued between CUDA graphs, and is in none."""
        a, weights = self._architecture, self.network.weights
        with self.device.active():
            positions, slots = self.device.upload(np.stack([batch.positions, batch.slots]))
            joined = functional.linear(features, weights[FC])
            context = functional.rms_norm(joined, [a.hidden], weights[CONTEXT_NORM], a.eps)
            stacked = functional.linear(context, weights[CONTEXT_KV])
            new = stacked.unflatten(1, (2 * a.layers, a.kv_heads, a.head_dim)).transpose(0, 1)
            keys = functional.rms_norm(new[::2], [a.head_dim], eps=a.eps)
            new[::2] = rotation(weights, "rope.", positions)(keys * self._key_gains[:, None, None])
            self._pool.index_copy_(1, slots, new)
