"""Fills a step's token budget: prefill chunks first, then decoders' passes, then their drafts."""

from typing import NamedTuple, cast

from remask.engine.cache.manager import RESERVED_CHUNK, KVCache
from remask.engine.draft_model import Drafting, DraftModel
from remask.engine.latency import LatencyModel, Workload, share_positions, workload_of
from remask.engine.sequence import Sequence
from remask.engine.waiting import Shares
from remask.forward import CAUSAL_GRID, ForwardPass, SpeculativePass, prefill_pass

_PREFILL_SLOWDOWN = 4  # beside decoding, a chunk may take as long as this many one-token passes
_SMALLEST_CHUNK = 32
_CHUNKS_A_SPAN = 16  # chunks shrink after each span of context, since attention costs more
_LONGEST_UNCHUNKED = 64  # uncached tokens, besides a block, that can join a decoder's pass
_FAIR_PREFILL_EVERY = 4  # in every fourth step the oldest prompt goes first, so that none starves
# Now and then drafts are priced too low or too high, so that the latency model sees other widths.
_EXPLORING_PRICES = {31: 0.5, 63: 2.0}
_EXPLORING_PERIOD = 64
_IDLE_PROPOSALS = 0.005  # the share of the time that may go to drafts that don't pay
_SAVING_DECAY = 0.75


class ScheduledPass(NamedTuple):
    sequence: Sequence
    forward_pass: ForwardPass
    is_prefill: bool  # otherwise it ends in the decoder's pass, and the decoder gets its result


