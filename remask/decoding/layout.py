"""Spends a pass's positions on guesses to check and masks to fill, the most useful first."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

# A mask wins less than its guess's odds: that guess needs a position in the next pass too,
# and a copied guess might have done as well.
_MASK_DISCOUNT = 0.85
_ROOMY = 4  # positions in a pass
_NEGLIGIBLE = 0.01


class Addition(NamedTuple):
    gain: float  # expected tokens
    mask_after: int | None  # a mask after this many guesses, or None for one more guess


def rank_additions(
    guess_odds: Sequence[float], mask_odds: Sequence[float], most: int, room: int, usual: float
) -> list[Addition]:
    """Up to `most` additions to a pass of one token, when `room` tokens may still settle.

    A guess wins a token if it and all before it are right. Masks pay in the next pass, and only
    those that follow the last right guess. That needs a pass with positions to spare: `usual` is
    how many it is likely to have.
    """
    reach = [1.0, *accumulate(guess_odds, mul)]
    discount = _MASK_DISCOUNT * min((1 + usual) / _ROOMY, 1)
    worth = [discount * odds for odds in accumulate(mask_odds, mul)]
    masks = [0]
    additions: list[Addition] = []
    while len(additions) < most:
        last = len(masks) - 1
        options = [
            Addition((reach[at] - (reach[at + 1] if at < last else 0)) * worth[count], at)
            for at, count in enumerate(masks)
            if count < len(worth) and at + count + 2 < room
        ]
        if last < len(guess_odds):
            # A right guess makes the masks before it useless.
            options.append(
                Addition(reach[last + 1] * max(1 - sum(worth[: masks[last]]), 0.2), None)
            )
        best = max(options, key=lambda option: option.gain, default=None)
        if best is None or best.gain < _NEGLIGIBLE:
            break
        additions.append(best)
        _apply(masks, best)
    return additions


def lay_out(additions: Sequence[Addition]) -> list[int]:
    """How many masks follow the newest token, and each guess after it."""
    masks = [0]
    for addition in additions:
        _apply(masks, addition)
    return masks


def _apply(masks: list[int], addition: Addition) -> None:
    if addition.mask_after is None:
        masks.append(0)
    else:
        masks[addition.mask_after] += 1
