"""Where a draft model keeps its keys and values."""

from collections.abc import Sequence as Pages
from dataclasses import dataclass

from remask.engine.cache.manager import BlockTable, KVCache
from remask.engine.cache.pages import common_length
from remask.engine.sequence import Sequence
from remask.forward import BlockGrid, DraftPass, ForwardPass
from remask.program.caches import LOGGED_POSITIONS


@dataclass
class _DraftContext:
    table: BlockTable
    tokens: list[int]  # those in its computed slots, drafts included
    accepted: int  # how many of them are known to be the sequence's own
    unread: int  # of the sequence's tokens, which `tokens` leaves out
    # A pass with a `Carry` first caches the device's copy of the text, up to its last token.
    # This is the target's count of passes at which that last happened.
    caught_up_for: int | None = None
    is_caught_up: bool = False  # in the current draft


class OwnPages:
    """A draft model's own KV cache. It falls behind a sequence that isn't being drafted for."""

    def __init__(self, cache: KVCache, grid: BlockGrid, max_context: int) -> None:
        self.cache, self._grid, self._max_context = cache, grid, max_context
        self._held: dict[Sequence, _DraftContext] = {}

    def begin(self, sequence: Sequence) -> None:
        """Called before each draft."""
        unread, cache = sequence.state.unread, self.cache
        if sequence in self._held and self._held[sequence].unread != unread:
            self.release(sequence)
        tokens = sequence.state.text_to_draft_from(unread)
        limit = self._grid.floor(len(tokens) - 1)
        if not (held := self._held.get(sequence)):
            table = BlockTable(self._grid, sequence.table.scope)
            match = cache.match(table, tokens, limit)
            if cache.pages_needed(table, match, match.length, 0) > cache.pool.num_available:
                match = cache.match(table, tokens, 0)
            cache.open(table, match, match.length, 0)
            held = self._held[sequence] = _DraftContext(
                table, tokens[: table.computed], table.computed, unread
            )
        if held.caught_up_for == sequence.state.passes:
            held.tokens += tokens[len(held.tokens) :]
        held.caught_up_for, held.is_caught_up = None, False
        self._keep_accepted(held, tokens, limit)
        cache.commit(held.table, tokens, partial=False)

    def uncached(self, sequence: Sequence, wanted: DraftPass) -> int | None:
        """How many tokens must be computed before the pass, or None if it can't run."""
        held, step = self._held.get(sequence), wanted.forward_pass
        if not held or step.end > self._max_context:
            return None
        if carry := step.sampling.carry:
            if held.is_caught_up:
                return 0
            # The device moves these tokens back with the pass, which must not go past the start.
            return step.context - held.table.computed if held.accepted >= carry.slack else None
        # Keep the slots of the drafter's last pass as far as it accepted their tokens.
        start = held.accepted
        same = common_length(held.tokens[start:], wanted.tokens[start : step.context])
        del held.tokens[max(self._grid.floor(start + same), start) :]
        held.table.computed = len(held.tokens)
        return step.context - held.table.computed

    def reserve(self, sequence: Sequence, step: ForwardPass) -> Pages[int] | None:
        """The sequence's block table, unless the cache has no room for the pass."""
        table, unread = self._held[sequence].table, self._held[sequence].unread
        if states := self.cache.states:
            if step.end - (known := len(sequence.tokens) - unread) >= LOGGED_POSITIONS:
                return None
            states.bind(table.states, step, known, step.context < len(sequence.prompt) - unread)
        return table.pages if self.cache.reserve(table, step.end) else None

    def commit(self, sequence: Sequence, ran: ForwardPass, is_finite: bool) -> None:
        held = self._held[sequence]
        if is_finite and ran.sampling.carry:
            held.caught_up_for, held.is_caught_up = sequence.state.passes + ran.is_ahead, True
        elif is_finite:
            held.tokens[ran.context :] = ran.ids[: ran.committable]
            held.table.computed = len(held.tokens)
            self.cache.commit_state(held.table, ran, held.tokens)
        else:
            self.cache.release(self._held.pop(sequence).table, is_suspect=True)

    def release(self, sequence: Sequence) -> None:
        if held := self._held.pop(sequence, None):
            tokens = sequence.state.text_to_draft_from(held.unread)
            self._keep_accepted(held, tokens, len(tokens))
            self.cache.close(held.table, tokens)

    def _keep_accepted(self, held: _DraftContext, tokens: list[int], limit: int) -> None:
        start = held.accepted
        same = common_length(held.tokens[start:], tokens[start:limit])
        held.accepted = held.table.computed = max(self._grid.floor(start + same), start)
        del held.tokens[held.accepted :]


class TargetPages:
    """For a draft head, whose context each of the target's passes writes.

    The head has its own pool, but uses the block table and the prefix cache of the target's first
    group, which has no window.
    """

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache

    def begin(self, sequence: Sequence) -> None:
        pass

    def uncached(self, sequence: Sequence, wanted: DraftPass) -> int | None:
        is_written = sequence.table.computed == len(sequence.tokens) - 1
        return 0 if wanted.forward_pass.is_ahead or is_written else None

    def reserve(self, sequence: Sequence, step: ForwardPass) -> Pages[int] | None:
        table, cache = sequence.table, self._cache
        return table.pages[:: cache.groups] if cache.reserve(table, step.end) else None

    def commit(self, sequence: Sequence, ran: ForwardPass, is_finite: bool) -> None:
        pass

    def release(self, sequence: Sequence) -> None:
        pass


DraftPages = OwnPages | TargetPages
