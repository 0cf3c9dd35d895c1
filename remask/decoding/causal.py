"""Strategies for a causal backbone, whose output at a position predicts the token after it.

The same goes for an adapter's masks. A backbone that has a mask token reads those in place.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from remask.decoding.canvas import Canvas
from remask.decoding.guessing import Guesser
from remask.decoding.layout import lay_out, rank_additions
from remask.decoding.passes import (
    CAUSAL_GRID,
    WIDEST_DRAFT,
    Decoder,
    Offer,
    block_pass,
    causal_pass,
)
from remask.decoding.prefill import prefill
from remask.decoding.sampling import Sampler, softmax


def autoregressive(canvas: Canvas, sampler: Sampler) -> Decoder:
    """One token a pass: the baseline, and the text that `self_speculation` keeps."""
    yield from prefill(canvas, CAUSAL_GRID)
    while not canvas.finished:
        canvas.draft = [None]
        _check(canvas, sampler, [], (yield causal_pass(canvas.cached, canvas.uncached)))


def self_speculation(
    canvas: Canvas, sampler: Sampler, guesser: Guesser, width: int | None
) -> Decoder:
    """Each pass checks the last guesses, remasks from the first wrong one, and fills new masks."""
    yield from prefill(canvas, CAUSAL_GRID)
    most = (width or WIDEST_DRAFT) - 1
    hints: Sequence[np.ndarray] = ()
    while not canvas.finished:
        proposed = guesser.propose(canvas.tokens, hints, min(most, canvas.room - 1))
        odds = [guess.odds for guess in proposed]
        additions = rank_additions(odds, guesser.mask_odds(), most, canvas.room)
        count = most if width else (yield Offer([addition.gain for addition in additions]))
        masks = lay_out(additions[:count])
        guesses = [guess.token for guess in proposed[: len(masks) - 1]]
        canvas.draft = [*guesses, *[None] * (1 + masks[-1])]

        logits = yield causal_pass(canvas.cached, canvas.uncached + guesses, masks)

        before = len(canvas.tokens)
        right = _check(canvas, sampler, guesses, logits)
        guesser.learn(canvas.tokens[before:])
        first = len(masks) + sum(masks[:right])
        hints = logits[first : first + masks[right]]


def draft_then_check(canvas: Canvas, sampler: Sampler, block_size: int, mask_id: int) -> Decoder:
    """`self_speculation` with a mask token: one pass fills an open block, and the next checks it.

    They can't be one pass, since the block starts with the token that the check settles.
    """
    yield from prefill(canvas, CAUSAL_GRID)
    guesses: list[int] = []
    while True:
        canvas.draft = [*guesses, None]
        check = causal_pass(canvas.cached, canvas.uncached + guesses, [0] * (1 + len(guesses)))
        _check(canvas, sampler, guesses, (yield check))
        if canvas.finished:
            return
        guesses = []
        if count := min(block_size, canvas.room) - 1:
            canvas.draft = [None] * count
            block = [*canvas.uncached, *[mask_id] * (block_size - 1)]
            draft = block_pass(canvas.cached, [], CAUSAL_GRID, block, range(1, 1 + count))
            for logits in (yield replace(draft, gated=len(draft))):
                guesses.append(sampler.choose(logits, canvas.tokens + guesses))
            canvas.passes += 1


def _check(canvas: Canvas, sampler: Sampler, guesses: Sequence[int], logits: np.ndarray) -> int:
    """Settle the backbone's tokens up to the first that wasn't guessed. Returns those that were."""
    canvas.passes += 1
    canvas.cached, right = len(canvas.tokens), 0
    while True:
        token = sampler.choose(logits[right], canvas.tokens)
        canvas.settle(canvas.score(token, logits[right]))
        if canvas.finished or right == len(guesses) or token != guesses[right]:
            return right
        canvas.cached, right = canvas.cached + 1, right + 1


def threshold(canvas: Canvas, sampler: Sampler, masks: int, confidence: float) -> Decoder:
    """Lossy: confident guesses settle unchecked, and the first doubtful one on is remasked."""
    yield from prefill(canvas, CAUSAL_GRID)
    while not canvas.finished:
        canvas.draft = [None] * min(1 + masks, canvas.room)
        predictions = yield causal_pass(canvas.cached, canvas.uncached, [masks])
        canvas.cached = len(canvas.tokens)
        canvas.passes += 1
        for index, logits in enumerate(predictions):
            token = sampler.choose(logits, canvas.tokens)
            if canvas.finished or (index and softmax(logits)[token] < confidence):
                break
            canvas.settle(canvas.score(token, logits))
