"""Fills a block of masks by a rule, whatever kind of pass shows them to the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from remask.decoding.rules import Rule, certainty, confidence
from remask.decoding.state import Decoder, DecodingState, Token
from remask.forward import ForwardPass
from remask.sampling import Sampler, SamplingRequest, SamplingResult

# Makes the pass that samples the masks at the given positions.
PassMaker = Callable[[Sequence[int], SamplingRequest], ForwardPass]


@dataclass(frozen=True)
class Plan:
    """One request's settings, with its family's defaults filled in."""

    rule: Rule
    mask_id: int
    block_size: int
    sub_block_size: int
    steps_per_block: int
    remask_threshold: float
    seeded: bool  # each block takes one more pass, for its first token


class _Revealed(NamedTuple):
    token: Token
    doubt: float  # how far its confidence fell short, while it can still be remasked; or 0


class Denoiser:
    """Holds the tokens that are revealed but not accepted. A mask is a gap here, never an id."""

    def __init__(self, state: DecodingState, sampler: Sampler, plan: Plan) -> None:
        self._state, self._sampler, self._plan = state, sampler, plan
        self._revealed: dict[int, _Revealed] = {}

    def ids(self, positions: range) -> list[int]:
        """The model's input at these positions."""
        accepted = self._state.tokens[positions.start : positions.stop]
        rest = map(self._revealed.get, positions[len(accepted) :])
        return accepted + [self._plan.mask_id if each is None else each.token.id for each in rest]

    def fill(self, block: range, pass_for: PassMaker, shown: range) -> Decoder:
        """Fill `block`, a sub-block at a time. `shown` is the canvas that `diffusing` streams."""
        state, plan = self._state, self._plan
        self._accept()
        after = max(len(state.tokens) + state.room - block.stop, 0)
        later_blocks = math.ceil(after / plan.block_size)
        steps = self._steps_for(len(block))
        # What `steps` leaves for denoising, once every later block has its first token.
        max_passes = state.max_passes - later_blocks * plan.seeded
        if max_passes < math.inf:
            steps = min(steps, _share(int(max_passes) - state.passes, block, after, later_blocks))
        for window, own, later in _sub_blocks(block, plan.sub_block_size, steps):
            yield from self._round(window, len(window), own, plan.remask_threshold, pass_for, shown)
            spare = max_passes - state.passes - later - later_blocks
            if remasked := self._remask(spare > 0):
                own = int(min(self._steps_for(remasked), spare))
                yield from self._round(window, remasked, own, 0, pass_for, shown)

    def _steps_for(self, positions: int) -> int:
        return math.ceil(self._plan.steps_per_block * positions / self._plan.block_size)

    def _round(
        self,
        window: range,
        positions: int,
        steps: int,
        doubt_below: float,
        pass_for: PassMaker,
        shown: range,
    ) -> Decoder:
        state, rule = self._state, self._plan.rule
        quotas = rule.schedule(len(self._masks(window)), positions, steps)
        while not state.finish_reason and (masks := self._masks(window)):
            self._show(shown)
            others = [each.token.id for each in self._revealed.values()]
            # Under a grammar nothing is in doubt, so the first mask follows the accepted text.
            bitmasks = state.next_bitmask()
            sampling = self._sampler.with_fresh_noise(
                state.tokens, others, len(masks), rule.rank is certainty, bitmasks, masks
            )
            result = yield pass_for(masks, sampling)
            ranks = [rule.rank(result, row) for row in range(len(masks))]
            sure = max(self._as_predicted(masks, result), any(bitmasks))
            for row in {*rule.reveal(ranks, next(quotas, 1)), *range(sure)}:
                doubt = 0 if row < sure else max(doubt_below - confidence(result, row), 0)
                self._revealed[masks[row]] = _Revealed(state.token_at(result, row), doubt)
            self._accept()

    def _as_predicted(self, masks: list[int], result: SamplingResult) -> int:
        """For how many leading masks the model samples what the request's `prediction` has."""
        first = len(self._state.tokens)
        predicted = dict(enumerate(self._state.predicted(masks[-1] + 1 - first).tokens, first))
        differing = (row for row, at in enumerate(masks) if predicted.get(at) != result.token(row))
        return next(differing, len(masks))

    def _remask(self, has_passes: bool) -> int:
        """Take back the most doubtful tokens, once. Some must stay, or nothing new is known."""
        doubtful = [at for at, each in self._revealed.items() if each.doubt and has_passes]
        doubtful.sort(key=lambda at: -self._revealed[at].doubt)
        remasked = set(doubtful[: max(1, self._plan.sub_block_size // 2)])
        self._revealed = {
            at: _Revealed(each.token, 0)
            for at, each in self._revealed.items()
            if at not in remasked
        }
        self._accept()
        return len(remasked)

    def _accept(self) -> None:
        """A token is final, and a stop token ends the answer, once all to its left is final.

        Where the constraint overrules a token, all that was revealed with it in view is remasked.
        """
        state, revealed = self._state, self._revealed
        while not state.finish_reason:
            start = len(state.tokens)
            state.accept_forced()
            for at, forced in enumerate(state.tokens[start:], start):
                if at in revealed and revealed.pop(at).token.id != forced:
                    revealed.clear()
            following = revealed.get(len(state.tokens))
            if following is None or following.doubt or state.finish_reason:
                return
            if not state.allows(following.token.id):
                revealed.clear()
                return
            del revealed[len(state.tokens)]
            state.accept(following.token)

    def _masks(self, window: range) -> list[int]:
        unaccepted = range(max(window.start, len(self._state.tokens)), window.stop)
        return [position for position in unaccepted if position not in self._revealed]

    def _show(self, shown: range) -> None:
        state = self._state
        if state.request.diffusing:
            ahead = map(self._revealed.get, range(len(state.tokens), shown.stop)[: state.room])
            state.canvas = [None if each is None else each.token.id for each in ahead]


def _sub_blocks(block: range, size: int, steps: int) -> Iterator[tuple[range, int, int]]:
    """Each with its passes, and how many follow it. They grow if `steps` can't give each a pass."""
    starts = block[:: max(size, math.ceil(len(block) / steps))]
    for index, start in enumerate(starts, 1):
        window = range(start, min(start + starts.step, block.stop))
        own = _share(steps, window, block.stop - window.stop, len(starts) - index)
        steps -= own
        yield window, own, len(starts) - index


def _share(steps: int, part: range, positions_after: int, parts_after: int) -> int:
    """The passes for `part`, by its length, which leave at least one for each later part."""
    by_length = math.ceil(steps * len(part) / (len(part) + positions_after))
    return max(min(by_length, steps - parts_after), 1)
