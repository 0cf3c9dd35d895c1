"""Trains an adapter to predict at masks what the backbone predicts once the text is there."""

import random
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from remask.runtimes.autograd import Network, PaddedBatch
from remask.training.corpus import Example
from remask.training.trainer import Context, DraftTrainer, initial_lora

_EXAMPLES_A_STEP = 2
_BLOCKS_AN_EXAMPLE = 96
# Sharper than the backbone's own distribution, since a draft counts only if it is the top token.
_TEMPERATURE = 0.6
# Later masks weigh less in the loss: their drafts count only if all before them were right.
_PLACE_DECAY = 0.7

Block = tuple[int, int]  # the last accepted position, and how many masks follow it


class AdapterTrainer(DraftTrainer):
    peak_rate = 3e-3

    def __init__(self, network: Network, rank: int, masks: int) -> None:
        super().__init__(initial_lora(network, rank, has_mask=True))
        self._network, self.block_drafts = network, masks

    def _accumulate_gradients(self, examples: Sequence[Example], step: int) -> tuple[float, int]:
        chance, total, masks = random.Random(step), 0.0, 0
        for draw in range(step * _EXAMPLES_A_STEP, (step + 1) * _EXAMPLES_A_STEP):
            epoch, index = divmod(draw, len(examples))
            example = random.Random(epoch).sample(examples, len(examples))[index]
            draft, target, places = self._predict(example, chance)
            wanted = (target / _TEMPERATURE).softmax(-1)
            losses = functional.cross_entropy(draft / _TEMPERATURE, wanted, reduction="none")
            loss = (losses * _PLACE_DECAY**places).sum()
            (loss / (_EXAMPLES_A_STEP * _BLOCKS_AN_EXAMPLE)).backward()
            total, masks = total + loss.item(), masks + len(places)
        return total, masks

    def _check_drafts(self, example: Example, chance: random.Random) -> tuple[Tensor, Tensor]:
        draft, target, places = self._predict(example, chance)
        return draft.argmax(-1) == target.argmax(-1), places

    def _predict(self, example: Example, chance: random.Random) -> tuple[Tensor, Tensor, Tensor]:
        """With blocks of every width that decoding uses, at random places in the answer."""
        last = len(example.prompt) + len(example.answer) - 2  # the last that has a successor
        choices = range(len(example.prompt) - 1, last)
        anchors = chance.sample(choices, min(_BLOCKS_AN_EXAMPLE, len(choices)))
        blocks = [(at, min(chance.randint(1, self.block_drafts), last - at)) for at in anchors]
        return predict(self._network, self.weights, example, blocks)


def predict(
    network: Network, adapter: Mapping[str, Tensor], example: Example, blocks: Sequence[Block]
) -> tuple[Tensor, Tensor, Tensor]:
    """For every mask: the adapter's logits, the backbone's, and the mask's place in its block."""
    ids = torch.tensor(example.prompt + example.answer[:-1], device=network.device)
    pairs = [(anchor + 1, place) for anchor, width in blocks for place in range(width)]
    starts, places = torch.tensor(pairs, device=network.device).T
    context = Context()
    with torch.no_grad():
        text = PaddedBatch.causal(ids, memory=context.store, logit_rows=(0, starts + places))
        target = network.logits(text)
    is_mask = torch.ones_like(places, dtype=torch.bool)[None, :, None]
    masks = context.blocks(0 * places, starts, places, adapter=adapter, is_mask=is_mask)
    return network.logits(masks)[0], target, places
