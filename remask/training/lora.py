"""Low-rank weights for every projection, with their optimiser."""

import torch
from torch import Tensor

from remask.runtimes.autograd import Network
from remask.training.optimiser import TrainedWeights
from remask_export.adapter import adapter_shapes


class Lora(TrainedWeights):
    def __init__(self, network: Network, rank: int, has_mask: bool) -> None:
        """It changes nothing yet. A mask starts as the average token."""
        generator, weights = torch.Generator().manual_seed(0), dict[str, Tensor]()
        for name, shape in adapter_shapes(network.architecture, rank).items():
            noise = torch.randn(shape, generator=generator) / (3 * shape[-1]) ** 0.5
            if name != "mask_embedding":
                weights[name] = (noise if name.endswith(".a") else 0 * noise).to(network.device)
            elif has_mask:
                weights[name] = network.weights["embedding.weight"].float().mean(0)
        super().__init__(weights)
