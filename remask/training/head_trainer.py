"""Optimises a DFlash head on its target's answers, and measures it on others."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from remask.models.dflash import HeadConfig
from remask.models.transitional import CONTEXT_NORM, FC, rope_weights
from remask.runtimes.autograd import Network, RotaryHeads
from remask.training.corpus import Example
from remask.training.optimiser import TrainedWeights
from remask_export.draft_head import own_weights

_PEAK_RATE, _AT_HIDDEN = 1e-3, 576  # a wider head takes smaller steps
_WARM_UP_STEPS = 20
_EXAMPLES_A_STEP = 4
_CPU_MASKS, _GPU_MASKS = 42, 512  # of one example in a step
_MEASURED_MASKS = 256
_CACHE_BYTES = 2 << 30
_SCALES = "feature_scales"


class HeadTrainer:
    def __init__(self, target: Network, head: HeadConfig, sample: Example) -> None:
        """The head starts at random. `sample` gives the sizes of the target's features."""
        self._target, self._head, self._known = target, head, dict[int, tuple[Example, Tensor]]()
        a, self._room = head.architecture, _CACHE_BYTES
        self._network = Network(a, rope_weights(a).items(), target.device, target.dtype)
        borrowed = {"embedding.weight", "head.weight"} & target.weights.keys()
        self._network.weights |= {name: target.weights[name] for name in borrowed}
        self._trained = TrainedWeights(self._initial_weights())
        # Features differ in size by orders of magnitude, so `fc` is trained on scaled ones. The
        # first position is left out, since it is an attention sink with huge activations.
        sizes = self._features(sample)[1:].float().square().mean(0).sqrt()
        self._scales = 1 / (sizes + 0.1 * sizes.median() + 1e-6)

    def step(self, examples: Sequence[Example], step: int, done: float) -> tuple[float, int]:
        """Take step number `step`, `done` of the way through. Returns the loss and the masks."""
        chance, total, masks = random.Random(step), 0.0, 0
        wanted = _GPU_MASKS if self._target.device.type == "cuda" else _CPU_MASKS
        for example in chance.choices(examples, k=_EXAMPLES_A_STEP):
            logits, labels, places = self._predict(example, wanted, chance)
            losses = functional.cross_entropy(logits, labels, reduction="none")
            # A later place is of use only when all before it were right.
            weights = (-2 * places / self._head.block_size).exp()
            ((losses * weights).sum() / (_EXAMPLES_A_STEP * wanted)).backward()
            total, masks = total + losses.sum().item(), masks + len(labels)
        rate = _PEAK_RATE * (_AT_HIDDEN / self._head.architecture.hidden) ** 0.5
        self._trained.step(rate * min((step + 1) / _WARM_UP_STEPS, 1 - done))
        return total / masks, masks

    @torch.no_grad()
    def accuracy(self, examples: Sequence[Example]) -> list[float]:
        """For each place after the anchor, how often the head's top token is the answer's."""
        chance, count = random.Random(0), self._head.block_size - 1
        right, seen = torch.zeros(count), torch.zeros(count)
        for example in examples:
            logits, labels, places = self._predict(example, _MEASURED_MASKS, chance)
            right += places[logits.argmax(-1) == labels].bincount(minlength=count).cpu()
            seen += places.bincount(minlength=count).cpu()
        return (right / seen.clamp(min=1)).tolist()

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = self._trained.arrays()
        return arrays | {FC: arrays[FC] * self._scales.cpu().numpy()}

    def state(self) -> dict[str, Tensor]:
        return self._trained.state() | {_SCALES: self._scales}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._scales = state.get(_SCALES, self._scales).to(self._target.device)
        self._trained.restore({key: each for key, each in state.items() if key != _SCALES})

    def _initial_weights(self) -> dict[str, Tensor]:
        generator, weights = torch.Generator().manual_seed(0), {}
        for name, (shape, *_) in own_weights(self._head).items():
            noise = torch.randn(shape, generator=generator) / (3 * shape[-1]) ** 0.5
            weights[name] = noise if len(shape) == 2 else torch.ones(shape)
        weights["norm.weight"] = self._target.weights["norm.weight"].float() / 2
        return {name: weight.to(self._target.device) for name, weight in weights.items()}

    def _predict(
        self, example: Example, masks: int, chance: random.Random
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For about `masks` masks: the logits, the answer's token, and the place in its block.

        The blocks share a pass. Each sees itself, and the context before its random anchor.
        """
        network, size, device = self._network, self._head.block_size, self._target.device
        network.weights |= {n: w.to(network.dtype) for n, w in self._trained.weights.items()}
        ids = torch.tensor(example.prompt + example.answer, device=device)
        text, choices = (
            torch.arange(len(ids), device=device),
            range(len(example.prompt), len(ids) - 1),
        )
        chosen = chance.sample(choices, min(max(masks // (size - 1), 1), len(choices)))
        anchors = torch.tensor(chosen, device=device).repeat_interleave(size)
        slots = torch.arange(size, device=device).repeat(len(chosen))
        positions, context = anchors + slots, self._context(example, text)

        def recall(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            return torch.cat([context[layer][0], k], 2), torch.cat([context[layer][1], v], 2)

        x = network.embed(ids[anchors].where(slots == 0, self._head.mask_id))
        visible = torch.cat([text < anchors[:, None], anchors == anchors[:, None]], 1)
        hidden = network.run(x[None], positions[None], visible[None], recall)[0]
        scored = (slots > 0) & (positions < len(ids))
        return network.logits(hidden[scored]), ids[positions[scored]], slots[scored] - 1

    def _context(self, example: Example, text: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, as [1, kv_heads, positions, head_dim]."""
        a, weights = self._head.architecture, self._network.weights
        features = (self._features(example) * self._scales).to(self._network.dtype)
        joined = functional.linear(features, weights[FC])
        x = functional.rms_norm(joined, [a.hidden], weights[CONTEXT_NORM], a.eps)[None]
        heads, pairs = RotaryHeads(a, weights, text[None]), []
        for layer in range(a.layers):
            matrix = weights[f"layers.{layer}.qkv.weight"][a.heads * a.head_dim :]
            k, v = functional.linear(x, matrix).unflatten(-1, (-1, a.head_dim)).chunk(2, -2)
            pairs.append((heads.keys(layer, k).transpose(1, 2), v.transpose(1, 2)))
        return pairs

    @torch.no_grad()
    def _features(self, example: Example) -> Tensor:
        """The tapped hidden states. They are kept while there is room, which saves most passes."""
        if id(example) in self._known:
            return self._known[id(example)][1]
        target, residuals = self._target, dict[int, Tensor]()
        ids = torch.tensor([example.prompt + example.answer], device=target.device)
        text = torch.arange(ids.shape[1], device=target.device)
        causal = (text <= text[:, None])[None]
        x, keep = target.embed(ids), residuals.__setitem__
        target.run(x, text[None], causal, lambda _, k, v: (k, v), after_layer=keep)
        features = torch.cat([residuals[tap][0] for tap in self._head.taps], -1)
        if features.nbytes <= self._room:
            self._known[id(example)] = example, features  # holding it keeps its id in use
            self._room -= features.nbytes
        return features
