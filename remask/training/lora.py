"""Low-rank weights for every projection, with their optimiser."""

import numpy as np
import torch
from torch import Tensor

from remask.runtimes.network import Network
from remask_export.adapter import adapter_shapes


class Lora:
    def __init__(self, network: Network, rank: int, has_mask: bool) -> None:
        """It changes nothing yet. A mask starts as the average token."""
        generator, self.weights = torch.Generator().manual_seed(0), dict[str, Tensor]()
        for name, shape in adapter_shapes(network.architecture, rank).items():
            noise = torch.randn(shape, generator=generator) / (3 * shape[-1]) ** 0.5
            if name != "mask_embedding":
                self.weights[name] = (noise if name.endswith(".a") else 0 * noise).to(
                    network.device
                )
            elif has_mask:
                self.weights[name] = network.weights["embedding.weight"].float().mean(0)
        trained = [weight.requires_grad_() for weight in self.weights.values()]
        self._optimiser = torch.optim.AdamW(
            trained, betas=(0.9, 0.98), weight_decay=0.01, fused=True
        )

    def step(self, rate: float) -> None:
        """Follow the gradients that have been gathered, unless they aren't finite."""
        if torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0).isfinite():
            self._optimiser.param_groups[0]["lr"] = rate
            self._optimiser.step()
        self._optimiser.zero_grad()

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: weight.detach().cpu().numpy() for name, weight in self.weights.items()}

    def state(self) -> dict[str, Tensor]:
        state = {f"{name}/weight": weight.detach() for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            state |= {f"{name}/{key}": t for key, t in self._optimiser.state[weight].items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, tensor in state.items():
            name, _, part = key.partition("/")
            weight = self.weights[name]
            if part == "weight":
                weight.data.copy_(tensor)
            else:
                self._optimiser.state[weight][part] = tensor.to(weight.device)
