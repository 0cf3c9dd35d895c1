"""Decoders for models with a mask token: block after block, or under full attention."""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile

from remask.decoding.denoising import Denoiser, Plan, confidence
from remask.decoding.state import Decoder, DecodingState, Token
from remask.forward import CAUSAL_GRID, BlockGrid, ForwardPass, block_layout, full_layout
from remask.models.families import Decoding
from remask.sampling import Sampler, SamplingRequest


def grids(decoding: Decoding, block_size: int, prompt_length: int) -> tuple[BlockGrid, BlockGrid]:
    """The grid of the blocks that are filled, and the grid on which committed text attends."""
    offset = prompt_length % block_size if decoding.blocks_follow_prompt else 0
    blocks = BlockGrid(block_size, offset)
    return blocks, CAUSAL_GRID if decoding.attention == "causal" else blocks


def by_blocks(state: DecodingState, sampler: Sampler, plan: Plan, decoding: Decoding) -> Decoder:
    """Block diffusion. A finished block is committed to the cache in the next one's first pass."""
    blocks, committed = grids(decoding, plan.block_size, state.prompt_length)
    denoiser = Denoiser(state, sampler, plan)

    def pass_for(block: range, masks: Sequence[int], sampling: SamplingRequest) -> ForwardPass:
        rows = [position - block.start - decoding.shifted for position in masks]
        layout = block_layout(len(block))
        return ForwardPass(block.start, denoiser.ids(block), layout, rows, sampling)

    while not state.finish_reason:
        start = blocks.floor(len(state.tokens))
        stop = start + plan.block_size
        block = range(start, stop if decoding.whole_blocks else min(stop, state.end))
        if decoding.seeded and start == len(state.tokens):
            # The block's first token is predicted by the committed text, in a pass of its own.
            state.canvas = [None]
            last = state.tokens[committed.floor(start - 1) :]
            sampling = sampler.at_offsets(state.tokens, [], [0], state.next_bitmask())
            layout, rows = block_layout(len(last)), [len(last) - 1]
            result = yield ForwardPass(start - len(last), last, layout, rows, sampling, len(last))
            state.accept(state.token_at(result, 0))
        yield from denoiser.fill(block, partial(pass_for, block), shown=block)
        state.accept_forced()


def full_attention(
    state: DecodingState, sampler: Sampler, plan: Plan, decoding: Decoding, dual_cache: bool
) -> Decoder:
    """Every pass sees the prompt, all masks and the suffix, so no KV cache is exact.

    With `dual_cache`, only a block's first pass feeds them all. Its later ones feed the block
    alone, against the first one's keys and values. Those have their positions built in, so the
    block is fed last, which makes all the rest a prefix of the cache.
    """
    denoiser = Denoiser(state, sampler, plan)
    answer = range(state.prompt_length, state.end)
    first_pass: ForwardPass | None = None

    def pass_for(fed: range, masks: Sequence[int], sampling: SamplingRequest) -> ForwardPass:
        nonlocal first_pass
        ids = denoiser.ids(range(answer.stop)) + state.suffix
        context = len(ids) - len(fed) if first_pass else 0
        others = [] if first_pass else [*range(fed.start), *range(fed.stop, len(ids))]
        positions = [*others, *fed]
        rows = [len(others) + max(at - decoding.shifted, 0) - fed.start for at in masks]
        layout, fed_ids = full_layout(context, positions), [ids[at] for at in positions]
        step = ForwardPass(context, fed_ids, layout, rows, sampling, context_pass=first_pass)
        if dual_cache and not first_pass:
            first_pass = step
        return step

    for start in answer[:: plan.block_size]:
        block = range(start, min(start + plan.block_size, answer.stop))
        fed = range(max(start - decoding.shifted, 0), block.stop)
        first_pass = None
        yield from denoiser.fill(block, partial(pass_for, fed), shown=answer)


def threshold_edit(state: DecodingState, sampler: Sampler, plan: Plan, to_edit: float) -> Decoder:
    """LLaDA2.1's decoder: a pass fills masks by a threshold, and also overwrites revealed tokens.

    So no token of a block is final, or streamed as text, until the block ends. `to_edit` is the
    confidence above which another token replaces a revealed one.
    """
    grid, max_post_steps = BlockGrid(plan.block_size), state.request.max_post_steps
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
            if not masks and (post_steps > max_post_steps or state.passes >= last_pass):
                break
            state.canvas = ids[: state.room]
            # A grammar is known as far as the leading tokens follow it, and decides the next one.
            allowed, bitmasks = state.constrain(
                [each.id for each in takewhile(bool, block) if each]
            )
            sampling = sampler.with_fresh_noise(state.tokens, [], len(ids), bitmasks[: len(ids)])
            fed = fixed + [plan.mask_id if id_ is None else id_ for id_ in ids]
            rows = range(len(fixed), plan.block_size)
            result = yield ForwardPass(start, fed, block_layout(plan.block_size), rows, sampling)

            ranks = [confidence(result, row) for row in masks]
            written = {masks[at] for at in plan.rule.reveal(ranks, next(quotas, 1))}
            written |= {
                row
                for row, id_ in enumerate(ids)
                if id_ not in (None, result.token(row)) and confidence(result, row) > to_edit
            }
            if len(allowed) < min(len(bitmasks), len(ids)) and bitmasks[len(allowed)]:
                written.add(len(allowed))
            for row in written:
                block[row] = state.token_at(result, row)
            if not written:
                break
        state.accept_while_allowed([each for each in block if each])
