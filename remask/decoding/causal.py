"""Decoders for a causal backbone, whose output at a position predicts the token after it.

The same goes for an adapter's masks. A backbone with a mask token predicts a mask in place.
"""

import math
from collections.abc import Sequence

from remask.decoding.draft_plan import count_masks, rank_additions
from remask.decoding.drafter import Drafter, DraftToken
from remask.decoding.prediction import RELIABLE_MATCH
from remask.decoding.state import Decoder, DecodingState
from remask.forward import MAX_DRAFT_WIDTH, ForwardPass, SpeculativePass, block_layout, draft_layout
from remask.sampling import Bitmask, Candidates, Sampler, SamplingResult


def autoregressive(state: DecodingState, sampler: Sampler) -> Decoder:
    """One token a pass: the baseline, and the text that `self_speculation` keeps."""
    while not state.finish_reason:
        _verify(state, [], (yield _verifying(state, sampler, [], state.next_bitmask(), [0])))
        state.accept_forced()


def self_speculation(
    state: DecodingState, sampler: Sampler, drafter: Drafter, width: int | None
) -> Decoder:
    """Speculative decoding in which one pass verifies a draft and fills the masks for the next."""
    most = (width or MAX_DRAFT_WIDTH) - 1
    candidates: list[Candidates] = []
    extra, usual_extra = most, float(most)  # the positions granted: last time, and on average
    while not state.finish_reason:
        longest = min(most, state.room - 1, 1 + 3 * extra)  # drafting takes time too
        proposal = drafter.propose(state.tokens, candidates, state.predicted(longest), longest)
        step = _VerifyAndDraft(state, sampler, proposal, drafter.mask_rates(), most, usual_extra)
        if width:
            step.widen(most)
            step.gains = ()

        result = yield step

        extra, masks, before = step.extra, step.masks, len(state.tokens)
        usual_extra += (extra - usual_extra) / 2
        accepted = _verify(state, step.draft, result)
        drafter.observe(state.tokens[before:])
        first = len(masks) + sum(masks[:accepted])
        unforced = range(first, first + masks[accepted])[state.accept_forced() :]
        candidates = list(map(result.candidates, unforced))


def draft_then_verify(
    state: DecodingState, sampler: Sampler, block_size: int, mask_id: int
) -> Decoder:
    """`self_speculation` with a mask token: one pass drafts a block, and the next verifies it.

    They can't be one pass, since the block starts with the last token that verifying accepts.
    While the request's `prediction` holds, it replaces the drafting pass.
    """
    masks, layout = [mask_id] * (block_size - 1), block_layout(block_size, gate=True)
    while not state.finish_reason:
        count = min(block_size, state.room) - 1
        predicted = state.predicted(count)
        draft = list(predicted.tokens) if predicted.matched >= RELIABLE_MATCH else []
        if count and state.passes and not draft:
            state.canvas = [None] * count
            sampling = sampler.at_offsets(state.tokens, [], range(count), 0, state.next_bitmask())
            block, rows = [state.tokens[-1], *masks], range(1, 1 + count)
            result = yield ForwardPass(len(state.tokens) - 1, block, layout, rows, sampling)
            draft = result.tokens(count)
        draft, bitmasks = state.constrain(draft)
        step = _verifying(state, sampler, draft, bitmasks, [0] * (1 + len(draft)))
        _verify(state, draft, (yield step))
        state.accept_forced()


def threshold(state: DecodingState, sampler: Sampler, masks: int, confidence: float) -> Decoder:
    """Lossy: masks are accepted unverified, up to the first whose confidence is too low.

    The masks of a block are filled at once, so penalties count only the text before the block.
    """
    while not state.finish_reason:
        result = yield _verifying(state, sampler, [], state.next_bitmask(), [masks])
        _verify(state, [], result)
        for row in range(1, 1 + masks):
            if state.accept_forced() or state.finish_reason:
                break
            token = state.token_at(result, row)
            if math.exp(result.logprob(row)) < confidence or not state.allows(token.id):
                break
            state.accept(token)
        state.accept_forced()


class _VerifyAndDraft(SpeculativePass):
    """It starts as plain decoding, and takes draft tokens and masks as it is widened."""

    def __init__(
        self,
        state: DecodingState,
        sampler: Sampler,
        proposal: Sequence[DraftToken],
        mask_rates: Sequence[float],
        most: int,
        usual_extra: float,
    ) -> None:
        self._state, self._sampler = state, sampler
        self._proposed, self._bitmasks = state.constrain([each.token for each in proposal])
        rates = [each.rate for each in proposal[: len(self._proposed)]]
        self._additions = rank_additions(rates, mask_rates, most, state.room, usual_extra)
        self.gains = [addition.gain for addition in self._additions]
        is_draft = [addition.mask_after is None for addition in self._additions]
        self.leading_drafts = [*is_draft, False].index(False)
        self.extra = -1
        self.widen(0)

    def widen(self, extra: int) -> None:
        if extra == self.extra:
            return
        self.extra, self.masks = extra, count_masks(self._additions[:extra])
        self.draft = self._proposed[: len(self.masks) - 1]
        bitmasks = self._bitmasks[: len(self.masks)]
        new = _verifying(self._state, self._sampler, self.draft, bitmasks, self.masks)
        super().__init__(
            new.context, new.ids, new.layout, new.logit_indices, new.sampling, new.committable
        )


def _verifying(
    state: DecodingState,
    sampler: Sampler,
    draft: list[int],
    bitmasks: list[Bitmask],
    masks: list[int],
) -> ForwardPass:
    """The pass that verifies `draft`, with `masks[i]` masks after its first i tokens."""
    if state.request.diffusing:
        state.canvas = [*draft, *[None] * (1 + masks[-1])][: state.room]
    ids = [state.tokens[-1], *draft]
    offsets: Sequence[int] = range(len(ids))
    if mask_count := sum(masks):
        ids += [0] * mask_count
        of_masks = (at + 1 + place for at, count in enumerate(masks) for place in range(count))
        offsets = [*offsets, *of_masks]
    return ForwardPass(
        len(state.tokens) - 1,
        ids,
        draft_layout(len(masks), tuple(masks)),
        range(len(ids)),
        sampler.at_offsets(state.tokens, draft, offsets, mask_count, bitmasks),
        committable=len(masks),
    )


def _verify(state: DecodingState, draft: Sequence[int], result: SamplingResult) -> int:
    """Accept the backbone's tokens up to the first that differs from the draft, and that one too.

    Returns how many draft tokens were accepted.
    """
    accepted, token = 0, result.token
    while accepted < len(draft) and token(accepted) == draft[accepted]:
        accepted += 1
    state.accept_rows(result, range(accepted + 1), result.tokens(accepted + 1))
    return accepted
