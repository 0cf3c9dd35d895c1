"""Verifies a draft, chain or tree, in one pass of a causal model.

A draft token is accepted only if it equals the token that the model samples in its place, with
that place's own noise, penalties and grammar. So no draft can change the text.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from remask.decoding.state import DecodingState
from remask.forward import ForwardPass, draft_layout
from remask.sampling import Bitmask, Sampler, SamplingRequest, SamplingResult


class Branch(NamedTuple):
    """A node off the chain. Rows are the last token's, the chain's, and then the branches'."""

    parent_row: int
    path: list[int]  # the draft tokens that lead to it, and its own
    bitmask: Bitmask  # for the token after it


def verifying_pass(
    state: DecodingState,
    sampler: Sampler,
    chain: list[int],
    bitmasks: list[Bitmask],
    masks: int = 0,
) -> ForwardPass:
    """A pass that verifies a chain of draft tokens, which may be empty, with `masks` after it."""
    after_each = [0] * len(chain) + [masks]
    return ForwardPass(*verifying_fields(state, sampler, chain, bitmasks, after_each))


def verifying_fields(
    state: DecodingState,
    sampler: Sampler,
    chain: list[int],
    bitmasks: list[Bitmask],
    masks: list[int],
    branches: Sequence[Branch] = (),
) -> tuple[int, list[int], np.ndarray, range, SamplingRequest, int]:
    """Those of a pass that verifies a draft, with `masks[i]` masks after its first i tokens.

    Only the chain's keys and values can be kept. An accepted branch leads the next pass again.
    """
    if state.request.diffusing:
        state.canvas = [*chain, *[None] * (1 + masks[-1])][: state.room]
    ids = [state.tokens[-1], *chain]
    offsets: Sequence[int] = range(len(ids))
    if branches:
        ids += (branch.path[-1] for branch in branches)
        offsets = [*offsets, *(len(branch.path) for branch in branches)]
        bitmasks = bitmasks and [*bitmasks, *(branch.bitmask for branch in branches)]
    if mask_count := sum(masks):
        ids += [0] * mask_count
        of_masks = (at + 1 + place for at, count in enumerate(masks) for place in range(count))
        offsets = [*offsets, *of_masks]
    sampling = sampler.at_offsets(state.tokens, chain, offsets, bitmasks)
    if branches and sampler.has_penalties:
        paths = {row: state.tokens + each.path for row, each in enumerate(branches, len(masks))}
        sampling = sampling._replace(branch_histories=paths)
    parents = tuple(branch.parent_row for branch in branches) if branches else ()
    layout = draft_layout(len(masks), tuple(masks), parents)
    return len(state.tokens) - 1, ids, layout, range(len(ids)), sampling, len(masks)


def verify(
    state: DecodingState,
    result: SamplingResult,
    chain: Sequence[int] = (),
    branches: Sequence[Branch] = (),
) -> int:
    """Accept the model's tokens as far as the draft has them, and one more. Returns its row."""
    if not (chain or branches):
        state.accept_rows(result, (0,), result.tokens(1))
        return 0
    row, token = 0, result.token
    while row < len(chain) and token(row) == chain[row]:
        row += 1
    rows, ids = list(range(row + 1)), result.tokens(row + 1)
    for own_row, branch in enumerate(branches, 1 + len(chain)):  # a parent precedes its children
        if branch.parent_row == rows[-1] and branch.path[-1] == ids[-1]:
            rows.append(own_row)
            ids.append(token(own_row))
    state.accept_rows(result, rows, ids)
    return rows[-1]
