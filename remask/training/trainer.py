"""Optimises an adapter's weights, and measures them on answers that it has not seen."""

import random
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from remask.runtimes.autograd import Network
from remask.training import adapter_loss
from remask.training.corpus import Example
from remask.training.lora import Lora

_PEAK_RATE = 3e-3
_WARM_UP_STEPS = 20
_EXAMPLES_A_STEP = 2
_BLOCKS_AN_EXAMPLE = 96


class Trainer:
    def __init__(self, network: Network, rank: int, masks: int) -> None:
        self._network, self._masks = network, masks
        self.lora, self._rate = Lora(network, rank, has_mask=True), _PEAK_RATE
        self.adapter = self.lora.weights

    def start_from(self, weights: Mapping[str, np.ndarray]) -> None:
        """With smaller steps, which keep more of what it knows."""
        self.lora.restore({f"{name}/weight": torch.from_numpy(w) for name, w in weights.items()})
        self._rate = _PEAK_RATE / 4

    def state(self) -> dict[str, torch.Tensor]:
        return self.lora.state()

    def restore(self, state: dict[str, torch.Tensor]) -> None:
        self.lora.restore(state)

    def step(self, examples: Sequence[Example], step: int, done: float) -> tuple[float, int]:
        """Take step number `step`, `done` of the way through. Returns the loss and the masks."""
        chance = random.Random(step)
        total, masks = 0.0, 0
        for draw in range(step * _EXAMPLES_A_STEP, (step + 1) * _EXAMPLES_A_STEP):
            epoch, index = divmod(draw, len(examples))
            example = random.Random(epoch).sample(examples, len(examples))[index]
            blocks = adapter_loss.choose_blocks(example, self._masks, _BLOCKS_AN_EXAMPLE, chance)
            draft, target, slots = adapter_loss.predict(
                self._network, self.adapter, example, blocks
            )
            loss = adapter_loss.loss(draft, target, slots)
            (loss / (_EXAMPLES_A_STEP * _BLOCKS_AN_EXAMPLE)).backward()
            total, masks = total + loss.item(), masks + len(slots)
        self.lora.step(self._rate * min((step + 1) / _WARM_UP_STEPS, 1 - done))
        return total / masks, masks

    @torch.no_grad()
    def accuracy(self, examples: Sequence[Example]) -> list[float]:
        """For each mask of a block, how often its top token is the backbone's."""
        chance = random.Random(0)
        right, seen = torch.zeros(self._masks), torch.zeros(self._masks)
        for example in examples:
            blocks = adapter_loss.choose_blocks(example, self._masks, _BLOCKS_AN_EXAMPLE, chance)
            draft, target, slots = adapter_loss.predict(
                self._network, self.adapter, example, blocks
            )
            agree = draft.argmax(-1) == target.argmax(-1)
            right += slots[agree].bincount(minlength=self._masks).cpu()
            seen += slots.bincount(minlength=self._masks).cpu()
        return (right / seen.clamp(min=1)).tolist()
