"""Decides what each step runs: admission, preemption, chunked prefill and the token budget."""

import math
import threading
from collections.abc import Iterable

import numpy as np

from remask.engine.cache.manager import KVCache
from remask.engine.cache.states import PROMPT_TAIL
from remask.engine.draft_model import DraftModel
from remask.engine.latency import LatencyModel
from remask.engine.sequence import Sequence
from remask.engine.token_budget import ScheduledPass, TokenBudget
from remask.engine.waiting import Shares, WaitEstimate, WaitingQueue, expected_tokens
from remask.forward import MAX_DRAFT_WIDTH, BlockGrid, ForwardPass
from remask.program.caches import PAGE_SIZE, SPARE_POSITIONS
from remask.runtimes.base import RuntimeLimits
from remask.sampling import SamplingResult
from remask_client import InternalError, Overloaded

_START_GRACE_SECONDS = 1.0  # for its first chunk, once a sequence is admitted
_WORTH_SHARING = 8  # the fewest shared tokens for which a sequence waits on another's prefill
_HOST_SECONDS_A_STEP, _HOST_SECONDS_A_PASS = 2e-4, 6e-5  # between a result and the next launch


class Scheduler:
    """Any thread may call `add`, `sequences` and `load`. Only the engine's loop calls the rest."""

    def __init__(
        self,
        cache: KVCache,
        latency: LatencyModel,
        limits: RuntimeLimits,
        max_wait: float,
        draft_model: DraftModel | None = None,
        policy: str = "fair",
    ) -> None:
        self._cache, self._latency, self._limits, self._max_wait = cache, latency, limits, max_wait
        self._draft_model, self._policy = draft_model, policy
        self._lock = threading.Lock()  # for the queue, and for who is running
        self._waiting, self._wait_estimate = WaitingQueue(), WaitEstimate()
        self._admitted = 0  # the expected tokens of those admitted since the last step
        self.running: list[Sequence] = []
        self._shares = Shares(self.running, limits.sequences, cache.pool)
        self.steps = self.preemptions = self.prefix_queries = self.prefix_hits = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self._waiting)

    def sequences(self) -> list[Sequence]:
        with self._lock:
            return [*self.running, *self._waiting]

    def load(self) -> dict[str, int]:
        with self._lock:
            groups = {"waiting": [*self._waiting], "running": self.running}
            return {name: sum(not s.ended for s in group) for name, group in groups.items()}

    def add(self, sequence: Sequence) -> None:
        if self._policy == "priority":  # schedule all as one tenant; prefix caches stay apart
            sequence.tenant = sequence.table.tenant = None
        with self._lock:
            if not self._waiting.has_room_for(sequence):
                raise Overloaded("the queue is full: try later")
            if (wait := self._estimate_wait(sequence)) > self._max_wait:
                raise Overloaded(f"the queue is full, with about {wait:.1f} s of work: try later")
            sequence.start_by = sequence.arrived + self._max_wait
            self._waiting.add(sequence)

    def schedule(
        self, now: float, running: list[ScheduledPass] | None = None, repeats: int = 1
    ) -> list[ScheduledPass]:
        """The passes of the next batch, each with pages for all of its positions.

        `running` is the batch that a GPU is still working on. Nothing is preempted meanwhile, so
        the result is empty if that is needed, or if the batch's results are. The passes that
        follow it get pages for up to `repeats` runs.
        """
        followers = self._followers(running, repeats) if running else {}
        if followers is None:
            return []
        for sequence in self.sequences():  # not under the lock, since it calls the reader back
            sequence.end_if_unwanted(now)
        with self._lock:
            self._remove_ended(now)
            if not self._grow_running(now, followers, may_preempt=not running):
                return []
            self._admitted += self._admit(now, may_preempt=not running) if self._waiting else 0
            if running and self._waiting and self._is_preemption_due():
                return []
            overdue = [each for each in self._waiting if now > each.start_by]
            self._wait_estimate.observe(now, self._admitted, bool(self._waiting))
            self._admitted = 0
        wanted = {s: p for s in self.running if (p := followers.get(s, s.next_pass))}
        self.steps += 1
        budget = TokenBudget(
            self._limits.token_budget, self._cache, self._latency, self.steps, self._draft_model
        )
        batch = budget.fill(wanted, self._shares)
        for sequence, forward_pass, _ in batch:
            if states := self._cache.states:
                is_prompt = forward_pass.context < len(sequence.prompt)
                states.bind(sequence.table.states, forward_pass, len(sequence.tokens), is_prompt)
            if not sequence.last_step:
                sequence.queue_seconds = max(now - sequence.arrived, 0)
            sequence.last_step, sequence.start_by = self.steps, math.inf
        for sequence in overdue + [each for each in self.running if now > each.start_by]:
            waited = f"the request waited over {self._max_wait:g} s"
            sequence.fail(Overloaded(f"the queue is full, and {waited}: try later"))
        return batch

    def note_queued(self, batch: list[ScheduledPass]) -> None:
        """The batch has been queued behind the one that is running."""
        for sequence, forward_pass, _ in batch:
            if forward_pass.is_ahead:
                sequence.next_pass.follower = forward_pass

    def prepare(self, now: float) -> None:
        """While a batch runs, admit arrivals and give them pages. Nothing is preempted for them."""
        if self._waiting:
            with self._lock:
                self._admitted += self._admit(now, may_preempt=False)

    def update(
        self, batch: list[ScheduledPass], results: Iterable[SamplingResult | Exception], now: float
    ) -> None:
        """Decoders accept or remask, and sequences that have ended give back their pages."""
        for (sequence, forward_pass, is_prefill), result in zip(batch, results, strict=True):
            if not _is_awaited(sequence, forward_pass):
                continue
            if isinstance(result, Exception) or not result.is_finite:
                self._retire(sequence, now, is_suspect=True)
                nan = InternalError("the model gave NaN or infinite logits")
                sequence.fail_in("the pass", result if isinstance(result, Exception) else nan)
                continue
            ran = forward_pass if is_prefill else sequence.next_pass
            if not is_prefill:
                sequence.advance(result)
            self._commit(sequence, ran)
            self._cache.commit_state(sequence.table, forward_pass, sequence.keys)
            sequence.is_prefilled = not is_prefill
            if sequence.ended or sequence.state.finish_reason:
                self._retire(sequence, now)
                sequence.report()

    def _followers(
        self, running: list[ScheduledPass], repeats: int
    ) -> dict[Sequence, ForwardPass | None] | None:
        """Each running pass's follower, or None where its sequence sits the next step out.

        Returns None if it is better that all wait for the results.
        """
        awaited = [each for each in running if _is_awaited(each.sequence, each.forward_pass)]
        if any(is_prefill or not sequence.next_pass.follow for sequence, _, is_prefill in awaited):
            return None
        repeats = (
            max(min(repeats, self._most_repeats(awaited)), 1) if repeats > 1 and awaited else 1
        )
        followers = {sequence: sequence.make_follower(repeats) for sequence, _, _ in awaited}
        # Weigh the step that some would miss against the host's time, which all would wait for.
        lost = sum(each is None for each in followers.values()) / len(self.running or [0])
        waiting = _HOST_SECONDS_A_STEP + _HOST_SECONDS_A_PASS * len(awaited)
        return followers if lost < 1 and lost * self._latency.seconds(1) < waiting else None

    def _most_repeats(self, running: list[ScheduledPass]) -> int:
        """Repeats may run past the end of an answer, but not past the context or the free pages."""
        if self._cache.states or (self._draft_model and not self._draft_model.can_repeat):
            return 1
        longest = max(len(each.sequence.tokens) for each in running)
        in_context = self._limits.slots - SPARE_POSITIONS - PAGE_SIZE - longest
        in_pool = self._cache.pool.num_available // self._cache.groups // len(running) * PAGE_SIZE
        return min(in_context, in_pool) // MAX_DRAFT_WIDTH - running[0].forward_pass.repeats

    def _commit(self, sequence: Sequence, ran: ForwardPass) -> None:
        """Keep the new keys and values that belong to accepted tokens. The rest is overwritten."""
        table = sequence.table
        if table.grid is None:
            table.computed = ran.end
            return
        kept = sequence.tokens[ran.context : ran.context + ran.committable]
        while kept and kept != ran.ids[: len(kept)]:
            kept.pop()
        table.computed = ran.context + len(kept)
        if not sequence.is_prefilled or table.computed // PAGE_SIZE > table.full_rows:
            self._cache.commit(table, sequence.keys, partial=not sequence.is_prefilled)

    # Admission and preemption. These run under the lock.

    def _estimate_wait(self, new: Sequence) -> float:
        running = [each for each in self.running if each.is_wanted]
        own_ahead, ahead, tokens = self._waiting.ahead_of(new, self._shares)
        places = self._limits.sequences
        beyond = len(running) + ahead - places  # those ahead of it that can't start now
        if beyond >= 0:
            beyond -= sum(not each.is_wanted for each in self._waiting)
        if (
            beyond < 0
            or self._shares.victim_of_another_tenant(new, own_ahead)
            or self._shares.own_victim(new, self._waiting.count_of_user(new))
        ):
            return 0
        step = self._latency.seconds(places)
        queued = tokens * min(beyond / max(ahead, 1), 1)
        placed = sum(map(expected_tokens, running)) + tokens - queued
        return step + self._wait_estimate.seconds_for(queued, placed, step / places)

    def _remove_ended(self, now: float) -> None:
        for sequence in [*self.running, *self._waiting]:
            if sequence.ended:
                if sequence in self.running:
                    self._stop_running(sequence, now)
                else:
                    self._waiting.remove(sequence)
                sequence.close()

    def _grow_running(
        self, now: float, followers: dict[Sequence, ForwardPass | None], may_preempt: bool
    ) -> bool:
        """Give each running sequence the pages for its next pass. False if too few are left."""
        for sequence in self.running.copy():
            table, follower = sequence.table, followers.get(sequence)
            wanted = follower or sequence.next_pass
            context = 0 if follower else wanted.context  # a follower's needs no prefill
            image = sequence.two_way_image_at(table.computed)  # it can't be cut into chunks
            while table.pages and not (
                self._cache.reserve(table, wanted.end, context)
                and (not image or self._cache.reserve(table, image.stop))
            ):
                if not may_preempt:
                    return False
                self._preempt(self._shares.victim_for_growth(), now)
        return True

    def _is_preemption_due(self) -> bool:
        """Whether a waiting sequence could take a running one's place."""
        in_order = self._waiting.in_order(self._shares)
        first = next((each for each in in_order if not each.waits_for), None)
        return bool(first and (self._victim_for(first) or self._swaps_behind(first)))

    def _admit(self, now: float, may_preempt: bool = True) -> int:
        """Admit in the queue's order, up to the first that can't fit. Returns their tokens."""
        admitted, preempted = list[Sequence](), list[Sequence]()
        places = self._limits.sequences
        for sequence in self._waiting.in_order(self._shares):
            while len(self.running) >= places or not (
                self._is_waiting_for_prefill(sequence, now) or self._try_to_start(sequence, now)
            ):
                if not (may_preempt and (victim := self._victim_for(sequence))):
                    break
                self._stop_running(victim, now)
                preempted.append(victim)
            if sequence.table.pages:
                admitted.append(sequence)
            elif sequence.waits_for and len(self.running) < places:
                places -= 1  # its place is kept
            else:
                for other, victim in self._swaps_behind(sequence) if may_preempt else ():
                    self._stop_running(victim, now)
                    preempted.append(victim)
                    if self._try_to_start(other, now) and other.table.pages:
                        admitted.append(other)
                break
        for sequence in admitted:
            self._waiting.remove(sequence)
            self._waiting.note_served(sequence, now)
        for sequence in preempted:
            self._waiting.add(sequence)
        self.preemptions += len(preempted)
        return sum(map(expected_tokens, admitted))

    def _is_waiting_for_prefill(self, sequence: Sequence, now: float) -> bool:
        """Whether a running sequence is about to compute a prefix that this one can share."""
        if sequence.waits_for:
            leader, length = sequence.waits_for
            if not leader.table.pages or leader.table.computed >= length:
                sequence.waits_for = None
        if sequence.waits_for and sequence.start_by < math.inf:  # in effect it is being served
            sequence.start_by = max(sequence.start_by, now + max(self._max_wait, 1))
        return sequence.waits_for is not None

    def _try_to_start(self, sequence: Sequence, now: float) -> bool:
        """Give it pages, or a prefill to wait for. False if too few pages are available."""
        cache, table, wanted = self._cache, sequence.table, sequence.next_pass
        # Some pages stay available, or the next step would preempt what this one admits.
        available = cache.pool.num_available - (len(self.running) + 1) // 2 * cache.groups
        if available < sequence.pages_wanted and self.running:
            return False
        match = cache.match(table, sequence.keys, wanted.context)
        if table.grid and cache.shares_prefixes:
            for other in self.running:
                may_share = other.table.grid == table.grid and other.table.scope == table.scope
                if may_share and not other.is_prefilled:
                    length = _shared_length(sequence, other, table.grid)
                    if length >= max(match.length, other.table.computed) + _WORTH_SHARING:
                        sequence.waits_for = other, length
                        if length not in other.table.forks:
                            other.table.forks.append(length)
                        return self._is_waiting_for_prefill(sequence, now)
        sequence.pages_wanted = cache.pages_needed(table, match, wanted.end, wanted.context)
        if available < sequence.pages_wanted:
            return False
        cache.open(table, match, wanted.end, wanted.context)
        if cache.states:
            table.forks += _end_of_first_turn(sequence)
        self.running.append(sequence)
        self._shares.add(sequence)
        sequence.is_prefilled, sequence.pages_wanted = False, 0
        sequence.start_by = max(sequence.start_by, now + _START_GRACE_SECONDS)
        if not sequence.last_step:
            sequence.cached_tokens = min(table.computed, len(sequence.prompt))
        self.prefix_queries += wanted.context
        self.prefix_hits += table.computed
        return True

    def _victim_for(self, waiting: Sequence) -> Sequence | None:
        return self._shares.victim_of_another_tenant(waiting) or self._shares.own_victim(waiting)

    def _swaps_behind(self, stuck: Sequence) -> list[tuple[Sequence, Sequence]]:
        """Pairs of a sequence queued behind `stuck`, and one of its tenant's that it outranks."""
        firsts = self._waiting.firsts_behind(stuck, self._shares)
        return self._shares.own_victims(firsts) if firsts else []

    def _preempt(self, sequence: Sequence, now: float) -> None:
        """Requeue it with its decoder suspended. Pages evicted meanwhile are recomputed later."""
        self._stop_running(sequence, now)
        self._waiting.add(sequence)
        self.preemptions += 1

    def _stop_running(self, sequence: Sequence, now: float, is_suspect: bool = False) -> None:
        if is_suspect:
            self._cache.release(sequence.table, is_suspect)
        else:
            self._cache.close(sequence.table, sequence.keys)
        if self._draft_model:
            self._draft_model.pages.release(sequence)
        self.running.remove(sequence)
        self._shares.remove(sequence)
        self._waiting.note_served(sequence, now)

    def _retire(self, sequence: Sequence, now: float, is_suspect: bool = False) -> None:
        with self._lock:
            self._stop_running(sequence, now, is_suspect)
        sequence.close()


