"""PyTorch: with CUDA graphs on a GPU, or on a CPU."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from remask.runtimes.base import RuntimeLimits
from remask.runtimes.buffered import BufferedRuntime
from remask.runtimes.device import Device
from remask.runtimes.network import Network
from remask.runtimes.paged_attention import PagedAttention
from remask_export import Bundle


class TorchRuntime(BufferedRuntime):
    name = "torch"

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, device: Device, taps: Sequence[int] = ()
    ) -> None:
        with device.active():
            self.network = Network.from_bundle(bundle, device.torch)
        super().__init__(bundle, limits, device, taps)

    def _forward(self, inputs: Mapping[str, Tensor], logits: Tensor) -> None:
        network = self.network
        attention = PagedAttention(network.architecture, network.weights, self._pool, inputs)
        x = network.embed(inputs["input_ids"])
        if "mask_embedding" in network.adapter:
            x = torch.where(inputs["is_mask"][:, None], network.adapter["mask_embedding"], x)
        x = network.run_layers(x, attention, network.adapter, inputs["gate"][:, None], self._tap)
        logits.copy_(network.logits(x[inputs["logit_indices"]]))
