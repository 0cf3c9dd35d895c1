"""Fills a window of masks by a rule, whatever kind of pass shows them to the model."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from remask.decoding.canvas import Canvas, Token
from remask.decoding.passes import Decoder, Pass
from remask.decoding.predictions import Predictions, Question, Sampler
from remask.decoding.rules import Rule, certainty, confidence

# Runs a pass, and returns what it predicts for the given positions.
Looking = Generator[Pass, Predictions, Predictions]
Look = Callable[[Sequence[int], Question], Looking]


@dataclass(frozen=True)
class Plan:
    """One request's settings, with its family's defaults filled in."""

    rule: Rule
    mask_id: int
    block_size: int
    sub_block_size: int
    steps_per_block: int
    remask_threshold: float


class _Revealed(NamedTuple):
    token: Token
    doubt: float  # how far its confidence fell short, while it can still be remasked; or 0


class Denoiser:
    """Holds what is revealed but not settled. A mask is a gap here, never an id to compare with."""

    def __init__(self, canvas: Canvas, sampler: Sampler, plan: Plan) -> None:
        self._canvas, self._sampler, self._plan = canvas, sampler, plan
        self._revealed: dict[int, _Revealed] = {}

    def ids(self, positions: range) -> list[int]:
        """The model's input at these positions."""
        settled = self._canvas.tokens[positions.start : positions.stop]
        rest = map(self._revealed.get, positions[len(settled) :])
        return settled + [self._plan.mask_id if each is None else each.token.id for each in rest]

    def fill(self, block: range, look: Look, shown: range) -> Decoder:
        """Settle `block`, a sub-block at a time. `shown` is what a watcher sees of the canvas."""
        plan = self._plan
        self._settle()
        for first in range(block.start, block.stop, plan.sub_block_size):
            window = range(first, min(first + plan.sub_block_size, block.stop))
            yield from self._round(window, len(window), plan.remask_threshold, look, shown)
            if remasked := self._remask():
                yield from self._round(window, remasked, 0, look, shown)

    def _round(
        self, window: range, positions: int, doubt_below: float, look: Look, shown: range
    ) -> Decoder:
        canvas, plan = self._canvas, self._plan
        steps = math.ceil(plan.steps_per_block * positions / plan.block_size)
        quotas = plan.rule.schedule(len(self._masks(window)), positions, steps)
        while not canvas.finished and (masks := self._masks(window)):
            self._show(shown)
            others = [each.token.id for each in self._revealed.values()]
            by_entropy = plan.rule.rank is certainty
            question = self._sampler.ask_afresh(canvas.tokens, others, len(masks), by_entropy)
            # Under a grammar nothing is in doubt, so the first mask follows the settled text.
            _, allowed = canvas.vet([])
            predictions = yield from look(masks, question.within(allowed))
            canvas.passes += 1
            ranks = [plan.rule.rank(predictions, read) for read in range(len(masks))]
            sure = max(self._agreeing(masks, predictions), any(allowed))
            for read in {*plan.rule.reveal(ranks, next(quotas, 1)), *range(sure)}:
                doubt = 0 if read < sure else max(doubt_below - confidence(predictions, read), 0)
                self._revealed[masks[read]] = _Revealed(canvas.read(predictions, read), doubt)
            self._settle()

    def _agreeing(self, masks: list[int], predictions: Predictions) -> int:
        """For how many leading masks the model guesses what the caller's prediction has."""
        first = len(self._canvas.tokens)
        expected = dict(enumerate(self._canvas.expect(masks[-1] + 1 - first).tokens, first))
        differing = (n for n, at in enumerate(masks) if expected.get(at) != predictions.token(n))
        return next(differing, len(masks))

    def _remask(self) -> int:
        """Take back the most doubtful tokens, once. Some must stay, or nothing new is known."""
        doubtful = [at for at, each in self._revealed.items() if each.doubt]
        doubtful.sort(key=lambda at: -self._revealed[at].doubt)
        remasked = set(doubtful[: max(1, self._plan.sub_block_size // 2)])
        self._revealed = {
            at: _Revealed(each.token, 0)
            for at, each in self._revealed.items()
            if at not in remasked
        }
        self._settle()
        return len(remasked)

    def _settle(self) -> None:
        """A token is final, and a stop token ends the answer, once all to its left is final.

        Where the guide overrules a token, all that was revealed with it in view is remasked.
        """
        canvas, revealed = self._canvas, self._revealed
        while not canvas.finished:
            start = len(canvas.tokens)
            canvas.settle_forced()
            for at, forced in enumerate(canvas.tokens[start:], start):
                if at in revealed and revealed.pop(at).token.id != forced:
                    revealed.clear()
            following = revealed.get(len(canvas.tokens))
            if following is None or following.doubt or canvas.finished:
                return
            if not canvas.admits(following.token.id):
                revealed.clear()
                return
            del revealed[len(canvas.tokens)]
            canvas.settle(following.token)

    def _masks(self, window: range) -> list[int]:
        unsettled = range(max(window.start, len(self._canvas.tokens)), window.stop)
        return [position for position in unsettled if position not in self._revealed]

    def _show(self, shown: range) -> None:
        canvas = self._canvas
        if canvas.request.diffusing:
            ahead = map(self._revealed.get, range(len(canvas.tokens), shown.stop)[: canvas.room])
            canvas.draft = [None if each is None else each.token.id for each in ahead]
