"""Speculative decoding: a drafter proposes, the scheduler grants positions, one pass verifies."""

import logging
from collections.abc import Callable, Generator, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from remask.decoding.drafters.base import Draft, Drafter
from remask.decoding.drafters.counts import DRAFTER, DraftCounts, Verified
from remask.decoding.state import Decoder, DecodingState
from remask.decoding.verifier import Branch, verify, verifying_fields
from remask.forward import MAX_DRAFT_WIDTH, DraftPass, ForwardPass, SpeculativePass
from remask.sampling import Candidates, Sampler, SamplingResult

log = logging.getLogger(__name__)

# A mask gains less than its acceptance rate: the token that it drafts needs a position in the
# next pass too, and n-gram lookup might have drafted the same.
_MASK_DISCOUNT = 0.85
_BRANCH_DISCOUNT = 0.85  # an accepted branch takes a position in the next pass as well
_FULL_WORTH_WIDTH = 4  # masks are worth less if the next pass has fewer positions than this
_NEGLIGIBLE = 0.01


class Addition(NamedTuple):
    gain: float  # expected tokens
    mask_after: int | None = None  # a mask after this many tokens of the chain
    node: int | None = None  # or this node of the draft


def rank_additions(
    draft: Draft, mask_rates: Sequence[float], most: int, room: int, usual: float
) -> list[Addition]:
    """Up to `most` additions to a pass of one token, when `room` tokens may still be accepted.

    A draft token gains a token if it and its ancestors are accepted. Masks pay off in the next
    pass, and only those that follow the last accepted token. That needs a pass with positions to
    spare: `usual` is how many it is likely to have.
    """
    reach = draft.reach()
    discount = _MASK_DISCOUNT * min((1 + usual) / _FULL_WORTH_WIDTH, 1)
    worth = [discount * rate for rate in accumulate(mask_rates, mul)]
    parents = {node: at for node, (at, _) in enumerate(draft.branches, 1 + len(draft.chain))}
    masks, taken = [0], {0}
    additions: list[Addition] = []
    while len(additions) < most:
        last = len(masks) - 1
        options = [
            Addition((reach[at] - (reach[at + 1] if at < last else 0)) * worth[count], at)
            for at, count in enumerate(masks)
            if count < len(worth) and at + count + 2 < room
        ]
        options += (
            Addition(reach[node] * _BRANCH_DISCOUNT, node=node)
            for node, parent in parents.items()
            if parent in taken and node not in taken
        )
        if last < len(draft.chain):
            # An accepted draft token makes the masks before it useless.
            gain = reach[last + 1] * max(1 - sum(worth[: masks[last]]), 0.2)
            options.append(Addition(gain, node=last + 1))
        best = max(options, key=lambda option: option.gain, default=None)
        if best is None or best.gain < _NEGLIGIBLE:
            break
        additions.append(best)
        taken.add(best.node or 0)
        _apply(masks, best, len(draft.chain))
    return additions


def count_masks(additions: Sequence[Addition], chain_length: int) -> list[int]:
    """How many masks follow the newest token, and each token of the chain that is taken."""
    masks = [0]
    for addition in additions:
        _apply(masks, addition, chain_length)
    return masks


def _apply(masks: list[int], addition: Addition, chain_length: int) -> None:
    if addition.mask_after is not None:
        masks[addition.mask_after] += 1
    elif addition.node and addition.node <= chain_length:
        masks.append(0)


def self_speculation(
    state: DecodingState,
    sampler: Sampler,
    drafter: Drafter,
    mask_rates: Callable[[], Sequence[float]],
    counts: DraftCounts,
) -> Decoder:
    """With an adapter, the pass that verifies a draft also fills the masks for the next one."""
    speculation = _Speculation(state, sampler, drafter, mask_rates)
    while not state.finish_reason:
        step = _VerifyAndDraft(speculation)
        result = yield step
        before = len(state.tokens)
        row = verify(state, result, step.chain, step.branches)
        if not step.has_proposed:
            speculation.candidates = []
            state.accept_forced()
            continue
        speculation.observe(step, state.tokens[before:])
        for source, verified in step.by_source(row, len(state.tokens) - before).items():
            counts.add(state, source, verified)
        masks, forced = step.masks, state.accept_forced()
        first = len(masks) + len(step.branches) + sum(masks[:row])
        rows = range(first, first + masks[row])[forced:] if row < len(masks) else ()
        speculation.candidates = list(map(result.candidates, rows))


