"""Strategies for a causal backbone whose masks, if it has any, are filled by an adapter.

The output at a position predicts the token after it, for masks as for text.
"""

from collections.abc import Sequence

import numpy as np

from remask.decoding.canvas import Canvas
from remask.decoding.guessing import Guesser
from remask.decoding.layout import lay_out, rank_additions
from remask.decoding.passes import WIDEST_DRAFT, Backlog, Decoder, Offer, causal_pass
from remask.decoding.sampling import Sampler, softmax


def prefill(canvas: Canvas) -> Decoder:
    """Commit the prompt a chunk at a time, until the rest fits into the first real pass."""
    while True:
        waiting = canvas.uncached
        allowed = yield Backlog(len(waiting))
        if allowed >= len(waiting):
            return
        yield causal_pass(canvas.cached, waiting[:allowed])
        canvas.cached += allowed


def autoregressive(canvas: Canvas, sampler: Sampler) -> Decoder:
    """One token a pass: the baseline, and the text that `self_speculation` keeps."""
    yield from prefill(canvas)
    while not canvas.finished:
        canvas.draft = [None]
        (logits,) = yield causal_pass(canvas.cached, canvas.uncached)
        canvas.cached = len(canvas.tokens)
        canvas.passes += 1
        canvas.settle(sampler.choose(logits, canvas.tokens), logits)


def self_speculation(
    canvas: Canvas, sampler: Sampler, guesser: Guesser, width: int | None
) -> Decoder:
    """Each pass checks the last guesses, remasks from the first wrong one, and fills new masks."""
    yield from prefill(canvas)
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

        canvas.passes += 1
        before = len(canvas.tokens)
        right = _check(canvas, sampler, guesses, logits)
        canvas.cached = before + right
        guesser.learn(canvas.tokens[before:])
        first = len(masks) + sum(masks[:right])
        hints = logits[first : first + masks[right]]


def _check(canvas: Canvas, sampler: Sampler, guesses: Sequence[int], logits: np.ndarray) -> int:
    """Settle the backbone's tokens up to the first that wasn't guessed. Returns those that were."""
    right = 0
    while True:
        token = sampler.choose(logits[right], canvas.tokens)
        canvas.settle(token, logits[right])
        if canvas.finished or right == len(guesses) or token != guesses[right]:
            return right
        right += 1


def threshold(canvas: Canvas, sampler: Sampler, masks: int, confidence: float) -> Decoder:
    """Lossy: confident guesses settle unchecked, and the first doubtful one on is remasked."""
    yield from prefill(canvas)
    while not canvas.finished:
        canvas.draft = [None] * min(1 + masks, canvas.room)
        predictions = yield causal_pass(canvas.cached, canvas.uncached, [masks])
        canvas.cached = len(canvas.tokens)
        canvas.passes += 1
        for index, logits in enumerate(predictions):
            token = sampler.choose(logits, canvas.tokens)
            if canvas.finished or (index and softmax(logits)[token] < confidence):
                break
            canvas.settle(token, logits)
