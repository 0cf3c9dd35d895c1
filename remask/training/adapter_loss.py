"""What the adapter learns: to say, at masks, what the backbone says once the text is there."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from remask.runtimes.autograd import AdapterWeights, Network
from remask.training.corpus import Example

# Sharper than the backbone's own distribution, since a draft counts only if it is the top token.
TEMPERATURE = 0.6
# A later mask's draft is of use only when all before it were right.
_SLOT_DECAY = 0.7

Block = tuple[int, int]  # the last accepted position, and how many masks follow it


def choose_blocks(example: Example, masks: int, count: int, chance: random.Random) -> list[Block]:
    """Blocks of every width that decoding uses, at random places in the answer."""
    last = len(example.prompt) + len(example.answer) - 2  # the last position that has a successor
    anchors = range(len(example.prompt) - 1, last)
    chosen = chance.sample(anchors, min(count, len(anchors)))
    return [(anchor, min(chance.randint(1, masks), last - anchor)) for anchor in chosen]


def predict(
    network: Network, adapter: AdapterWeights, example: Example, blocks: Sequence[Block]
) -> tuple[Tensor, Tensor, Tensor]:
    """For every mask: the adapter's logits, the backbone's, and the mask's place in its block.

    The text runs once, without a gradient. All blocks then run together against its keys and
    values, each seeing the text up to its anchor, and itself.
    """
    device = network.device
    ids = torch.tensor([example.prompt + example.answer[:-1]], device=device)
    text = torch.arange(ids.shape[1], device=device)
    stored: dict[int, tuple[Tensor, Tensor]] = {}

    def remember(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return stored.setdefault(layer, (k, v))

    def recall(layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat([stored[layer][0], k], 2), torch.cat([stored[layer][1], v], 2)

    pairs = [(anchor, slot) for anchor, width in blocks for slot in range(width)]
    anchors, slots = torch.tensor(pairs, device=device).T
    positions = anchors + 1 + slots
    with torch.no_grad():
        hidden = network.run(
            network.embed(ids), text[None], (text <= text[:, None])[None], remember
        )
        target = network.logits(hidden[0, positions])
    visible = torch.cat([text <= anchors[:, None], anchors == anchors[:, None]], 1)
    masks = adapter["mask_embedding"].to(network.dtype).expand(1, len(pairs), -1)
    drafted = network.run(masks, positions[None], visible[None], recall, adapter)
    return network.logits(drafted[0]), target, slots


def loss(draft: Tensor, target: Tensor, slots: Tensor) -> Tensor:
    """The weighted sum over masks of the cross-entropy from the backbone's distribution."""
    wanted = (target / TEMPERATURE).softmax(-1)
    each = torch.nn.functional.cross_entropy(draft / TEMPERATURE, wanted, reduction="none")
    return (each * _SLOT_DECAY**slots).sum()