class _Speculation:
    """What one sequence's drafting carries from pass to pass."""

    def __init__(
        self,
        state: DecodingState,
        sampler: Sampler,
        drafter: Drafter,
        mask_rates: Callable[[], Sequence[float]],
    ) -> None:
        self.state, self.sampler, self.mask_rates = state, sampler, mask_rates
        self.most = (state.request.width or MAX_DRAFT_WIDTH) - 1
        self.candidates: list[Candidates] = []
        self.usual_extra = float(self.most)  # the positions that it is granted, on average
        self._drafter: Drafter | None = drafter  # until it fails
        self.last_extra = self.most

    def propose(self) -> Generator[DraftPass, SamplingResult | None, Draft]:
        deepest = min(self.most, self.state.room - 1)
        if not self.state.request.width:
            deepest = min(deepest, 3 + 3 * self.last_extra)  # drafting takes time too
        try:
            if self._drafter:
                return (yield from self._drafter.propose(self.state, deepest, self.candidates))
        except Exception:
            self._give_up()
        return Draft()

    def observe(self, step: "_VerifyAndDraft", accepted: list[int]) -> None:
        self.last_extra = len(step.ids) - 1
        self.usual_extra += (self.last_extra - self.usual_extra) / 2
        try:
            if self._drafter:
                self._drafter.observe(accepted)
        except Exception:
            self._give_up()

    def _give_up(self) -> None:
        id_ = self.state.request.request_id
        log.exception("request=%s: its drafter failed, so it goes on without drafts", id_)
        self._drafter = None


class _VerifyAndDraft(SpeculativePass):
    """It starts as plain decoding, and takes draft tokens and masks when it is widened."""

    # Under load most passes stay plain, so they set no more fields than they must.
    leading_drafts, is_fixed, has_proposed, _draft = 0, False, False, Draft()
    gains: Sequence[float] = ()
    _additions: Sequence[Addition] = ()
    branches: Sequence[Branch] = ()

    def __init__(self, speculation: _Speculation) -> None:
        self._speculation, self._bitmasks = speculation, speculation.state.next_bitmask()
        self.masks: list[int] = [0]
        self.chain: list[int] = []
        self._lay_out()

    def propose(self) -> Generator[DraftPass, SamplingResult | None, None]:
        speculation, state = self._speculation, self._speculation.state
        draft, self.has_proposed = (yield from speculation.propose()), True
        self.is_fixed = bool(state.request.width)
        if state.constraint:
            allowed, self._bitmasks = state.constrain([each.token for each in draft.chain])
            draft = _cut(draft, len(allowed))
        rates, most = speculation.mask_rates(), speculation.most
        if not self.is_fixed:  # ranking takes time too
            most = min(
                most, len(draft.chain) + len(draft.branches) + 4 + 2 * speculation.last_extra
            )
        additions = rank_additions(draft, rates, most, state.room, speculation.usual_extra)
        if self.is_fixed:  # it verifies even the unlikely end of the chain
            rest = range(len(count_masks(additions, len(draft.chain))), 1 + len(draft.chain))
            additions += [Addition(0, node=node) for node in rest][: most - len(additions)]
        self._draft, self._additions = draft, additions
        self.gains = [addition.gain for addition in additions]
        is_draft = [addition.mask_after is None for addition in additions]
        self.leading_drafts = [*is_draft, False].index(False)

    def widen(self, extra: int) -> None:
        additions, chain = self._additions[:extra], self._draft.chain
        self.masks = count_masks(additions, len(chain))
        self.chain = [each.token for each in chain[: len(self.masks) - 1]]
        self.branches = self._branches([each.node or 0 for each in additions])
        self._lay_out()

    def _lay_out(self) -> None:
        state, sampler = self._speculation.state, self._speculation.sampler
        bitmasks = self._bitmasks[: len(self.masks)]
        fields = verifying_fields(state, sampler, self.chain, bitmasks, self.masks, self.branches)
        ForwardPass.__init__(self, *fields)

    def by_source(self, row: int, gained: int) -> dict[str, Verified]:
        """`row` is that of the last draft token that was accepted. Only a drafter has branches."""
        if not (self.chain or self.branches):
            return {}
        sources, rows = [each.source for each in self._draft.chain[: len(self.chain)]], list[int]()
        sources += [DRAFTER] * len(self.branches)
        parents = [*range(len(self.chain)), *(each.parent_row for each in self.branches)]
        while row:
            rows.append(row)
            row = parents[row - 1]
        accepted = [sources[each - 1] for each in rows[::-1][:gained]]  # up to the answer's end
        return {s: Verified(1, sources.count(s), accepted.count(s)) for s in set(sources)}

    def _branches(self, nodes: list[int]) -> list[Branch]:
        """Those of `nodes` that are off the chain, and that the grammar allows."""
        if not self._draft.branches:
            return []
        first, branches = 1 + len(self._draft.chain), list[Branch]()
        known = {row: (row, self.chain[:row]) for row in range(len(self.masks))}  # by node
        for node in (node for node in nodes if node >= first):
            parent, each = self._draft.branches[node - first]
            if parent in known:
                parent_row, path = known[parent][0], [*known[parent][1], each.token]
                allowed, bitmasks = self._speculation.state.constrain(path)
                if allowed == path:
                    known[node] = len(self.masks) + len(branches), path
                    branches.append(Branch(parent_row, path, bitmasks[-1] if bitmasks else None))
        return branches


def _cut(draft: Draft, length: int) -> Draft:
    """With `length` tokens of its chain, and the branches that still hang from them."""
    numbers, branches = {node: node for node in range(length + 1)}, []
    for node, (parent, each) in enumerate(draft.branches, 1 + len(draft.chain)):
        if parent in numbers:
            branches.append((numbers[parent], each))
            numbers[node] = length + len(branches)
    return Draft(draft.chain[:length], branches)
