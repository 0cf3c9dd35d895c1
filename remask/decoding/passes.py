"""What a decoder can yield. The engine answers each with what its docstring names."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

WIDEST_DRAFT = 32  # positions in a checked pass


@dataclass(frozen=True)
class Backlog:
    """Prompt tokens are waiting. Answer: how many may go into this step's pass."""

    tokens: int


@dataclass(frozen=True)
class Offer:
    """The tokens that each further position is expected to win. Answer: how many to use."""

    gains: Sequence[float]


@dataclass(frozen=True)
class Pass:
    """New positions, which see the first `start` cache slots. Answer: logits [reads, vocab].

    Their keys and values go to the slots from `start`, and count only if the decoder then
    advances its canvas's `cached` over them.
    """

    start: int
    ids: Sequence[int]
    positions: Sequence[int]
    pattern: np.ndarray  # [new, new]: whether row i sees column j
    is_mask: Sequence[bool]
    read: Sequence[int]

    def __len__(self) -> int:
        return len(self.ids)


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
    pattern = np.tri(total, dtype=bool)
    for anchor, width in enumerate(masks, first_read):
        at = len(positions)
        pattern[at : at + width, anchor + 1 :] = False
        pattern[at : at + width, at : at + width] = True
        positions += range(start + anchor + 1, start + anchor + 1 + width)
    ids = [*tokens, *[0] * sum(masks)]
    is_mask = [index >= count for index in range(total)]
    return Pass(start, ids, positions, pattern, is_mask, range(first_read, total))