class TokenBudget:
    """One step's batch, as it is filled. A pass that exceeds the budget runs in a batch alone."""

    def __init__(
        self,
        size: int,
        cache: KVCache,
        latency: LatencyModel,
        step: int,
        draft_model: DraftModel | None,
    ) -> None:
        self._draft_model = draft_model
        self._size = self._left = size
        self._cache, self._latency, self._step = cache, latency, step
        self._batch: list[ScheduledPass] = []
        self._wanted: dict[Sequence, ForwardPass] = {}
        self._prefill_tokens = 0

    def fill(self, wanted: dict[Sequence, ForwardPass], shares: Shares) -> list[ScheduledPass]:
        """Build the batch. `wanted` has the pass that each running sequence's decoder asks for."""
        self._wanted = wanted
        prefilling, decoding = list[Sequence](), list[Sequence]()
        for sequence, own in wanted.items():
            is_next = own is sequence.next_pass
            (prefilling if is_next and _needs_prefill(sequence) else decoding).append(sequence)
        decoding.sort(key=lambda each: each.last_step)
        if prefilling:
            chunk = self._chunk_size(decoding)
            fair_steps, since = divmod(self._step, _FAIR_PREFILL_EVERY)
            if not since:
                prefilling.sort(key=lambda each: (shares.users[each.user], each.arrived))
            else:
                prefilling.sort(key=lambda each: (each.request.priority, _uncached(each)))
                if decoding and decoding[0].last_step < self._step - 1:  # it was crowded out
                    self._add_decoding(decoding.pop(0))
            turn = self._step - fair_steps if since else fair_steps  # among steps of its kind
            for sequence in _tenants_in_turn(prefilling, turn):
                if min(self._left, chunk - self._prefill_tokens) > 0:
                    self._add_prefill(sequence, chunk)
        for sequence in decoding:
            self._add_decoding(sequence)
        self._add_drafts()
        return self._batch

    def _chunk_size(self, decoding: list[Sequence]) -> int:
        """The most tokens to prefill in this step, since they delay every decoding stream."""
        if not decoding:
            return self._size
        affordable = self._latency.positions_within(_PREFILL_SLOWDOWN * self._latency.seconds(1))
        return min(max(_SMALLEST_CHUNK, affordable, len(decoding)), self._size // 2)

    def _add_prefill(self, sequence: Sequence, chunk: int) -> None:
        start, wanted = sequence.table.computed, sequence.next_pass
        grid = sequence.table.grid or CAUSAL_GRID
        shrunk = max(chunk // (1 + start // (_CHUNKS_A_SPAN * self._size)), _SMALLEST_CHUNK)
        allowed = min(shrunk, chunk - self._prefill_tokens, self._left)
        # A token attends to its whole block, so a chunk has whole blocks: at least one.
        end = min(max(grid.floor(start + allowed), grid.ceil(start + 1)), wanted.context)
        end = _outside_images(sequence, self._cache.chunk_end(sequence.table, end))
        if not self._cache.reserve(sequence.table, wanted.end if end == wanted.context else end):
            end = _outside_images(
                sequence, min(end, grid.floor(start + RESERVED_CHUNK + grid.size))
            )
            if sequence.images and end > sequence.table.reserved:  # the next step makes room
                return
        if end == wanted.context and self._add_decoding(sequence):
            self._prefill_tokens += end - start
            return
        chunk_pass = prefill_pass(start, sequence.tokens[start:end], grid, wanted.sampling.sampler)
        if self._add(sequence, chunk_pass, is_prefill=True):
            self._prefill_tokens += end - start

    def _add_decoding(self, sequence: Sequence) -> bool:
        wanted = self._wanted[sequence]
        if wanted.context_pass and not wanted.is_ahead and _uncached(sequence) > 0:  # preempted
            return self._add(sequence, wanted.context_pass, is_prefill=True)
        return self._add(sequence, _with_uncached_tokens(sequence, wanted), is_prefill=False)

    def _add(self, sequence: Sequence, forward_pass: ForwardPass, is_prefill: bool) -> bool:
        if (count := len(forward_pass.ids)) > self._left and self._batch:
            return False
        self._batch.append(ScheduledPass(sequence, forward_pass, is_prefill))
        self._left -= count
        return True

    def _add_drafts(self) -> None:
        """Give the rest of the budget to drafts. They take available pages, and never preempt."""
        speculative = {
            index: wanted
            for index, (sequence, _, is_prefill) in enumerate(self._batch)
            if isinstance(wanted := self._wanted[sequence], SpeculativePass)
            and not is_prefill
            and sequence.drafts_from <= self._step
        }
        if not speculative or self._left <= 0:
            return
        tokens = self._prefill_tokens + sum(not each.is_prefill for each in self._batch)
        self._propose(speculative, tokens)
        for index in [index for index, wanted in speculative.items() if wanted.is_fixed]:
            wanted = speculative.pop(index)
            self._widen(index, wanted, min(len(wanted.gains), self._left))
        price = _EXPLORING_PRICES.get(self._step % _EXPLORING_PERIOD, 1)
        passes, base = list(speculative.values()), self._workload()
        extras = share_positions(passes, base, tokens, self._left, self._latency, price)
        for (index, wanted), extra in zip(speculative.items(), extras, strict=True):
            self._widen(index, wanted, extra)
        if self._latency.per_proposal:
            self._pause_drafters(dict(zip(speculative, extras, strict=True)), base, tokens)

    def _pause_drafters(self, extras: dict[int, int], base: Workload, tokens: float) -> None:
        """A draft takes the host's time even if none of it is verified. So a sequence whose drafts
        have lately saved less than that goes without them for some steps."""
        latency, seconds = self._latency, self._latency.predict(base)
        added = latency.predict(self._workload()) - seconds
        a_position = latency.per_draft + added / max(sum(extras.values()), 1)
        share = len(self._batch) * latency.per_proposal / seconds
        period = 1 << int(share / _IDLE_PROPOSALS).bit_length()  # so that all try again together
        for index, extra in extras.items():
            sequence = self._batch[index].sequence
            gain = sum(cast("SpeculativePass", self._wanted[sequence]).gains[:extra])
            saving = gain * seconds / tokens - extra * a_position
            sequence.draft_saving = max(saving, _SAVING_DECAY * sequence.draft_saving)
            if sequence.draft_saving < latency.per_proposal and sequence.state.passes:
                sequence.drafts_from = (self._step // period + 1) * period

    def _propose(self, speculative: dict[int, SpeculativePass], tokens: float) -> None:
        waiting = []
        for index, wanted in speculative.items():
            drafting = Drafting(self._batch[index].sequence, wanted.propose())
            # A first token doesn't wait for the draft model.
            is_first = not (drafting.sequence.state.passes or wanted.is_ahead)
            if drafting.send(None) and (not is_first or drafting.send(None)):
                waiting.append(drafting)
        if waiting and self._draft_model:
            self._draft_model.serve(waiting, self._workload(), tokens)

    def _widen(self, index: int, wanted: SpeculativePass, extra: int) -> None:
        sequence = self._batch[index].sequence
        if extra and self._cache.reserve(sequence.table, wanted.end + extra):
            try:
                wanted.widen(extra)
            except Exception as error:  # raised by its grammar
                sequence.fail_in("decoding", error)
            self._batch[index] = ScheduledPass(
                sequence, _with_uncached_tokens(sequence, wanted), False
            )
            self._left -= extra

    def _workload(self) -> Workload:
        return workload_of(each.forward_pass for each in self._batch)


def _tenants_in_turn(sequences: list[Sequence], turn: int) -> list[Sequence]:
    """Another tenant leads at each turn. One tenant's sequences keep their order."""
    tenants = sorted({each.tenant or "" for each in sequences})
    ranks = {tenant: (index - turn) % len(tenants) for index, tenant in enumerate(tenants)}
    return sorted(sequences, key=lambda each: ranks[each.tenant or ""])


def _outside_images(sequence: Sequence, end: int) -> int:
    """A chunk can't end inside an image whose tokens see each other. It ends before or after."""
    if not (image := sequence.two_way_image_at(end)) or end == image.start:
        return end
    return image.start if image.start > sequence.table.computed else image.stop


def _uncached(sequence: Sequence) -> int:
    """How much of its next pass's context is not in its pages."""
    return sequence.next_pass.context - sequence.table.computed


def _needs_prefill(sequence: Sequence) -> bool:
    if (grid := sequence.table.grid) is None:
        return False
    return _uncached(sequence) > (grid.size + _LONGEST_UNCHUNKED) * sequence.is_prefilled


def _with_uncached_tokens(sequence: Sequence, wanted: ForwardPass) -> ForwardPass:
    """Put the uncached end of its context in front of a pass. A follower has none by its turn."""
    table = sequence.table
    if table.grid is None or table.computed >= wanted.context or wanted.is_ahead:
        return wanted
    return wanted.after(sequence.tokens[table.computed : wanted.context], table.grid)
