"""The exact strategies on a GPU that runs a step ahead. They give the same text as on the host.

Drafts, their acceptance and the positions stay on the device (see `Carry`), so a pass can make its
follower while it runs. The host verifies each draft again from the result, and that is final.
"""

from bisect import bisect_right
from collections.abc import Generator, Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, cast

from remask.decoding.drafters.base import AcceptanceStats
from remask.decoding.drafters.counts import COPY, DRAFTER, DraftCounts, Verified
from remask.decoding.drafters.dflash import Block
from remask.decoding.drafters.lookup import NGRAM_RATES
from remask.decoding.prediction import RELIABLE_MATCH
from remask.decoding.state import Decoder, DecodingState
from remask.decoding.verifier import verify
from remask.forward import (
    MAX_DRAFT_WIDTH,
    ON_DEVICE,
    DraftPass,
    ForwardPass,
    SpeculativePass,
    block_layout,
    text_layout,
)
from remask.sampling import (
    Action,
    CarriedResult,
    Carry,
    DeviceText,
    Sampler,
    SamplingRequest,
    SamplingResult,
)

_USUAL_RATE = 0.75  # of a drafter with weights, until it is measured
_LEAST_CHANCE = 0.03  # a draft ends once it is less likely than this to be accepted whole
_COUNTED_CHANCE = 0.2  # a block's pass is priced by the places that are this likely
_WIDENING = 4  # the most positions by which a repeated pass is wider than the pass before it
_MATCH_LEVELS = [
    max(n for n in NGRAM_RATES if n <= length) for length in range(MAX_DRAFT_WIDTH + 1)
]


class Cursor(NamedTuple):
    """Where the sequence's last token will be when a pass runs: the fields of `Carry`."""

    is_ahead: bool
    last: int
    slack: int = 0
    # A repeated pass is laid out for its last run. The runs before that keep up to `reach` tokens.
    repeats: int = 1
    reach: int = 0


