"""Drafts a block in one pass of a DFlash head, whose context is the target's hidden states."""

from collections.abc import Sequence

from remask.decoding.drafters.base import (
    AcceptanceStats,
    Draft,
    Drafter,
    DraftToken,
    Proposal,
    confidence_level,
    shares_of,
)
from remask.decoding.state import DecodingState
from remask.forward import DraftPass, ForwardPass, block_layout
from remask.sampling import Candidates, Sampler

_USUAL_RATE = 0.75
_LEAST_CHANCE = 0.2  # of a place that is counted on to be verified


class DFlashDrafter:
    """Drafts only chains, since an accepted branch would leave a gap in the head's context."""

    def __init__(
        self,
        block_size: int,
        mask_id: int,
        from_text: Drafter,
        sampler: Sampler,
        acceptance: AcceptanceStats,
    ) -> None:
        self._masks, self._from_text = [mask_id] * (block_size - 1), from_text
        self._sampler, self._acceptance, self._draft = sampler, acceptance, Draft()

    def propose(self, state: DecodingState, most: int, masks: Sequence[Candidates]) -> Proposal:
        self._draft = Draft()
        cheap = yield from self._from_text.propose(state, most, masks)
        count, sampler = min(most, len(self._masks)), self._sampler
        rates = (self._acceptance.rate(self._place(n), _USUAL_RATE) for n in range(count))
        reach = Draft([DraftToken(rate, 0, None) for rate in rates]).reach()[1:]
        cheap_gain = sum(cheap.reach()[1:])
        # A head is trained on anchors that its target wrote, so the prompt's pass has no draft.
        if len(state.tokens) == state.prompt_length:
            return cheap
        if not count or (sum(reach) <= cheap_gain and not state.request.width):
            return cheap
        # The block is always whole, as in training. Its first place is the sequence's last token.
        block, rows = [state.tokens[-1], *self._masks], range(1, 1 + count)
        sampling = sampler.at_offsets(state.tokens, [], range(count), state.next_bitmask())
        step = ForwardPass(len(state.tokens) - 1, block, block_layout(len(block)), rows, sampling)
        likely = [chance for chance in reach if chance >= _LEAST_CHANCE] or reach[:1]
        result = yield DraftPass(step, state.tokens, sum(likely), len(likely))
        if result is None:
            return cheap
        chain = []
        for place, token in enumerate(result.tokens(count)):
            share = shares_of(*result.candidates(place)).get(token, 0.0)
            kind = ("dflash", sampler.is_greedy, place > 0, confidence_level(share))
            chain.append(DraftToken(self._acceptance.rate(kind, share), token, kind))
        self._draft = Draft(chain)
        is_better = state.request.width or sum(self._draft.reach()[1:]) >= cheap_gain
        return self._draft if is_better else cheap

    def observe(self, accepted: Sequence[int]) -> None:
        self._from_text.observe(accepted)
        for place, was_right in enumerate(self._acceptance.record_draft(self._draft, accepted)):
            self._acceptance.record(self._place(place), was_right)

    def _place(self, place: int) -> tuple[str, bool, int]:
        return "dflash place", self._sampler.is_greedy, place
