"""Ranks the draft tokens and masks that a pass could take, by the tokens that each would add."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from remask.decoding.drafters.base import Draft

# A mask gains less than its acceptance rate: the token that it drafts needs a position in the
# next pass too, and n-gram lookup might have drafted the same.
_MASK_DISCOUNT = 0.85
_BRANCH_DISCOUNT = 0.85  # an accepted branch takes a position in the next pass as well
_FULL_WORTH_WIDTH = 4  # masks are worth less if the next pass has fewer positions than this
_NEGLIGIBLE = 0.01


class Addition(NamedTuple):
    gain: float  # expected tokens
    mask_after: int | None = None  # a mask after this many tokens of the chain
    node: int | None = None  # or this node of the draft


def rank_additions(
    draft: Draft, mask_rates: Sequence[float], most: int, room: int, usual: float
) -> list[Addition]:
    """Up to `most` additions to a pass of one token, when `room` tokens may still be accepted.

    A draft token gains a token if it and its ancestors are accepted. Masks pay off in the next
    pass, and only those that follow the last accepted token. That needs a pass with positions to
    spare: `usual` is how many it is likely to have.
    """
    reach = draft.reach()
    discount = _MASK_DISCOUNT * min((1 + usual) / _FULL_WORTH_WIDTH, 1)
    worth = [discount * rate for rate in accumulate(mask_rates, mul)]
    parents = {node: at for node, (at, _) in enumerate(draft.branches, 1 + len(draft.chain))}
    masks, taken = [0], {0}
    additions: list[Addition] = []
    while len(additions) < most:
        last = len(masks) - 1
        options = [
            Addition((reach[at] - (reach[at + 1] if at < last else 0)) * worth[count], at)
            for at, count in enumerate(masks)
            if count < len(worth) and at + count + 2 < room
        ]
        options += (
            Addition(reach[node] * _BRANCH_DISCOUNT, node=node)
            for node, parent in parents.items()
            if parent in taken and node not in taken
        )
        if last < len(draft.chain):
            # An accepted draft token makes the masks before it useless.
            gain = reach[last + 1] * max(1 - sum(worth[: masks[last]]), 0.2)
            options.append(Addition(gain, node=last + 1))
        best = max(options, key=lambda option: option.gain, default=None)
        if best is None or best.gain < _NEGLIGIBLE:
            break
        additions.append(best)
        taken.add(best.node or 0)
        _apply(masks, best, len(draft.chain))
    return additions


def count_masks(additions: Sequence[Addition], chain_length: int) -> list[int]:
    """How many masks follow the newest token, and each token of the chain that is taken."""
    masks = [0]
    for addition in additions:
        _apply(masks, addition, chain_length)
    return masks


def _apply(masks: list[int], addition: Addition, chain_length: int) -> None:
    if addition.mask_after is not None:
        masks[addition.mask_after] += 1
    elif addition.node and addition.node <= chain_length:
        masks.append(0)