class DeviceChains:
    """Makes one sequence's passes, for its own model and for a drafter's."""

    def __init__(self, state: DecodingState, sampler: Sampler, looks_up: bool = False) -> None:
        self.state, self.sampler = state, sampler
        self.text = DeviceText(state.tokens)
        if looks_up:
            self.text = DeviceText(state.tokens, state.prediction, state.request.copy_guesses)

    def now(self) -> Cursor:
        return Cursor(False, len(self.state.tokens) - 1)

    def after(self, verifying: ForwardPass, least_room: int = 1) -> Cursor | None:
        """The cursor of a verifying pass's follower. None near the answer's end, and if only the
        result can tell whether a row is within `min_tokens`."""
        state = self.state
        runs, count = verifying.repeats, len(verifying.ids)
        cursor = Cursor(True, verifying.context + runs * count, runs * (count - 1))
        if (room := self.room(cursor)) < least_room:
            return None
        if cursor.slack and (free_from := state.request.min_tokens):
            first = cursor.last + 1 - state.prompt_length
            if first - cursor.slack < free_from < first + min(room, 2 * MAX_DRAFT_WIDTH):
                return None
        return cursor

    def repeated(self, cursor: Cursor, repeats: int, width: int) -> Cursor:
        """For a pass of up to `width` positions that runs `repeats` times, if the request allows.

        Penalties and `min_tokens` don't, since the host prepares them for one run.
        """
        state, reach = self.state, (repeats - 1) * width
        is_held_back = len(state.tokens) - state.prompt_length < state.request.min_tokens
        if self.sampler.has_penalties or is_held_back:
            return cursor
        return Cursor(True, cursor.last + reach, cursor.slack + reach, repeats, reach)

    def room(self, cursor: Cursor) -> int:
        """The fewest tokens that may still be accepted when the pass first runs."""
        return self.state.end - cursor.last + cursor.reach - 1

    def verifying(self, cursor: Cursor, drafts: int) -> ForwardPass:
        """A pass that verifies the first `drafts` tokens of the device's latest draft."""
        count = 1 + drafts
        sampling = self._sampling(self.sampler, Action.VERIFY, cursor, range(count), 1)
        ids = [self._last_id(cursor), *[ON_DEVICE] * drafts]
        layout, rows = text_layout(0, count), range(count)
        return ForwardPass(cursor.last, ids, layout, rows, sampling, count, repeats=cursor.repeats)

    def drafting_block(
        self, sampler: Sampler, cursor: Cursor, block: Block, count: int, gate: bool
    ) -> ForwardPass:
        """The last token and then the block's masks, for a draft of `count` tokens."""
        rows, ids = block.rows(count), [self._last_id(cursor), *block.masks]
        sampling = self._sampling(sampler, Action.DRAFT, cursor, range(len(rows)), 1 - rows.start)
        return ForwardPass(cursor.last, ids, block_layout(len(ids), gate), rows, sampling)

    def drafting_token(self, sampler: Sampler, cursor: Cursor, place: int) -> ForwardPass:
        """A causal model's pass that adds a token to a draft of `place` tokens."""
        sampling = self._sampling(sampler, Action.DRAFT, cursor, range(place, place + 1), 1)
        return ForwardPass(cursor.last + place, [ON_DEVICE], text_layout(0, 1), range(1), sampling)

    def accept(self, step: ForwardPass, result: SamplingResult) -> ForwardPass | None:
        """Verify on the host. Returns the pass's follower, if the device kept the same tokens."""
        state, chain, carried = self.state, list[int](), cast("CarriedResult", result)
        if len(step.ids) > 1 or step.repeats > 1:
            chain, _ = state.constrain(carried.inputs()[1:])
            step.ids[1 : 1 + len(chain)], step.committable = chain, 1 + len(chain)
        verify(state, result, chain)
        if step.repeats > 1:  # runs after the end of the answer don't count
            gained = len(state.tokens) - step.context - 1 - (state.finish_reason == "length")
            state.passes += bisect_right([*accumulate(carried.kept()[:-1])], gained)
        if state.accept_forced() or not (follower := step.follower):
            return None
        follower.context, follower.ids[0] = len(state.tokens) - 1, state.tokens[-1]
        return follower

    def _last_id(self, cursor: Cursor) -> int:
        tokens = self.state.tokens
        return tokens[-1] if cursor.last < len(tokens) else ON_DEVICE

    def _sampling(
        self, sampler: Sampler, action: Action, cursor: Cursor, places: range, offset: int
    ) -> SamplingRequest:
        tokens = self.state.tokens
        unread = cursor.last + 1 - len(tokens)
        offsets = range(unread + places.start, unread + places.stop)
        carry = Carry(action, self.text, cursor.is_ahead, cursor.last, cursor.slack, offset)
        return sampler.at_offsets(tokens, [], offsets, carry=carry)


def autoregressive(state: DecodingState, sampler: Sampler) -> Decoder:
    chains = DeviceChains(state, sampler)

    def follow(running: ForwardPass, repeats: int) -> ForwardPass | None:
        cursor = chains.after(running)
        return cursor and chains.verifying(chains.repeated(cursor, repeats, 1), 0)

    queued = None
    while not state.finish_reason:
        step = queued or chains.verifying(chains.now(), 0)
        step.follow = follow
        queued = chains.accept(step, (yield step))


