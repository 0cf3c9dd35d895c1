"""The queue of waiting sequences, and the fair shares that decide who runs and who gives way."""

import heapq
import math
from bisect import insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from remask.engine.cache.pages import PagePool, Tenant
from remask.engine.sequence import Sequence, User

MOST_WAITING = 4096  # for one user, and twice that for all
_LONG_ANSWER = 256  # tokens: a larger `max_tokens` says little about an answer's length

_OPTIMISM = 4  # most answers end well before `max_tokens`, and drafts make them faster
_HALF_LIFE_SECONDS = 30.0
# When tenants are compared, a page that is held weighs less than one that is wanted. Otherwise two
# tenants that grow side by side would keep preempting each other.
_HELD_PAGES_WEIGHT = 0.75


class Shares:
    """Tenants are compared by what they hold. `priority` and `user` count only within a tenant."""

    def __init__(self, running: list[Sequence], places: int, pool: PagePool) -> None:
        """`running` is the scheduler's own list, and `places` the most that it may have."""
        self._running, self._places, self._pool = running, places, pool
        self.tenants, self.users = Counter[Tenant](), Counter[User]()

    def add(self, sequence: Sequence) -> None:
        self.tenants[sequence.tenant] += 1
        self.users[sequence.user] += 1

    def remove(self, sequence: Sequence) -> None:
        self.tenants -= Counter([sequence.tenant])  # which drops a count of 0
        self.users -= Counter([sequence.user])

    def victim_for_growth(self) -> Sequence:
        """The sequence to preempt when the pool runs out: one of the tenant with most pages."""
        return self._most_expendable(max(self.tenants, key=self._pool.pages_in_use.__getitem__))

    def victim_of_another_tenant(self, waiting: Sequence, own_ahead: int = 0) -> Sequence | None:
        """A sequence whose tenant holds more than `waiting`'s would with it and `own_ahead` more.

        When pages are short, a tenant's share is that of the places or of the pages, whichever is
        larger, as in dominant resource fairness.
        """
        pool, own = self._pool, waiting.tenant
        lacks_pages = waiting.pages_wanted and len(self._running) < self._places
        a_page = self._places / pool.size if lacks_pages else 0  # in places

        def held(tenant: Tenant) -> float:
            pages = pool.pages_in_use[tenant] * _HELD_PAGES_WEIGHT
            return max(self.tenants[tenant], pages * a_page)

        pages = pool.pages_in_use[own] + waiting.pages_wanted
        claimed = max(self.tenants[own] + own_ahead + 1, pages * a_page)
        larger = [tenant for tenant in self.tenants if tenant != own and held(tenant) > claimed]
        return self._most_expendable(max(larger, key=held)) if larger else None

    def own_victim(self, waiting: Sequence, own_ahead: int = 0) -> Sequence | None:
        """A sequence of the same tenant with a lower priority, or whose user runs two more."""
        if waiting.tenant not in self.tenants:
            return None
        victim = self._most_expendable(waiting.tenant)
        return victim if self._outranks(waiting, victim, own_ahead) else None

    def own_victims(self, waiting: Iterable[Sequence]) -> list[tuple[Sequence, Sequence]]:
        """Pair each of `waiting` with its `own_victim`, if any. Their tenants must differ."""
        last = {each.tenant: each for each in sorted(self._running, key=self._expendability)}
        pairs = ((each, last[each.tenant]) for each in waiting if each.tenant in last)
        return [(each, victim) for each, victim in pairs if self._outranks(each, victim)]

    def _outranks(self, waiting: Sequence, running: Sequence, own_ahead: int = 0) -> bool:
        share = self.users[waiting.user] + own_ahead
        return self._expendability(running)[:2] > (waiting.request.priority, share + 1)

    def _most_expendable(self, tenant: Tenant) -> Sequence:
        own = (each for each in self._running if each.tenant == tenant)
        return max(own, key=self._expendability)

    def _expendability(self, sequence: Sequence) -> tuple[int, int, float]:
        return sequence.request.priority, self.users[sequence.user], sequence.arrived


def expected_tokens(sequence: Sequence) -> int:
    return min(sequence.state.end - sequence.state.prompt_length, _LONG_ANSWER)


@dataclass
class _Lane:
    """One user's sequences of one priority, the oldest first."""

    sequences: list[Sequence] = field(default_factory=list)
    tokens: int = 0