def _is_awaited(sequence: Sequence, forward_pass: ForwardPass) -> bool:
    """False if its sequence has ended since it was queued, or its decoder has discarded it.

    Such a pass writes only slots past the sequence's committed ones, before any later pass runs.
    """
    is_discarded = forward_pass is not sequence.next_pass and forward_pass.is_ahead
    return bool(sequence.table.pages) and not is_discarded


def _shared_length(one: Sequence, other: Sequence, grid: BlockGrid) -> int:
    """The tokens of their prompts that both need cached, and that are the same."""
    length = min(len(one.prompt), len(other.prompt), one.next_pass.context, other.next_pass.context)
    differing = np.flatnonzero(one.prompt[:length] != other.prompt[:length])
    return grid.floor(int(differing[0]) if len(differing) else length)


def _end_of_first_turn(sequence: Sequence) -> list[int]:
    """Where other chats may well leave a long system turn: a few tokens after its stop token."""
    stops = np.flatnonzero(np.isin(sequence.prompt, list(sequence.state.stop_ids)))
    forks = stops[stops >= PROMPT_TAIL][:1] + PROMPT_TAIL // 2
    is_new = (forks > sequence.table.computed + PROMPT_TAIL) & (forks < len(sequence.prompt))
    return forks[is_new].tolist()
