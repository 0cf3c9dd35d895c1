"""Passes that draft and verify a chain on a GPU, without the host reading a result in between.

The drafts, their acceptance and the positions stay on the device: see `Carry`. So each pass can
make its follower while it runs. The host verifies too, from the result, and its word is final.
"""

from typing import NamedTuple, cast

from remask.decoding.state import DecodingState
from remask.decoding.verifier import verify
from remask.forward import MAX_DRAFT_WIDTH, ON_DEVICE, ForwardPass, block_layout, text_layout
from remask.sampling import (
    Action,
    CarriedResult,
    Carry,
    DeviceText,
    Sampler,
    SamplingRequest,
    SamplingResult,
)


class Cursor(NamedTuple):
    """Where the sequence's last token will be when a pass runs: the fields of `Carry`."""

    is_ahead: bool
    last: int
    slack: int = 0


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
        """For the follower of a verifying pass. None near the answer's end, and where it depends
        on the result whether a row is within `min_tokens`."""
        state = self.state
        cursor = Cursor(True, verifying.end, len(verifying.ids) - 1)
        if (room := self.room(cursor)) < least_room:
            return None
        if cursor.slack and (free_from := state.request.min_tokens):
            first = cursor.last + 1 - state.prompt_length
            if first - cursor.slack < free_from < first + min(room, 2 * MAX_DRAFT_WIDTH):
                return None
        return cursor

    def room(self, cursor: Cursor) -> int:
        """The fewest tokens that may still be accepted when the pass runs."""
        return self.state.room - (cursor.last + 1 - len(self.state.tokens))

    def verifying(self, cursor: Cursor, drafts: int) -> ForwardPass:
        """It verifies the first `drafts` tokens of whichever draft the device wrote last."""
        count = 1 + drafts
        sampling = self._sampling(self.sampler, Action.VERIFY, cursor, range(count), 1)
        ids = [self._last_id(cursor), *[ON_DEVICE] * drafts]
        return ForwardPass(cursor.last, ids, text_layout(0, count), range(count), sampling, count)

    def drafting_block(
        self, sampler: Sampler, cursor: Cursor, masks: list[int], count: int, gate: bool
    ) -> ForwardPass:
        """The last token and then `masks`, of which the first `count` are sampled as the draft."""
        sampling = self._sampling(sampler, Action.DRAFT, cursor, range(count), 0)
        ids, layout = [self._last_id(cursor), *masks], block_layout(1 + len(masks), gate)
        return ForwardPass(cursor.last, ids, layout, range(1, 1 + count), sampling)

    def drafting_token(self, sampler: Sampler, cursor: Cursor, place: int) -> ForwardPass:
        """A causal model's pass that adds a token to a draft of `place` tokens."""
        sampling = self._sampling(sampler, Action.DRAFT, cursor, range(place, place + 1), 1)
        return ForwardPass(cursor.last + place, [ON_DEVICE], text_layout(0, 1), range(1), sampling)

    def accept(self, step: ForwardPass, result: SamplingResult) -> ForwardPass | None:
        """Verify on the host. Returns the pass's follower, if the device kept the same tokens."""
        state, chain = self.state, list[int]()
        if len(step.ids) > 1:
            chain, _ = state.constrain(cast("CarriedResult", result).inputs()[1:])
            step.ids[1 : 1 + len(chain)], step.committable = chain, 1 + len(chain)
        verify(state, result, chain)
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
        return sampler.at_offsets(tokens, [], offsets, 0, (), carry)
