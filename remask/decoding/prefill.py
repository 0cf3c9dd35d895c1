"""Commits a prompt in chunks, between the passes of other requests."""

from remask.decoding.canvas import Canvas
from remask.decoding.passes import CAUSAL_GRID, Backlog, Decoder, Grid, block_pass
from remask.decoding.predictions import Sampler

_LONGEST_RIDE = 64  # forced tokens that go into a decoder's next pass


def prefill(
    canvas: Canvas, sampler: Sampler, grid: Grid = CAUSAL_GRID, blocks: Grid = CAUSAL_GRID
) -> Decoder:
    """Commit whole blocks of `grid`, until the rest fits into the decoder's next pass.

    The open one of the `blocks` that the decoder fills is left alone.
    """
    canvas.settle_forced()
    while not canvas.finished:
        start, length = canvas.cached, blocks.floor(len(canvas.tokens))
        allowed = yield Backlog(max(length - start, 0))
        end = max(grid.floor(start + allowed), grid.next_start(start))
        if start + allowed >= length or end >= length:
            return
        # Its last logits are read only so that a fault shows before the keys are trusted.
        chunk = block_pass(start, canvas.tokens[start:end], grid, [], read=[-1])
        yield chunk.asking(sampler.ask(canvas.tokens, [], [0]))
        canvas.cached = end


def catch_up(
    canvas: Canvas, sampler: Sampler, grid: Grid = CAUSAL_GRID, blocks: Grid = CAUSAL_GRID
) -> Decoder:
    """Settle forced text. It rides in the next pass, unless there is a prompt's worth of it."""
    canvas.settle_forced()
    if len(canvas.tokens) - canvas.cached > 2 * blocks.size + _LONGEST_RIDE:
        yield from prefill(canvas, sampler, grid, blocks)
