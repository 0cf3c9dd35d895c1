"""Optimises an adapter's weights, and measures them on answers that it has not seen."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from remask.runtimes.network import Network
from remask.training import objective
from remask.training.corpus import Example
from remask_export.adapter import adapter_shapes

_PEAK_RATE = 3e-3
_WARM_UP_STEPS = 20
_EXAMPLES_A_STEP = 2
_BLOCKS_AN_EXAMPLE = 96


class Trainer:
    def __init__(self, network: Network, rank: int, masks: int) -> None:
        self._network, self._masks = network, masks
        self.adapter = {name: w.requires_grad_() for name, w in _new_adapter(network, rank).items()}
        self._optimiser = torch.optim.AdamW(
            self.adapter.values(), betas=(0.9, 0.98), weight_decay=0.01, fused=True
        )

    def step(self, examples: Sequence[Example], step: int, done: float) -> tuple[float, int]:
        """Take step number `step`, `done` of the way through. Returns the loss and the masks."""
        chance = random.Random(step)
        total, masks = 0.0, 0
        for draw in range(step * _EXAMPLES_A_STEP, (step + 1) * _EXAMPLES_A_STEP):
            epoch, index = divmod(draw, len(examples))
            example = random.Random(epoch).sample(examples, len(examples))[index]
            blocks = objective.choose_blocks(example, self._masks, _BLOCKS_AN_EXAMPLE, chance)
            guess, target, slots = objective.predict(self._network, self.adapter, example, blocks)
            loss = objective.loss(guess, target, slots)
            (loss / (_EXAMPLES_A_STEP * _BLOCKS_AN_EXAMPLE)).backward()
            total, masks = total + loss.item(), masks + len(slots)
        if torch.nn.utils.clip_grad_norm_(self.adapter.values(), 1.0).isfinite():
            rate = _PEAK_RATE * min((step + 1) / _WARM_UP_STEPS, 1 - done)
            self._optimiser.param_groups[0]["lr"] = rate
            self._optimiser.step()
        self._optimiser.zero_grad()
        return total / masks, masks

    @torch.no_grad()
    def accuracy(self, examples: Sequence[Example]) -> list[float]:
        """For each mask of a block, how often its top token is the backbone's."""
        chance = random.Random(0)
        right, seen = torch.zeros(self._masks), torch.zeros(self._masks)
        for example in examples:
            blocks = objective.choose_blocks(example, self._masks, _BLOCKS_AN_EXAMPLE, chance)
            guess, target, slots = objective.predict(self._network, self.adapter, example, blocks)
            agree = guess.argmax(-1) == target.argmax(-1)
            right += slots[agree].bincount(minlength=self._masks).cpu()
            seen += slots.bincount(minlength=self._masks).cpu()
        return (right / seen.clamp(min=1)).tolist()

    def state(self) -> dict[str, Tensor]:
        state = {f"{name}/weight": weight.detach() for name, weight in self.adapter.items()}
        for name, weight in self.adapter.items():
            state |= {f"{name}/{key}": t for key, t in self._optimiser.state[weight].items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for key, tensor in state.items():
            name, _, part = key.partition("/")
            if part == "weight":
                self.adapter[name].data.copy_(tensor)
            else:
                self._optimiser.state[self.adapter[name]][part] = tensor.to(self._network.device)


def _new_adapter(network: Network, rank: int) -> dict[str, Tensor]:
    """An adapter that changes nothing yet, with the average token as its mask."""
    generator = torch.Generator().manual_seed(0)
    adapter = {}
    for name, shape in adapter_shapes(network.architecture, rank).items():
        noise = torch.randn(shape, generator=generator) / (3 * shape[-1]) ** 0.5
        adapter[name] = (noise if name.endswith(".a") else torch.zeros(shape)).to(network.device)
    adapter["mask_embedding"] = network.weights["embedding.weight"].float().mean(0)
    return adapter
