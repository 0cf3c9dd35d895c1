"""Decoders for models with a mask token: block after block over a cache, or over a whole canvas."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from remask.decoding.canvas import Canvas
from remask.decoding.denoising import Denoiser, Looking, Plan
from remask.decoding.passes import CAUSAL_GRID, Decoder, Grid, Pass, block_pass
from remask.decoding.predictions import Question, Sampler
from remask.decoding.prefill import catch_up, prefill
from remask_export import Decoding


def grids(decoding: Decoding, block_size: int, prompt_length: int) -> tuple[Grid, Grid]:
    """The grid of the blocks that are filled, and that on which settled text sees itself."""
    blocks = Grid(block_size, prompt_length % block_size if decoding.blocks_follow_prompt else 0)
    return blocks, CAUSAL_GRID if decoding.attention == "causal" else blocks


def by_blocks(canvas: Canvas, sampler: Sampler, plan: Plan, decoding: Decoding) -> Decoder:
    """The cache is exact. A finished block is committed in the next block's first pass."""
    blocks, settled = grids(decoding, plan.block_size, canvas.prompt_length)
    denoiser = Denoiser(canvas, sampler, plan)
    end = len(canvas.tokens) + canvas.room

    def look(block: range, masks: Sequence[int], question: Question) -> Looking:
        read = [position - block.start - decoding.shifted for position in masks]
        uncommitted = canvas.tokens[canvas.cached : block.start]
        step = block_pass(canvas.cached, uncommitted, settled, denoiser.ids(block), read)
        predictions = yield step.asking(question)
        canvas.cached = block.start
        return predictions

    yield from prefill(canvas, sampler, settled, blocks)
    while not canvas.finished:
        start = blocks.floor(len(canvas.tokens))
        stop = start + plan.block_size
        block = range(start, stop if decoding.whole_blocks else min(stop, end))
        if decoding.seeded and start == len(canvas.tokens):
            # The block needs the commit's output, so here the commit is a pass of its own.
            canvas.draft = [None]
            commit = block_pass(canvas.cached, canvas.uncached, settled, [], read=[-1])
            question = sampler.ask(canvas.tokens, [], [0]).within(canvas.vet([])[1])
            predictions = yield commit.asking(question)
            canvas.cached = start
            canvas.passes += 1
            canvas.settle(canvas.read(predictions, 0))
        yield from denoiser.fill(block, partial(look, block), shown=block)
        yield from catch_up(canvas, sampler, settled, blocks)


def whole_canvas(
    canvas: Canvas, sampler: Sampler, plan: Plan, decoding: Decoding, dual_cache: bool
) -> Decoder:
    """Every pass sees the prompt, all masks and the suffix, so no cache is exact.

    With `dual_cache`, only a block's first pass feeds them all. Its later ones feed the block
    alone, against the first one's keys and values. Those have their positions built in, so the
    block is fed last, which makes all the rest a prefix of the cache.
    """
    denoiser = Denoiser(canvas, sampler, plan)
    answer = range(len(canvas.tokens), len(canvas.tokens) + canvas.room)

    def look(fed: range, masks: Sequence[int], question: Question) -> Looking:
        ids = denoiser.ids(range(answer.stop)) + canvas.suffix
        others = [] if canvas.cached else [*range(fed.start), *range(fed.stop, len(ids))]
        positions = [*others, *fed]
        read = [len(others) + max(at - decoding.shifted, 0) - fed.start for at in masks]
        pattern = np.ones((len(positions), len(positions)), bool)
        step = Pass(canvas.cached, [ids[at] for at in positions], positions, pattern, read)
        predictions = yield step.asking(question)
        canvas.cached = len(ids) - len(fed) if dual_cache else 0
        return predictions

    for start in answer[:: plan.block_size]:
        block = range(start, min(start + plan.block_size, answer.stop))
        fed = range(max(start - decoding.shifted, 0), block.stop)
        canvas.cached = 0
        yield from denoiser.fill(block, partial(look, fed), shown=answer)
