"""What all training shares: loading the frozen model, and the weights that are optimised."""

import ctypes
import platform
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from remask.errors import ModelError
from remask.runtimes.autograd import Network, Operators, PaddedBatch
from remask.training.corpus import Example
from remask_export.adapter import adapter_shapes
from remask_export.checkpoint.checkpoint import Checkpoint

_WARM_UP_STEPS = 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def load_for_training(checkpoint: Checkpoint) -> Network:
    """On a GPU if there is one, and in bf16 only where the hardware has it: emulation is slow."""
    a, model = checkpoint.architecture, checkpoint.origin.model
    if lacking := " and ".join(a.program.lacking(Operators)):
        raise ModelError(
            f"{model} can be served but not trained: training has no {lacking} operator"
        )
    if checkpoint.weights.quantisation:
        raise ModelError(f"{model} has quantised weights, which can be served but not trained")
    # By default glibc returns each large tensor to the kernel, and every step faults it in again.
    if platform.libc_ver()[0] == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
    if torch.cuda.is_available():
        device, has_bf16 = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device, has_bf16 = "cpu", torch.cpu._is_avx512_bf16_supported()
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    return Network.load(a, checkpoint.weights.read, torch.device(device), dtype)


def random_matrix(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """With the variance of PyTorch's default for a linear layer."""
    return torch.randn(shape, generator=generator) / (3 * shape[-1]) ** 0.5


def initial_lora(network: Network, rank: int, has_mask: bool) -> dict[str, Tensor]:
    """Each `b` is zero, so it changes nothing yet. The mask embedding is the average token's."""
    generator, weights = torch.Generator().manual_seed(0), dict[str, Tensor]()
    for name, shape in adapter_shapes(network.architecture, rank).items():
        noise = random_matrix(shape, generator)
        if name != "mask_embedding":
            weights[name] = (noise if name.endswith(".a") else 0 * noise).to(network.device)
        elif has_mask:
            weights[name] = network.weights["embedding.weight"].float().mean(0)
    return weights


class Trainer:
    """The weights that are being trained, with their optimiser."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self.weights = weights
        trained = [weight.requires_grad_() for weight in self.weights.values()]
        self._optimiser = torch.optim.AdamW(
            trained, betas=(0.9, 0.98), weight_decay=0.01, fused=True
        )

    def update(self, rate: float) -> None:
        """Take an optimiser step on the accumulated gradients, unless they aren't finite."""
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


class DraftTrainer(Trainer, ABC):
    """Trains an adapter or a DFlash head to draft the blocks that follow a text."""

    peak_rate: float
    block_drafts: int  # the most draft tokens in a block

    def step(self, examples: Sequence[Example], step: int, done: float) -> tuple[float, int]:
        """`done` is the share of the run that is over. Returns the mean loss and the mask count."""
        total, masks = self._accumulate_gradients(examples, step)
        self.update(self.peak_rate * min((step + 1) / _WARM_UP_STEPS, 1 - done))
        return total / masks, masks

    @torch.no_grad()
    def accuracy(self, examples: Sequence[Example]) -> list[float]:
        """For each place in a block, how often the top draft token is right."""
        chance, count = random.Random(0), self.block_drafts
        right, seen = torch.zeros(count), torch.zeros(count)
        for example in examples:
            is_right, places = self._check_drafts(example, chance)
            right += places[is_right].bincount(minlength=count).cpu()
            seen += places.bincount(minlength=count).cpu()
        return (right / seen.clamp(min=1)).tolist()

    @abstractmethod
    def _accumulate_gradients(self, examples: Sequence[Example], step: int) -> tuple[float, int]:
        """Returns the summed loss and the mask count."""

    @abstractmethod
    def _check_drafts(self, example: Example, chance: random.Random) -> tuple[Tensor, Tensor]:
        """For each mask of some random blocks: whether its draft is right, and its place."""


class Context(dict[int, tuple[Tensor, Tensor]]):
    """One text's keys and values by layer, against which many blocks are drafted in one pass."""

    def store(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return self.setdefault(layer, (k, v))

    def blocks(self, ids: Tensor, starts: Tensor, places: Tensor, **others: Any) -> PaddedBatch:
        """Each token is at a place in the block that begins at its entry in `starts`. It sees the
        text before that block, and all of the block."""
        text, positions = torch.arange(self[0][0].shape[2], device=ids.device), starts + places
        visible = torch.cat([text < starts[:, None], starts == starts[:, None]], 1)
        keys = torch.cat([text, positions])
        return PaddedBatch(
            ids[None], positions[None], visible[None], keys[None], self._extended, **others
        )

    def _extended(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([self[layer][0], k], 2), torch.cat([self[layer][1], v], 2)