class _TenantQueue:
    """The lowest `priority` goes first, then the user with the fewest running sequences.

    Users who tie take turns.
    """

    def __init__(self, now: float) -> None:
        self.last_served, self._length = now, 0
        self._lanes: dict[tuple[int, User], _Lane] = {}
        self._last_served: dict[User, float] = {}
        self.counts = Counter[User]()

    def __len__(self) -> int:
        return self._length

    @property
    def tokens(self) -> int:
        return sum(lane.tokens for lane in self._lanes.values())

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for lane in self._lanes.values() for sequence in lane.sequences)

    def add(self, sequence: Sequence) -> None:
        user = sequence.user
        lane = self._lanes.setdefault((sequence.request.priority, user), _Lane())
        insort(lane.sequences, sequence, key=lambda each: each.arrived)
        lane.tokens += expected_tokens(sequence)
        self.counts[user] += 1
        self._length += 1
        self._last_served.setdefault(user, sequence.arrived)

    def remove(self, sequence: Sequence) -> None:
        key = _, user = sequence.request.priority, sequence.user
        lane = self._lanes[key]
        lane.sequences.remove(sequence)
        lane.tokens -= expected_tokens(sequence)
        if not lane.sequences:
            del self._lanes[key]
        self.counts[user] -= 1
        self._length -= 1
        if not self.counts[user]:
            del self.counts[user], self._last_served[user]

    def note_served(self, user: User, now: float) -> None:
        self.last_served = now
        if user in self._last_served:
            self._last_served[user] = now

    def in_order(self, running: Counter[User]) -> Iterator[Sequence]:
        def ranked(priority: int, user: User, lane: _Lane) -> Iterator[tuple[tuple, Sequence]]:
            for share, sequence in enumerate(lane.sequences, running[user]):
                yield (priority, share, self._last_served[user]), sequence

        lanes = (ranked(*key, lane) for key, lane in self._lanes.items())
        return (sequence for _, sequence in heapq.merge(*lanes, key=lambda pair: pair[0]))

    def ahead_of(self, new: Sequence, running: Counter[User]) -> tuple[int, float]:
        own_priority, own_user = new.request.priority, new.user
        own_share = running[own_user] + self.counts[own_user]
        count, tokens = 0, 0.0
        for (priority, user), lane in self._lanes.items():
            if priority <= own_priority:
                most = own_share + 1 - running[user] if priority == own_priority else math.inf
                ahead = int(max(min(len(lane.sequences), most), 0))
                count += ahead
                tokens += lane.tokens * ahead / len(lane.sequences)
        return count, tokens


class WaitingQueue:
    """The tenant with the fewest running sequences goes first. Tenants that tie take turns."""

    def __init__(self) -> None:
        self._queues: dict[Tenant, _TenantQueue] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[Sequence]:
        return chain.from_iterable(self._queues.values())

    def add(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.tenant, _TenantQueue(sequence.arrived)).add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._queues[sequence.tenant].remove(sequence)
        if not self._queues[sequence.tenant]:
            del self._queues[sequence.tenant]

    def note_served(self, sequence: Sequence, now: float) -> None:
        if queue := self._queues.get(sequence.tenant):
            queue.note_served(sequence.user, now)

    def count_of_user(self, new: Sequence) -> int:
        queue = self._queues.get(new.tenant)
        return queue.counts[new.user] if queue else 0

    def has_room_for(self, new: Sequence) -> bool:
        """A full queue still takes a tenant that has less than an equal share of it."""
        if self.count_of_user(new) >= MOST_WAITING:
            return False
        share = 2 * MOST_WAITING // len(self._queues.keys() | {new.tenant})
        is_full = sum(map(len, self._queues.values())) >= 2 * MOST_WAITING
        return not is_full or len(self._queues.get(new.tenant, ())) < share

    def in_order(self, shares: Shares) -> Iterator[Sequence]:
        """As they would be admitted, if none ended meanwhile. The queue must not change."""
        users = shares.users.copy()

        def ranked(queue: _TenantQueue, running: int) -> Iterator[tuple[tuple, Sequence]]:
            last_served = queue.last_served
            numbered = enumerate(queue.in_order(users), running)
            return (((share, last_served), sequence) for share, sequence in numbered)

        queues = [ranked(queue, shares.tenants[tenant]) for tenant, queue in self._queues.items()]
        return (sequence for _, sequence in heapq.merge(*queues, key=lambda pair: pair[0]))

    def firsts_behind(self, first: Sequence, shares: Shares) -> list[Sequence]:
        """Each other tenant's first sequence that has no pages yet and waits for no prefill."""
        firsts: list[Sequence] = []
        for tenant, queue in self._queues.items():
            if tenant != first.tenant:
                in_order = queue.in_order(shares.users)
                firsts += islice((s for s in in_order if not (s.table.pages or s.waits_for)), 1)
        return firsts

    def ahead_of(self, new: Sequence, shares: Shares) -> tuple[int, int, float]:
        """Of the sequences to be admitted before a new one: how many are its tenant's, how many
        there are in all, and their expected tokens."""
        own = self._queues.get(new.tenant)
        own_count, tokens = own.ahead_of(new, shares.users) if own else (0, 0.0)
        count, own_share = own_count, shares.tenants[new.tenant] + own_count
        for tenant, queue in self._queues.items():
            if queue is not own:
                ahead = max(min(len(queue), own_share + 1 - shares.tenants[tenant]), 0)
                count += ahead
                tokens += queue.tokens * ahead / len(queue)
        return own_count, count, tokens


class WaitEstimate:
    """Estimates the time in the queue, so that a request which would wait too long fails at once.

    A wrong refusal is worse than a late one, which `max_wait` bounds anyway. So the estimate starts
    optimistic whenever a queue forms, and rises only with the time that this queue has taken.
    """

    def __init__(self) -> None:
        self._seconds = self._tokens = 0.0
        self._updated: float | None = None

    def observe(self, now: float, admitted_tokens: int, has_queue: bool) -> None:
        """Note a step, and the expected tokens of the sequences that it admitted."""
        if not has_queue or self._updated is None:
            self._seconds = self._tokens = 0.0
        else:
            elapsed = now - self._updated
            keep = 0.5 ** (elapsed / _HALF_LIFE_SECONDS)
            self._seconds = self._seconds * keep + elapsed
            self._tokens = self._tokens * keep + admitted_tokens
        self._updated = now if has_queue else None

    def seconds_for(self, tokens: float, running_tokens: float, seconds_a_token: float) -> float:
        """The time to admit `tokens` more. `seconds_a_token` is that of plain decoding."""
        prior = running_tokens * seconds_a_token / _OPTIMISM
        return tokens * (self._seconds + prior) / max(self._tokens + running_tokens, 1)
