"""Strategies for a causal backbone, whose output at a position predicts the token after it.

The same goes for an adapter's masks. A backbone that has a mask token reads those in place.
"""

import math
from collections.abc import Sequence

from remask.decoding.canvas import Canvas
from remask.decoding.guessing import Guesser, Hint
from remask.decoding.layout import lay_out, rank_additions
from remask.decoding.old_text import SOLID
from remask.decoding.passes import (
    CAUSAL_GRID,
    WIDEST_DRAFT,
    Decoder,
    Offer,
    Pass,
    block_pass,
    causal_pass,
)
from remask.decoding.predictions import Allowed, Predictions, Sampler
from remask.decoding.prefill import catch_up, prefill


def autoregressive(canvas: Canvas, sampler: Sampler) -> Decoder:
    """One token a pass: the baseline, and the text that `self_speculation` keeps."""
    yield from prefill(canvas, sampler)
    while not canvas.finished:
        _check(canvas, [], (yield _checking(canvas, sampler, *canvas.vet([]), [0])))
        yield from catch_up(canvas, sampler)


def self_speculation(
    canvas: Canvas, sampler: Sampler, guesser: Guesser, width: int | None
) -> Decoder:
    """Each pass checks the last guesses, remasks from the first wrong one, and fills new masks."""
    yield from prefill(canvas, sampler)
    most = (width or WIDEST_DRAFT) - 1
    hints: list[Hint] = []
    count, usual = most, float(most)  # the positions granted: last time, and of late
    while not canvas.finished:
        longest = min(most, canvas.room - 1, 1 + 3 * count)  # to propose a guess takes time too
        proposed = guesser.propose(canvas.tokens, hints, canvas.expect(longest), longest)
        guesses, allowed = canvas.vet([guess.token for guess in proposed])
        odds = [guess.odds for guess in proposed[: len(guesses)]]
        additions = rank_additions(odds, guesser.mask_odds(), most, canvas.room, usual)
        leading = [*(addition.mask_after is None for addition in additions), False].index(False)
        count = most if width else (yield Offer([addition.gain for addition in additions], leading))
        usual += (count - usual) / 2
        masks = lay_out(additions[:count])
        guesses = guesses[: len(masks) - 1]

        predictions = yield _checking(canvas, sampler, guesses, allowed[: len(masks)], masks)

        before = len(canvas.tokens)
        right = _check(canvas, guesses, predictions)
        guesser.learn(canvas.tokens[before:])
        first = len(masks) + sum(masks[:right])
        unforced = range(first, first + masks[right])[canvas.settle_forced() :]
        hints = list(map(predictions.candidates, unforced))
        yield from catch_up(canvas, sampler)


def draft_then_check(canvas: Canvas, sampler: Sampler, block_size: int, mask_id: int) -> Decoder:
    """`self_speculation` with a mask token: one pass fills an open block, and the next checks it.

    They can't be one pass, since the block starts with the token that the check settles.
    While the caller's prediction holds, it takes the place of the first.
    """
    yield from prefill(canvas, sampler)
    while not canvas.finished:
        count = min(block_size, canvas.room) - 1
        expected = canvas.expect(count)
        guesses = list(expected.tokens) if expected.matched >= SOLID else []
        if count and canvas.passes and not guesses:
            canvas.draft = [None] * count
            *forced, last = canvas.uncached
            block = [last, *[mask_id] * (block_size - 1)]
            draft = block_pass(canvas.cached, forced, CAUSAL_GRID, block, range(1, 1 + count))
            draft.gated = len(block)
            question = sampler.ask(canvas.tokens, [], range(count)).within(canvas.vet([])[1])
            predictions = yield draft.asking(question)
            guesses = list(map(predictions.token, range(count)))
            canvas.passes += 1
        guesses, allowed = canvas.vet(guesses)
        masks = [0] * (1 + len(guesses))
        _check(canvas, guesses, (yield _checking(canvas, sampler, guesses, allowed, masks)))
        yield from catch_up(canvas, sampler)


def threshold(canvas: Canvas, sampler: Sampler, masks: int, confidence: float) -> Decoder:
    """Lossy: confident guesses settle unchecked, and the first doubtful one on is remasked.

    The masks of a block are filled at once, so penalties count only the text before the block.
    """
    yield from prefill(canvas, sampler)
    while not canvas.finished:
        predictions = yield _checking(canvas, sampler, *canvas.vet([]), [masks])
        _check(canvas, [], predictions)
        for read in range(1, 1 + masks):
            if canvas.settle_forced() or canvas.finished:
                break
            token = canvas.read(predictions, read)
            if math.exp(predictions.logprob(read)) < confidence or not canvas.admits(token.id):
                break
            canvas.settle(token)
        yield from catch_up(canvas, sampler)


def _checking(
    canvas: Canvas, sampler: Sampler, guesses: list[int], allowed: list[Allowed], masks: list[int]
) -> Pass:
    """The pass that checks `guesses`, with `masks[i]` masks after the first i of them."""
    canvas.draft = [*guesses, *[None] * (1 + masks[-1])][: canvas.room]
    offsets = list(range(len(masks)))
    if hints := sum(masks):
        offsets += (at + 1 + slot for at, count in enumerate(masks) for slot in range(count))
    question = sampler.ask(canvas.tokens, guesses, offsets, hints).within(allowed)
    return causal_pass(canvas.cached, canvas.uncached + guesses, masks).asking(question)


def _check(canvas: Canvas, guesses: Sequence[int], predictions: Predictions) -> int:
    """Settle the backbone's tokens up to the first that wasn't guessed. Returns those that were."""
    canvas.passes += 1
    canvas.cached, right = len(canvas.tokens), 0
    while True:
        canvas.settle(token := canvas.read(predictions, right))
        if canvas.finished or right == len(guesses) or token.id != guesses[right]:
            return right
        canvas.cached, right = canvas.cached + 1, right + 1
