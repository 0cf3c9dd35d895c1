"""Ranks the draft tokens and masks that a pass could take, by the tokens that each would add."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

# A mask gains less than its acceptance rate: the token that it drafts needs a position in the
# next pass too, and n-gram lookup might have drafted the same.
_MASK_DISCOUNT = 0.85
_FULL_WORTH_WIDTH = 4  # masks are worth less if the next pass has fewer positions than this
_NEGLIGIBLE = 0.01


class Addition(NamedTuple):
    gain: float  # expected tokens
    mask_after: int | None  # a mask after this many draft tokens; None for one more draft token


def rank_additions(
    draft_rates: Sequence[float], mask_rates: Sequence[float], most: int, room: int, usual: float
) -> list[Addition]:
    """Up to `most` additions to a pass of one token, when `room` tokens may still be accepted.

    A draft token gains a token if it and all before it are accepted. Masks pay off in the next
    pass, and only those that follow the last accepted token. That needs a pass with positions to
    spare: `usual` is how many it is likely to have.
    """
    reach = [1.0, *accumulate(draft_rates, mul)]
    discount = _MASK_DISCOUNT * min((1 + usual) / _FULL_WORTH_WIDTH, 1)
    worth = [discount * rate for rate in accumulate(mask_rates, mul)]
    masks = [0]
    additions: list[Addition] = []
    while len(additions) < most:
        last = len(masks) - 1
        options = [
            Addition((reach[at] - (reach[at + 1] if at < last else 0)) * worth[count], at)
            for at, count in enumerate(masks)
            if count < len(worth) and at + count + 2 < room
        ]
        if last < len(draft_rates):
            # An accepted draft token makes the masks before it useless.
            options.append(
                Addition(reach[last + 1] * max(1 - sum(worth[: masks[last]]), 0.2), None)
            )
        best = max(options, key=lambda option: option.gain, default=None)
        if best is None or best.gain < _NEGLIGIBLE:
            break
        additions.append(best)
        _apply(masks, best)
    return additions


def count_masks(additions: Sequence[Addition]) -> list[int]:
    """How many masks follow the newest token, and each draft token after it."""
    masks = [0]
    for addition in additions:
        _apply(masks, addition)
    return masks


def _apply(masks: list[int], addition: Addition) -> None:
    if addition.mask_after is None:
        masks.append(0)
    else:
        masks[addition.mask_after] += 1