def draft_then_verify(
    state: DecodingState, sampler: Sampler, block_size: int, mask_id: int
) -> Decoder:
    """Drafting and verifying passes in turn. While a `prediction` holds, it is the draft."""
    chains = DeviceChains(state, sampler, looks_up=bool(state.prediction))
    chains.text.copies, masks, is_predicted = False, [mask_id] * (block_size - 1), False

    def start_round(cursor: Cursor) -> ForwardPass:
        count = min(block_size, chains.room(cursor)) - 1
        if is_predicted or not count:
            return chains.verifying(cursor, count)
        return chains.drafting_block(sampler, cursor, Block(masks), count, gate=True)

    def after_verifying(running: ForwardPass, repeats: int) -> ForwardPass | None:
        cursor = chains.after(running, least_room=block_size)
        return cursor and start_round(cursor)

    def after_drafting(running: ForwardPass, repeats: int) -> ForwardPass:
        return chains.verifying(Cursor(True, running.context), len(running.logit_indices))

    step = start_round(chains.now()) if state.passes else chains.verifying(chains.now(), 0)
    while not state.finish_reason:
        if not step.committable:
            step.follow = after_drafting
            yield step
            step = step.follower or chains.verifying(chains.now(), len(step.logit_indices))
        step.follow = after_verifying
        result = cast("CarriedResult", (yield step))
        queued = chains.accept(step, result)
        is_predicted = result.matched() >= RELIABLE_MATCH
        if not state.finish_reason:
            step = queued or start_round(chains.now())


class DeviceDrafter(NamedTuple):
    """A drafter with weights: one pass over `block`, or without masks a pass for each token."""

    sampler: Sampler
    block: Block
    gate: bool = False


def self_speculation(
    state: DecodingState,
    sampler: Sampler,
    drafter: DeviceDrafter | None,
    acceptance: AcceptanceStats,
    counts: DraftCounts,
) -> Decoder:
    """Each draft comes from n-gram lookup or from the drafter, whichever promises more."""
    speculation = _Speculation(DeviceChains(state, sampler, looks_up=True), drafter, acceptance)
    chains, queued = speculation.chains, None
    while not state.finish_reason:
        step = cast("_ChainPass", queued or _ChainPass(speculation, chains.now()))
        result = cast("CarriedResult", (yield step))
        before, passes = len(state.tokens), state.passes
        queued = chains.accept(step, result)
        gained = len(state.tokens) - before
        gains = result.kept() or [gained]
        speculation.observe(step, gains, result.matched())
        if step.source and (drafts := len(step.logit_indices) - 1):
            runs = 1 + state.passes - passes  # without those after the end of the answer
            accepted = sum(max(gain - 1, 0) for gain in gains[:runs])
            accepted = min(accepted, gained - runs + 1)
            counts.add(state, step.source.name, Verified(runs, runs * drafts, accepted))


class _Source(NamedTuple):
    kind: Hashable
    prior: float
    name: str = COPY


