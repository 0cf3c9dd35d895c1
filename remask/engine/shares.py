"""Each tenant's and each user's share of the running sequences, and who gives way to whom."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeVar

from remask.engine.cache.pages import PagePool, Tenant
from remask.engine.sequence import Sequence, User

Key = TypeVar("Key", bound=Hashable)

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
        count_down(self.tenants, sequence.tenant)
        count_down(self.users, sequence.user)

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


def count_down(counts: Counter[Key], key: Key) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
