"""Each family's fine-tuning loss. An example is masked and laid out as its decoder would see it."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from remask.decoding.masked import grids
from remask.models.families import Decoding
from remask.runtimes.autograd import Network, PaddedBatch
from remask.training.corpus import Example


class Target(NamedTuple):
    read: int  # the index of the input whose logits predict it
    token: int
    weight: float


class TrainingRow(NamedTuple):
    ids: list[int]
    positions: list[int]
    visible: np.ndarray  # [inputs, inputs]
    targets: list[Target]


def lay_out(example: Example, decoding: Decoding, chance: random.Random) -> TrainingRow:
    if decoding.mask_id is None:
        return _next_tokens(example)
    objective = _whole_canvas if decoding.attention == "full" else _by_blocks
    return objective(example, decoding, decoding.mask_id, chance)


def loss(network: Network, lora: Mapping[str, Tensor], rows: Sequence[TrainingRow]) -> Tensor:
    """The weighted sum of cross-entropies. Padding sees itself, and nothing sees it."""
    width = max(len(row.ids) for row in rows)
    ids, positions = np.zeros((2, len(rows), width), np.int64)
    visible = np.tile(np.eye(width, dtype=bool), (len(rows), 1, 1))
    for index, row in enumerate(rows):
        own = slice(len(row.ids))
        ids[index, own], positions[index, own] = row.ids, row.positions
        visible[index, own, own] = row.visible
    targets = [(index, *each) for index, row in enumerate(rows) for each in row.targets]
    put = partial(torch.as_tensor, device=network.device)
    indices, reads, tokens, weights = map(put, zip(*targets, strict=True))
    at = put(positions)
    batch = PaddedBatch(put(ids), at, put(visible), at, logit_rows=(indices, reads), adapter=lora)
    losses = torch.nn.functional.cross_entropy(network.logits(batch), tokens, reduction="none")
    return (losses * weights).sum()


def _next_tokens(example: Example) -> TrainingRow:
    text = example.prompt + example.answer
    targets = [Target(at - 1, text[at], 1.0) for at in range(len(example.prompt), len(text))]
    return TrainingRow(text, list(range(len(text))), np.tri(len(text), dtype=bool), targets)


def _whole_canvas(
    example: Example, decoding: Decoding, mask_id: int, chance: random.Random
) -> TrainingRow:
    """Pad the answer with a random number of stop tokens, as a canvas is longer than its text."""
    text = example.prompt + example.answer
    text += text[-1:] * chance.randint(0, decoding.block_size)
    noisy, targets = text.copy(), []
    for at, weight in _choose_masks(range(len(example.prompt), len(text)), chance):
        noisy[at] = mask_id
        targets.append(Target(at - decoding.shifted, text[at], weight))
    return TrainingRow(noisy, list(range(len(text))), np.ones((len(text),) * 2, bool), targets)


def _by_blocks(
    example: Example, decoding: Decoding, mask_id: int, chance: random.Random
) -> TrainingRow:
    """The clean text, then a masked copy of each block, which sees the text before and itself."""
    text, begin = example.prompt + example.answer, len(example.prompt)
    blocks, committed = grids(decoding, decoding.block_size, begin)
    text += text[-1:] * (blocks.ceil(len(text)) - len(text))
    first = blocks.floor(begin)
    copy = len(text) - first  # the offset from a position to its index in the masked copy
    ids, targets = text + text[first:], []
    for start in range(first, len(text), blocks.size):
        places = range(max(start + decoding.seeded, begin), start + blocks.size)
        for at, weight in _choose_masks(places, chance):
            ids[copy + at] = mask_id
            targets.append(Target(copy + at - decoding.shifted, text[at], weight))
    # The clean text predicts each block's first token, and in a causal backbone every token.
    for at in range(begin, len(text)) if decoding.seeded else ():
        if decoding.attention == "causal" or at == blocks.floor(at):
            targets.append(Target(at - 1, text[at], 1.0))

    positions = np.r_[: len(text), first : len(text)]
    is_clean = np.arange(len(ids)) < len(text)
    block, step = blocks.index_of(positions), committed.index_of(positions)
    from_clean = is_clean & (step[:, None] >= step)
    from_copy = np.where(is_clean, block[:, None] > block, block[:, None] == block)
    visible = np.where(is_clean[:, None], from_clean, from_copy)
    return TrainingRow(ids, positions.tolist(), visible, targets)


def _choose_masks(places: range, chance: random.Random) -> list[tuple[int, float]]:
    """Mask a uniformly drawn number of places, with loss weights that sum to `len(places)`."""
    count = chance.randint(1, len(places)) if places else 0
    return [(at, len(places) / count) for at in chance.sample(places, count)]
