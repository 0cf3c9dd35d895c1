"""Fills a block of masks by a rule, whatever kind of pass shows them to the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise, repeat
from typing import NamedTuple, cast

import numpy as np

from remask.decoding.state import Decoder, DecodingState, Token
from remask.forward import MOST_CARRIED_ROWS, ON_DEVICE, ForwardPass
from remask.sampling import (
    Action,
    CarriedResult,
    Carry,
    DeviceText,
    Sampler,
    SamplingRequest,
    SamplingResult,
)

# Makes the pass that samples the masks at the given positions.
PassMaker = Callable[[Sequence[int], SamplingRequest], ForwardPass]

# A threshold can fill a block in any pass, and a follower would then be wasted. So there is one
# only while this many times the usual reveals of a pass are still masked.
_FOLLOWER_MARGIN = 2.5

_LAST_TIME = 0.001  # where Dream's schedule ends

# Takes the masks to fill, the positions that they are among, and the steps. Yields each pass's
# quota, which is never 0: a pass that revealed nothing would only be run again.
Schedule = Callable[[int, int, int], Iterator[int]]


def even_schedule(masks: int, positions: int, steps: int) -> Iterator[int]:
    """LLaDA's and SDAR's: equal shares, with the remainder in the first steps."""
    for step in range(min(steps, positions)):
        yield positions // steps + (step < positions % steps)


def time_schedule(masks: int, positions: int, steps: int) -> Iterator[int]:
    """Dream's: time falls evenly from 1, and each step reveals its share of what is left."""
    times = np.linspace(1, _LAST_TIME, steps + 1)
    for share in (1 - times[1:-1] / times[:-2]).tolist():
        if count := int(masks * share):
            yield count
            masks -= count
    yield masks


def confidence(result: SamplingResult, row: int) -> float:
    return math.exp(result.logprob(row))


def certainty(result: SamplingResult, row: int) -> float:
    return -result.entropy(row)


class Rule(NamedTuple):
    """Which masks a pass reveals: the best by `rank`, and as many as `schedule` says."""

    rank: Callable[[SamplingResult, int], float]
    schedule: Schedule
    threshold: float = np.inf  # all masks that rank above it are revealed, beyond the quota

    def reveal(self, ranks: list[float], quota: int) -> list[int]:
        """Indices into `ranks`. Among equals, the leftmost goes first."""
        count = max(quota, sum(rank > self.threshold for rank in ranks))
        return sorted(range(len(ranks)), key=lambda index: -ranks[index])[:count]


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
    shifted: bool = False  # a mask is predicted by the position before it
    runs_ahead: bool = False  # the runtime can queue a pass before the last one's result


class _Revealed(NamedTuple):
    token: Token
    doubt: float  # how far its confidence fell short, while it can still be remasked; or 0


