"""Commits a prompt in chunks, between the passes of other requests."""

from remask.decoding.canvas import Canvas
from remask.decoding.passes import Backlog, Decoder, Grid, block_pass
from remask.decoding.predictions import Sampler


def prefill(canvas: Canvas, sampler: Sampler, grid: Grid) -> Decoder:
    """Commit whole blocks, until the rest of the prompt fits into the decoder's first pass."""
    while True:
        start, length = canvas.cached, len(canvas.tokens)
        allowed = yield Backlog(length - start)
        end = max(grid.floor(start + allowed), grid.next_start(start))
        if start + allowed >= length or end >= length:
            return
        # Its last logits are read only so that a fault shows before the keys are trusted.
        chunk = block_pass(start, canvas.tokens[start:end], grid, [], read=[-1])
        yield chunk.asking(sampler.ask(canvas.tokens, [], [0]))
        canvas.cached = end
