"""Trains a DFlash head on its target's answers."""

import random
from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.models.dflash import QK_NORMS, DFlash
from remask.models.head_config import HeadConfig
from remask.program.ops import FEATURES, Attention
from remask.runtimes.autograd import Network, PaddedBatch
from remask.training.corpus import Example
from remask.training.trainer import Context, DraftTrainer, random_matrix
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.draft_head import own_weights

_PEAK_RATE, _AT_HIDDEN = 1e-3, 576  # a wider head takes smaller steps
_EXAMPLES_A_STEP = 4
_CPU_MASKS, _GPU_MASKS = 42, 512  # for each example of a step
_MEASURED_MASKS = 256
_MOST_TAPS = 5
_CACHE_BYTES = 2 << 30  # for the target's features
_SCALES = "feature_scales"


def design_head(checkpoint: Checkpoint, layers: int, block_size: int) -> HeadConfig:
    """Its layers have the target's shape, and its taps are spread over the target's layers."""
    a, mask_id = checkpoint.architecture, checkpoint.decoding.mask_id
    if a.layers < 2:
        raise ModelError("a head needs a target of at least two layers")
    spread = np.linspace(min(1, a.layers - 2), a.layers - 2, _MOST_TAPS).round()
    sizes = {each.name: getattr(a, each.name) for each in fields(Architecture)}
    head = replace(
        DFlash(**sizes),
        layers=layers,
        rope={"rope_type": "default", "rope_theta": a.rope["rope_theta"]},
        windows=(),
        optional=QK_NORMS,
        tapped_layers=sorted({int(tap) for tap in spread}),
    )
    if mask_id is None:
        mask_id = a.vocab - 1  # the last row is padding, or a rare token
    return HeadConfig(head, block_size, mask_id, a.layers, checkpoint.origin.fingerprint)


class HeadTrainer(DraftTrainer):
    def __init__(self, target: Network, head: HeadConfig, sample: Example) -> None:
        """The head starts at random. `sample` gives the magnitudes of the target's features."""
        a, generator = head.architecture, torch.Generator().manual_seed(0)
        weights = {}
        for name, (shape, *_) in own_weights(head).items():
            noise = random_matrix(shape, generator)
            weights[name] = noise if len(shape) == 2 else torch.ones(shape)
        weights["norm.weight"] = target.weights["norm.weight"].float() / 2
        super().__init__({name: weight.to(target.device) for name, weight in weights.items()})
        self.peak_rate = _PEAK_RATE * (_AT_HIDDEN / a.hidden) ** 0.5
        self.block_drafts = head.block_size - 1
        self._head, self._context_program = head, a.context()
        self._target, self._target_program = target, target.architecture.trace(taps=head.taps)
        self._network = Network.load(a, None, target.device, target.dtype)
        borrowed = {"embedding.weight", "head.weight"} & target.weights.keys()
        self._network.weights |= {name: target.weights[name] for name in borrowed}
        self._cached, self._room = dict[tuple[int, ...], Tensor](), _CACHE_BYTES
        # Features differ in size by orders of magnitude, so `fc` is trained on scaled ones. The
        # first position is left out, since it is an attention sink with huge activations.
        sizes = self._features(sample)[0, 1:].float().square().mean(0).sqrt()
        self._scales = 1 / (sizes + 0.1 * sizes.median() + 1e-6)

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = super().arrays()
        return arrays | {"fc.weight": arrays["fc.weight"] * self._scales.cpu().numpy()}

    def state(self) -> dict[str, Tensor]:
        return super().state() | {_SCALES: self._scales}

    def restore(self, state: dict[str, Tensor]) -> None:
        self._scales = state.get(_SCALES, self._scales).to(self._target.device)
        super().restore({key: each for key, each in state.items() if key != _SCALES})

    def _accumulate_gradients(self, examples: Sequence[Example], step: int) -> tuple[float, int]:
        chance, total, masks = random.Random(step), 0.0, 0
        wanted = _GPU_MASKS if self._target.device.type == "cuda" else _CPU_MASKS
        for example in chance.choices(examples, k=_EXAMPLES_A_STEP):
            logits, labels, places = self._predict(example, wanted, chance)
            losses = functional.cross_entropy(logits, labels, reduction="none")
            # Later places weigh less: their drafts count only if all before them were right.
            weights = (-2 * places / self._head.block_size).exp()
            ((losses * weights).sum() / (_EXAMPLES_A_STEP * wanted)).backward()
            total, masks = total + losses.sum().item(), masks + len(labels)
        return total, masks

    def _check_drafts(self, example: Example, chance: random.Random) -> tuple[Tensor, Tensor]:
        logits, labels, places = self._predict(example, _MEASURED_MASKS, chance)
        return logits.argmax(-1) == labels, places

    def _predict(
        self, example: Example, masks: int, chance: random.Random
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For about `masks` masks: the logits, the answer's token, and the place in its block.

        A block is a random token of the answer (its anchor), followed by masks.
        """
        network, size, device = self._network, self._head.block_size, self._target.device
        network.weights |= {name: each.to(network.dtype) for name, each in self.weights.items()}
        ids = torch.tensor(example.prompt + example.answer, device=device)
        choices = range(len(example.prompt), len(ids) - 1)
        chosen = chance.sample(choices, min(max(masks // (size - 1), 1), len(choices)))
        anchors = torch.tensor(chosen, device=device).repeat_interleave(size)
        places = torch.arange(size, device=device).repeat(len(chosen))
        scored = (places > 0) & (anchors + places < len(ids))
        inputs = ids[anchors].where(places == 0, self._head.mask_id)
        batch = self._context(example, ids).blocks(inputs, anchors, places, logit_rows=(0, scored))
        return network.logits(batch), ids[(anchors + places)[scored]], places[scored] - 1

    def _context(self, example: Example, ids: Tensor) -> Context:
        a, network, program = self._head.architecture, self._network, self._context_program
        # `context_kv` is no weight of its own: it is every layer's key and value rows.
        layers = [network.weights[f"layers.{n}.qkv.weight"] for n in range(a.layers)]
        rows = [qkv[a.heads * a.head_dim :] for qkv in layers]
        network.weights["context_kv.weight"] = torch.cat(rows)
        features = (self._features(example) * self._scales).to(network.dtype)
        writes, context = [op.out for op in program.ops if isinstance(op, Attention)], Context()
        batch = PaddedBatch.causal(ids, memory=context.store)
        network.compute(program, writes, batch, {program.inputs[0]: features})
        return context

    @torch.no_grad()
    def _features(self, example: Example) -> Tensor:
        """The target's tapped hidden states. Caching them saves most of its passes."""
        if (text := tuple(example.prompt + example.answer)) in self._cached:
            return self._cached[text]
        batch = PaddedBatch.causal(torch.tensor(text, device=self._target.device))
        program = self._target_program
        (features,) = self._target.compute(program, [program.outputs[FEATURES]], batch, {})
        if features.nbytes <= self._room:
            self._cached[text] = features
            self._room -= features.nbytes
        return features