class Denoiser:
    """Fills blocks, and holds their revealed tokens by position until they are accepted."""

    def __init__(self, state: DecodingState, sampler: Sampler, plan: Plan) -> None:
        self._state, self._sampler, self._plan = state, sampler, plan
        self._revealed: dict[int, _Revealed] = {}
        self._text, self._usual_reveals = DeviceText(state.tokens), 2.0

    def ids(self, positions: range) -> list[int]:
        """The model's input at these positions."""
        accepted = self._state.tokens[positions.start : positions.stop]
        rest = map(self._revealed.get, positions[len(accepted) :])
        return accepted + [self._plan.mask_id if each is None else each.token.id for each in rest]

    def fill(self, block: range, pass_for: PassMaker, shown: range) -> Decoder:
        """Fill `block`, a sub-block at a time. `shown` is the canvas that `diffusing` streams."""
        state, plan = self._state, self._plan
        self._accept()
        after = max(state.end - block.stop, 0)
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
        schedule = rule.schedule(len(self._masks(window)), positions, steps)
        quotas, queued = pairwise(chain(schedule, repeat(1))), None
        while not state.finish_reason and (masks := self._masks(window)):
            self._show(shown)
            others = [each.token.id for each in self._revealed.values()]
            # Under a grammar nothing is in doubt, so the first mask follows the accepted text.
            bitmasks = state.next_bitmask()
            sampling = self._sampler.with_fresh_noise(
                state.tokens, others, len(masks), bitmasks, masks
            )
            step, (quota, next_quota) = queued or pass_for(masks, sampling), next(quotas)
            if queued or self._can_run_ahead(step):
                step.sampling = step.sampling if queued else self._carried(sampling, quota, False)
                step.follow = partial(self._follow, pass_for, masks, sampling, quota, next_quota)
            result = yield step
            ranks = [rule.rank(result, row) for row in range(len(masks))]
            sure = max(self._as_predicted(masks, result), any(bitmasks))
            rows = {*rule.reveal(ranks, quota), *range(sure)}
            for row in rows:
                doubt = 0 if row < sure else max(doubt_below - confidence(result, row), 0)
                self._revealed[masks[row]] = _Revealed(state.token_at(result, row), doubt)
            self._usual_reveals += (len(rows) - self._usual_reveals) / 8
            has_forced, queued = self._accept(), step.follower
            if queued:
                on_device = cast("CarriedResult", result).revealed() & set(range(len(masks)))
                queued = None if has_forced or on_device != rows else queued

    def _can_run_ahead(self, step: ForwardPass) -> bool:
        """False with penalties or a prediction, which depend on what the last pass revealed."""
        state = self._state
        if not self._plan.runs_ahead or self._sampler.has_penalties or state.prediction:
            return False
        return state.can_run_ahead and len(step.ids) - step.logit_indices[0] <= MOST_CARRIED_ROWS

    def _carried(self, sampling: SamplingRequest, quota: int, is_ahead: bool) -> SamplingRequest:
        rule = self._plan.rule
        carry = Carry(
            Action.REVEAL,
            self._text,
            is_ahead,
            offset=self._plan.shifted,
            quota=quota,
            threshold=math.log(rule.threshold) if rule.threshold > 0 else -math.inf,
            by_entropy=rule.rank is certainty,
        )
        return sampling._replace(carry=carry)

    def _follow(
        self,
        pass_for: PassMaker,
        masks: list[int],
        sampling: SamplingRequest,
        quota: int,
        next_quota: int,
        running: ForwardPass,
        repeats: int,
    ) -> ForwardPass | None:
        """The next pass over the same masks. The device gives its rows to those that are left."""
        has_threshold = self._plan.rule.threshold < math.inf
        if len(masks) <= max(quota, has_threshold * _FOLLOWER_MARGIN * self._usual_reveals):
            return None
        if len(set(sampling.bitmasks)) > 1:  # `min_tokens` ends among the masks
            return None
        first_key, rows = sampling.noise_keys[-1] + 1, len(masks) - quota
        sampling = sampling._replace(noise_keys=range(first_key, first_key + rows))
        step = pass_for(masks, self._carried(sampling, next_quota, True))
        for index in step.logit_indices:
            step.ids[index + self._plan.shifted] = ON_DEVICE
        step.logit_indices = step.logit_indices[:rows]
        return step

    def _as_predicted(self, masks: list[int], result: SamplingResult) -> int:
        """For how many leading masks the model samples what the request's `prediction` has."""
        first = len(self._state.tokens)
        predicted = dict(enumerate(self._state.predicted(masks[-1] + 1 - first).tokens, first))
        differing = (row for row, at in enumerate(masks) if predicted.get(at) != result.token(row))
        return next(differing, len(masks))

    def _remask(self, has_passes: bool) -> int:
        """Remask the least confident tokens, once. Some stay, or a retry would see nothing new."""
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

    def _accept(self) -> bool:
        """A token is final, and a stop token ends the answer, once all to its left is final.

        Where the constraint overrules a token, all that was revealed with it in view is remasked.
        Returns whether it forced a token.
        """
        state, revealed, forced_tokens = self._state, self._revealed, 0
        while not state.finish_reason:
            start = len(state.tokens)
            forced_tokens += state.accept_forced()
            for at, forced in enumerate(state.tokens[start:], start):
                if at in revealed and revealed.pop(at).token.id != forced:
                    revealed.clear()
            following = revealed.get(len(state.tokens))
            if following is None or following.doubt or state.finish_reason:
                break
            if not state.allows(following.token.id):
                revealed.clear()
                break
            del revealed[len(state.tokens)]
            state.accept(following.token)
        return forced_tokens > 0

    def _masks(self, window: range) -> list[int]:
        unaccepted = range(max(window.start, len(self._state.tokens)), window.stop)
        return [position for position in unaccepted if position not in self._revealed]

    def _show(self, shown: range) -> None:
        state = self._state
        if state.request.diffusing:
            ahead = map(self._revealed.get, range(len(state.tokens), shown.stop)[: state.room])
            state.canvas = [None if each is None else each.token.id for each in ahead]


def _sub_blocks(block: range, size: int, steps: int) -> Iterator[tuple[range, int, int]]:
    """Yields each sub-block, its passes, and the number of later sub-blocks.

    Sub-blocks are made larger if `steps` is too few to give each a pass.
    """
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
