"""What a decoder can yield. The engine answers each with what its docstring names."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from remask.decoding.predictions import Question

WIDEST_DRAFT = 32  # positions in a checked pass


class Grid(NamedTuple):
    """The blocks within which settled text sees ahead. They start at `offset`, `size` apart."""

    size: int = 1
    offset: int = 0

    def index_of(self, positions: np.ndarray) -> np.ndarray:
        return (positions - self.offset) // self.size

    def floor(self, position: int) -> int:
        """The start of the block that holds `position`."""
        return max(position - (position - self.offset) % self.size, 0)

    def next_start(self, position: int) -> int:
        return position + self.size - (position - self.offset) % self.size


CAUSAL_GRID = Grid()


@dataclass(frozen=True)
class Backlog:
    """Prompt tokens are waiting. Answer: how many may go into this step's pass."""

    tokens: int


@dataclass(frozen=True)
class Offer:
    """The tokens that each further position is expected to win. Answer: how many to use."""

    gains: Sequence[float]
    guesses: int = 0  # of them, before the first mask


@dataclass(slots=True)
class Pass:
    """New positions, which see the first `start` cache slots. Answer: `Predictions`.

    Their keys and values go to the slots from `start`, and count only if the decoder then
    advances its canvas's `cached` over them.
    """

    start: int
    ids: Sequence[int]
    positions: Sequence[int]
    pattern: np.ndarray  # [new, new]: whether row i sees column j
    read: Sequence[int]
    adapter_masks: int = 0  # trailing positions that take the adapter's mask embedding
    gated: int = 0  # trailing positions at which the adapter's weights act
    question: Question = field(init=False)

    def __len__(self) -> int:
        return len(self.ids)

    def asking(self, question: Question) -> "Pass":
        self.question = question
        return self


Want = Backlog | Offer | Pass
Decoder = Generator[Want, Any, None]


def causal_pass(start: int, tokens: Sequence[int], masks: Sequence[int] = (0,)) -> Pass:
    """Causal `tokens`, of which the last `len(masks)` are read, then blocks of masks.

    `masks[i]` masks follow the i-th token that is read. They see the text up to that token,
    and each other. Their logits come after the tokens', block by block.
    """
    count, total = len(tokens), len(tokens) + sum(masks)
    first_read = count - len(masks)
    positions = list(range(start, start + count))
    if total == count:
        return Pass(start, tokens, positions, _triangle(count), range(first_read, total))
    pattern = _triangle(total).copy()
    for anchor, width in enumerate(masks, first_read):
        at = len(positions)
        pattern[at : at + width, anchor + 1 :] = False
        pattern[at : at + width, at : at + width] = True
        positions += range(start + anchor + 1, start + anchor + 1 + width)
    ids = [*tokens, *[0] * sum(masks)]
    return Pass(start, ids, positions, pattern, range(first_read, total), sum(masks), sum(masks))


@lru_cache(maxsize=64)
def _triangle(size: int) -> np.ndarray:
    return np.tri(size, dtype=bool)


def block_pass(
    start: int, tokens: Sequence[int], grid: Grid, block: Sequence[int], read: Sequence[int]
) -> Pass:
    """Settled `tokens`, which see as far as their block on `grid`, then an open `block`.

    `read` counts from the open block's first position, so -1 is the last settled token.
    """
    count, total = len(tokens), len(tokens) + len(block)
    pattern = np.ones((total, total), bool)
    if count:
        blocks = grid.index_of(np.arange(start, start + count))
        pattern[:count, :count], pattern[:count, count:] = blocks[:, None] >= blocks, False
    reads = [count + index for index in read]
    return Pass(start, [*tokens, *block], range(start, start + total), pattern, reads)
