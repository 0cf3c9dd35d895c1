"""Drafts with a head, whose context is the target's hidden states: a block or a token a pass."""

from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from remask.bundle.bundle import Bundle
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
from remask.forward import VISIBLE_UNTIL, DraftPass, ForwardPass, block_layout
from remask.program.ops import Selection, SharedAttention
from remask.sampling import Candidates, Sampler, SamplingResult

_USUAL_RATE = 0.75
_LEAST_CHANCE = 0.2  # of a place that is counted on to be verified

_Guesses = Generator[DraftPass, SamplingResult | None, list[DraftToken]]


class Block(NamedTuple):
    """A drafting pass over the text's last token and masks."""

    masks: list[int]
    selection: Selection | None = None

    @classmethod
    def of(cls, drafter: Bundle) -> "Block":
        decoding = drafter.decoding
        masks = [] if decoding.mask_id is None else [decoding.mask_id] * (decoding.block_size - 1)
        return cls(masks, drafter.architecture.program.selection)

    @property
    def guesses(self) -> int:
        return self.selection.rows if self.selection else len(self.masks)

    def rows(self, wanted: int) -> range:
        """The positions whose logits give the first `wanted` guesses. A selection takes all."""
        first = self.selection.skips_anchor if self.selection else 1
        return range(first, first + (self.guesses if self.selection else wanted))


class DFlashDrafter:
    """Drafts only chains, since an accepted branch would leave a gap in the head's context."""

    def __init__(
        self, head: Bundle, from_text: Drafter, sampler: Sampler, acceptance: AcceptanceStats
    ) -> None:
        self._block, self._from_text = Block.of(head), from_text
        self._sampler, self._acceptance, self._draft = sampler, acceptance, Draft()
        self._most = self._block.guesses if self._block.masks else head.decoding.block_size
        self._stays = any(isinstance(op, SharedAttention) for op in head.architecture.program.ops)

    def propose(self, state: DecodingState, most: int, masks: Sequence[Candidates]) -> Proposal:
        self._draft = Draft()
        cheap = yield from self._from_text.propose(state, most, masks)
        count = min(most, self._most)
        rates = (self._acceptance.rate(self._place(n), _USUAL_RATE) for n in range(count))
        reach = Draft([DraftToken(rate, 0, None) for rate in rates]).reach()[1:]
        cheap_gain = sum(cheap.reach()[1:])
        # A head is trained on anchors that its target wrote, so the prompt's pass has no draft.
        if len(state.tokens) == state.prompt_length:
            return cheap
        if not count or (sum(reach) <= cheap_gain and not state.request.width):
            return cheap
        guess = self._guess_block if self._block.masks else self._guess_in_turn
        self._draft = Draft((yield from guess(state, reach)))
        is_better = state.request.width or sum(self._draft.reach()[1:]) >= cheap_gain
        return self._draft if self._draft.chain and is_better else cheap

    def observe(self, accepted: Sequence[int]) -> None:
        self._from_text.observe(accepted)
        for place, was_right in enumerate(self._acceptance.record_draft(self._draft, accepted)):
            self._acceptance.record(self._place(place), was_right)
        if not self._draft.chain:  # or a bad stretch would stop its drafting for good
            self._acceptance.record(self._place(0), _USUAL_RATE / 8, 1 / 8)

    def _guess_block(self, state: DecodingState, reach: list[float]) -> _Guesses:
        """The block is always whole, as in training."""
        tokens, rows = state.tokens, self._block.rows(len(reach))
        sampling = self._sampler.at_offsets(tokens, [], range(len(rows)), state.next_bitmask())
        ids, sampling = [tokens[-1], *self._block.masks], sampling._replace(anchor=tokens[-1])
        step = ForwardPass(len(tokens) - 1, ids, block_layout(len(ids)), rows, sampling)
        likely = [chance for chance in reach if chance >= _LEAST_CHANCE] or reach[:1]
        result = yield DraftPass(step, tokens, sum(likely), len(likely))
        return [self._rated(result, place, place) for place in range(len(reach))] if result else []

    def _guess_in_turn(self, state: DecodingState, reach: list[float]) -> _Guesses:
        """Each pass after the first takes the hidden state that the one before it put out."""
        tokens, chain = state.tokens, list[DraftToken]()
        hidden: np.ndarray | None = None
        for place in range(len(reach)):
            draft, bitmasks = state.constrain([each.token for each in chain])
            if len(draft) < place:
                break
            layout = block_layout(1, gate=bool(place)).copy()
            layout[VISIBLE_UNTIL] = not self._stays  # an assistant has no key of its own
            sampling = self._sampler.at_offsets(tokens, draft, [place], bitmasks[place:])
            context, ids = len(tokens) - 1 + (0 if self._stays else place), (draft or tokens)[-1:]
            step = ForwardPass(context, ids, layout, [0], sampling, conditioning=hidden)
            so_far = Draft(chain).reach()
            gain = so_far[-1] * self._acceptance.rate(self._place(place), _USUAL_RATE)
            if not (result := (yield DraftPass(step, tokens, gain, 1, sum(so_far[1:]), place))):
                break
            chain.append(self._rated(result, 0, place))
            hidden = result.soft_embeddings()
        return chain

    def _rated(self, result: SamplingResult, row: int, place: int) -> DraftToken:
        """By the head's own confidence if it has one, corrected by how such guesses have fared."""
        token, selection = result.token(row), self._block.selection
        if selection and selection.confidence:
            chance = result.confidence(row)
        else:
            chance = shares_of(*result.candidates(row)).get(token, 0.0)
        kind = ("dflash", self._sampler.is_greedy, place > 0, confidence_level(chance))
        return DraftToken(self._acceptance.rate(kind, chance), token, kind)

    def _place(self, place: int) -> tuple[str, bool, int]:
        return "dflash place", self._sampler.is_greedy, place
