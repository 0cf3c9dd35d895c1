"""PyTorch: with CUDA graphs on a GPU, or on a CPU."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from remask.runtimes.base import Extent
from remask.runtimes.buffered import BufferedRuntime
from remask.runtimes.device import Device, Launch
from remask.runtimes.network import Network
from remask_export import Bundle


class TorchRuntime(BufferedRuntime):
    name = "torch"

    def __init__(self, bundle: Bundle, extent: Extent, device: Device) -> None:
        with device.active():
            self.network = Network.from_bundle(bundle, device.torch)
        super().__init__(bundle, extent, device)

    def _bind(self, tensors: Mapping[str, Tensor]) -> Launch:
        return partial(_forward, self.network, tensors)


def _forward(network: Network, tensors: Mapping[str, Tensor]) -> None:
    """What the ONNX graph does. No shape depends on a value, so it can be captured."""
    ids, window, pattern = tensors["input_ids"], tensors["window"], tensors["pattern"]
    rows, new = ids.shape
    offsets = window - tensors["write_index"][:, None, None]
    within = pattern.gather(2, offsets.clamp(0, new - 1).expand(rows, new, -1))
    visible = (offsets < 0) | (within & (offsets < new))
    slots = (tensors["write_index"][:, None] + window[:new])[:, None, :, None]

    def memory(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = tensors[f"keys.{layer}"], tensors[f"values.{layer}"]
        keys.scatter_(2, slots.expand_as(k), k)
        values.scatter_(2, slots.expand_as(v), v)
        return keys[:, :, : len(window)], values[:, :, : len(window)]

    x = network.embed(ids)
    if "mask_embedding" in network.adapter:
        x = torch.where(tensors["is_mask"][..., None], network.adapter["mask_embedding"], x)
    gate = tensors["gate"][..., None]
    x = network.run(x, tensors["positions"], visible, memory, network.adapter, gate)
    tensors["logits"].copy_(network.logits(x.flatten(0, 1)[tensors["read"]]))
