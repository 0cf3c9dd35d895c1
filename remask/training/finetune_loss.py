"""Each family's objective: an example laid out as its decoder shows it, and what to predict."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from remask.decoding.masked import grids
from remask.models.families import Decoding
from remask.runtimes.autograd import AdapterWeights, Network
from remask.training.corpus import Example


class Target(NamedTuple):
    read: int  # the input whose output predicts it
    token: int
    weight: float


class Lesson(NamedTuple):
    ids: list[int]
    positions: list[int]
    visible: np.ndarray  # [inputs, inputs]
    targets: list[Target]


def lay_out(example: Example, decoding: Decoding, chance: random.Random) -> Lesson:
    if decoding.mask_id is None:
        return _next_tokens(example)
    objective = _whole_canvas if decoding.attention == "full" else _by_blocks
    return objective(example, decoding, decoding.mask_id, chance)


def loss(network: Network, lora: AdapterWeights, lessons: Sequence[Lesson]) -> Tensor:
    """The weighted sum of cross-entropies. Padding sees itself, and nothing sees it."""
    width = max(len(lesson.ids) for lesson in lessons)
    ids, positions = np.zeros((2, len(lessons), width), np.int64)
    visible = np.tile(np.eye(width, dtype=bool), (len(lessons), 1, 1))
    for row, lesson in enumerate(lessons):
        own = slice(len(lesson.ids))
        ids[row, own], positions[row, own], visible[row, own, own] = lesson[:3]
    targets = [(row, *each) for row, lesson in enumerate(lessons) for each in lesson.targets]

    def put(values: object) -> Tensor:
        return torch.as_tensor(values, device=network.device)

    rows, reads, tokens, weights = map(put, zip(*targets, strict=True))
    x = network.embed(put(ids))
    hidden = network.run(x, put(positions), put(visible), lambda _, k, v: (k, v), lora)
    logits = network.logits(hidden[rows, reads])
    return (torch.nn.functional.cross_entropy(logits, tokens, reduction="none") * weights).sum()


def _next_tokens(example: Example) -> Lesson:
    text = example.prompt + example.answer
    targets = [Target(at - 1, text[at], 1.0) for at in range(len(example.prompt), len(text))]
    return Lesson(text, list(range(len(text))), np.tri(len(text), dtype=bool), targets)


def _whole_canvas(
    example: Example, decoding: Decoding, mask_id: int, chance: random.Random
) -> Lesson:
    """Stop tokens of any number follow the answer, since a canvas is longer than its text."""
    text = example.prompt + example.answer
    text += text[-1:] * chance.randint(0, decoding.block_size)
    noisy, targets = text.copy(), []
    for at, weight in _choose_masks(range(len(example.prompt), len(text)), chance):
        noisy[at] = mask_id
        targets.append(Target(at - decoding.shifted, text[at], weight))
    return Lesson(noisy, list(range(len(text))), np.ones((len(text),) * 2, bool), targets)


def _by_blocks(example: Example, decoding: Decoding, mask_id: int, chance: random.Random) -> Lesson:
    """The clean text, then a masked copy of each block, which sees the text before and itself."""
    text, begin = example.prompt + example.answer, len(example.prompt)
    blocks, committed = grids(decoding, decoding.block_size, begin)
    text += text[-1:] * (blocks.ceil(len(text)) - len(text))
    first = blocks.floor(begin)
    copy = len(text) - first  # how far an input of the copy is from its position
    ids, targets = text + text[first:], []
    for start in range(first, len(text), blocks.size):
        places = range(max(start + decoding.seeded, begin), start + blocks.size)
        for at, weight in _choose_masks(places, chance):
            ids[copy + at] = mask_id
            targets.append(Target(copy + at - decoding.shifted, text[at], weight))
    # The clean text predicts a block's seed, and in a causal backbone every token.
    for at in range(begin, len(text)) if decoding.seeded else ():
        if decoding.attention == "causal" or at == blocks.floor(at):
            targets.append(Target(at - 1, text[at], 1.0))

    positions = np.r_[: len(text), first : len(text)]
    is_clean = np.arange(len(ids)) < len(text)
    block, step = blocks.index_of(positions), committed.index_of(positions)
    from_clean = is_clean & (step[:, None] >= step)
    from_copy = np.where(is_clean, block[:, None] > block, block[:, None] == block)
    visible = np.where(is_clean[:, None], from_clean, from_copy)
    return Lesson(ids, positions.tolist(), visible, targets)


def _choose_masks(places: range, chance: random.Random) -> list[tuple[int, float]]:
    """Any number of them is as likely. The weights make each draw count as all the places."""
    count = chance.randint(1, len(places)) if places else 0
    return [(at, len(places) / count) for at in chance.sample(places, count)]