class _Speculation:
    """The host hasn't seen a draft when it chooses the width, so it goes by past acceptance: one
    rate for a draft's first token, and one for the later ones."""

    def __init__(
        self, chains: DeviceChains, drafter: DeviceDrafter | None, acceptance: AcceptanceStats
    ) -> None:
        self.chains, self._drafter, self._acceptance = chains, drafter, acceptance
        self.width, self._is_greedy = chains.state.request.width, chains.sampler.is_greedy
        self._of_drafter = _Source(("drafter", self._is_greedy), _USUAL_RATE, DRAFTER)
        self._can_copy = bool(chains.text.copies or chains.text.prediction)
        self._matched = RELIABLE_MATCH if chains.text.prediction else 0

    def follow(self, running: ForwardPass, repeats: int) -> ForwardPass | None:
        cursor = self.chains.after(running, least_room=self.width or 1)
        width = self.width or min(len(running.ids) + _WIDENING, MAX_DRAFT_WIDTH)
        return cursor and _ChainPass(self, self.chains.repeated(cursor, repeats, width))

    def propose(
        self, cursor: Cursor
    ) -> Generator[DraftPass, SamplingResult | None, tuple[_Source, Sequence[float]]]:
        """The source of the draft that will be on the device, and each of its tokens' chances."""
        chains, state = self.chains, self.chains.state
        widest = cursor.reach // (cursor.repeats - 1) if cursor.reach else MAX_DRAFT_WIDTH
        most = min(self.width or widest, chains.room(cursor)) - 1
        if cursor.last < state.prompt_length:  # the device has no draft before the first pass
            most = 0
        # For a follower, the match that is known is that of the draft before.
        level = _MATCH_LEVELS[self._matched]
        prior = NGRAM_RATES[max(level, cursor.is_ahead)]
        lookup = _Source(("lookup", self._is_greedy, cursor.is_ahead, level), prior)
        copied = self._chances(lookup, most) if self._can_copy and prior else ()
        if not (drafter := self._drafter):
            return lookup, copied
        chances = self._chances(self._of_drafter, min(most, drafter.block.guesses or most))
        if not chances or (sum(chances) <= sum(copied) and not self.width):
            return lookup, copied
        drafted = yield from self._draft(drafter, cursor, chances)
        return (self._of_drafter, chances[:drafted]) if drafted else (lookup, copied)

    def observe(self, step: "_ChainPass", gains: Sequence[int], matched: int) -> None:
        """`gains` has the tokens from each run of the pass: its accepted drafts, and one more."""
        self._matched, drafts = matched, len(step.logit_indices) - 1
        record = self._acceptance.record
        if drafts and step.source:
            accepted = [gain - 1 for gain in gains if gain > 1]
            record((step.source.kind, 0), len(accepted), len(gains))
            if accepted and drafts > 1:
                tried = sum(accepted) - accepted.count(drafts)
                record((step.source.kind, 1), sum(accepted) - len(accepted), tried)
        if self._drafter and step.source is not self._of_drafter:
            for place in (0, 1):  # or a bad stretch would stop its drafting for good
                record((self._of_drafter.kind, place), _USUAL_RATE / 8, 1 / 8)

    def _chances(self, source: _Source, most: int) -> Sequence[float]:
        rate, (kind, prior, _) = self._acceptance.rate, source
        first, later = round(rate((kind, 0), prior), 2), round(rate((kind, 1), prior), 2)
        return _chances(first, later, 0 if self.width else _LEAST_CHANCE)[:most]

    def _draft(
        self, drafter: DeviceDrafter, cursor: Cursor, chances: Sequence[float]
    ) -> Generator[DraftPass, SamplingResult | None, int]:
        """Returns how many tokens the passes that were queued will draft."""
        chains, tokens, (sampler, block, gate) = self.chains, self.chains.state.tokens, drafter
        if block.masks:
            step = chains.drafting_block(sampler, cursor, block, len(chances), gate)
            likely = [chance for chance in chances if chance >= _COUNTED_CHANCE] or chances[:1]
            is_queued = yield DraftPass(step, tokens, sum(likely), len(likely))
            return len(chances) if is_queued else 0
        for place, chance in enumerate(chances):
            step = chains.drafting_token(sampler, cursor, place)
            if not (yield DraftPass(step, tokens, chance, 1, sum(chances[:place]), place)):
                return place
        return len(chances)


class _ChainPass(SpeculativePass):
    def __init__(self, speculation: _Speculation, cursor: Cursor) -> None:
        self._speculation, self._cursor = speculation, cursor
        self.gains, self.leading_drafts, self.is_fixed = (), 0, bool(speculation.width)
        self.source: _Source | None = None
        self.widen(0)

    def propose(self) -> Generator[DraftPass, SamplingResult | None, None]:
        self.source, self.gains = yield from self._speculation.propose(self._cursor)
        self.leading_drafts = len(self.gains)

    def widen(self, extra: int) -> None:
        new = self._speculation.chains.verifying(self._cursor, extra)
        super().__init__(
            new.context, new.ids, new.layout, new.logit_indices, new.sampling, new.committable
        )
        self.follow, self.repeats = self._speculation.follow, new.repeats


@lru_cache(maxsize=4096)
def _chances(first: float, later: float, least: float) -> tuple[float, ...]:
    every = (first * later**place for place in range(MAX_DRAFT_WIDTH - 1))
    return tuple(chance for chance in every if chance >= least)
