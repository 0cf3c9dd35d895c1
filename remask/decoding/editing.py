"""LLaDA2.1's decoder: a pass fills masks by a threshold, and also overwrites revealed tokens."""

from itertools import takewhile
from typing import NamedTuple

from remask.decoding.denoising import Plan
from remask.decoding.rules import confidence
from remask.decoding.state import Decoder, DecodingState, Token
from remask.forward import BlockGrid, ForwardPass, block_layout
from remask.sampling import Sampler


class Editing(NamedTuple):
    threshold: float  # the confidence above which another token replaces a revealed one
    max_post_steps: int  # passes over a block that has no masks left


def threshold_edit(state: DecodingState, sampler: Sampler, plan: Plan, editing: Editing) -> Decoder:
    """No token of a block is final, or streamed as text, until the block ends."""
    grid = BlockGrid(plan.block_size)
    while not state.finish_reason:
        start = grid.floor(len(state.tokens))
        fixed = state.tokens[start:]
        block: list[Token | None] = [None] * (plan.block_size - len(fixed))
        last_pass = state.passes + state.passes_for_block(len(block), plan.block_size)
        steps = int(min(plan.steps_per_block, last_pass - state.passes))
        quotas, post_steps = plan.rule.schedule(len(block), plan.block_size, steps), 0
        while True:
            ids = [None if each is None else each.id for each in block]
            masks = [row for row, id_ in enumerate(ids) if id_ is None]
            post_steps += not masks
            if not masks and (post_steps > editing.max_post_steps or state.passes >= last_pass):
                break
            state.canvas = ids[: state.room]
            # A grammar is known as far as the leading tokens follow it, and decides the next one.
            allowed, bitmasks = state.constrain(
                [each.id for each in takewhile(bool, block) if each]
            )
            sampling = sampler.with_fresh_noise(
                state.tokens, [], len(ids), False, bitmasks[: len(ids)]
            )
            fed = fixed + [plan.mask_id if id_ is None else id_ for id_ in ids]
            rows = range(len(fixed), plan.block_size)
            result = yield ForwardPass(start, fed, block_layout(plan.block_size), rows, sampling)

            ranks = [confidence(result, row) for row in masks]
            written = {masks[at] for at in plan.rule.reveal(ranks, next(quotas, 1))}
            written |= {
                row
                for row, id_ in enumerate(ids)
                if id_ not in (None, result.token(row))
                and confidence(result, row) > editing.threshold
            }
            if len(allowed) < min(len(bitmasks), len(ids)) and bitmasks[len(allowed)]:
                written.add(len(allowed))
            for row in written:
                block[row] = state.token_at(result, row)
            if not written:
                break
        state.accept_while_allowed([each for each in block if each])
