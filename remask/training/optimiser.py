"""Weights that are being trained, with their optimiser and its state."""

import numpy as np
import torch
from torch import Tensor


class TrainedWeights:
    def __init__(self, weights: dict[str, Tensor]) -> None:
        self.weights = weights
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
