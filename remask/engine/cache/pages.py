"""The pool of pages, which are shared by reference count, and the prefix cache that indexes it."""

import logging
from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence

from remask.runtimes.base import PageStore

log = logging.getLogger(__name__)

Tenant = str | None
Tokens = tuple[int, ...]


class PagePool:
    """Each page is free, in use by sequences, or unused but kept in the prefix cache."""

    def __init__(self, store: PageStore, size: int, most_cached: int) -> None:
        self.size, self._store, self._most_cached = size, store, most_cached
        self.prefixes = PrefixIndex()
        self.pages_in_use = Counter[Tenant]()
        self.references = [0] * size
        self._holders: list[Tenant] = [None] * size
        # A stack, so that a CPU touches new memory only when no page that it has used is free.
        self._free = list(reversed(range(size)))
        # The unused pages of the prefix cache, in two queues: the least recently used first.
        self._evicted_first = OrderedDict[int, None]()
        self._evicted_last = OrderedDict[int, None]()
        self._suspect: set[int] = set()  # to be zeroed once no sequence uses them

    @property
    def num_cached(self) -> int:
        return len(self._evicted_first) + len(self._evicted_last)

    @property
    def num_available(self) -> int:
        return len(self._free) + self.num_cached

    def allocate(self, tenant: Tenant) -> int:
        if not self._free:
            self._evict()
        self.acquire(page := self._free.pop(), tenant)
        return page

    def acquire(self, page: int, tenant: Tenant) -> None:
        if not self.references[page]:
            self._holders[page] = tenant
            self.pages_in_use[tenant] += 1
            self._unqueue(page)
        self.references[page] += 1

    def drop(self, page: int, evict_first: bool = False) -> None:
        """Give up a reference. After the last one, the page is cached if it is indexed, or free."""
        self.references[page] -= 1
        if self.references[page]:
            return
        self.pages_in_use[holder := self._holders[page]] -= 1
        if not self.pages_in_use[holder]:
            del self.pages_in_use[holder]
        if page in self.prefixes:
            (self._evicted_first if evict_first else self._evicted_last)[page] = None
            if self.num_cached > self._most_cached:
                self._evict()
            return
        self._free.append(page)
        if page in self._suspect:
            self._suspect.remove(page)
            try:
                self._store.clear_pages([page])
            except Exception:
                log.exception("A page of a failed request could not be zeroed")

    def forget(self, page: int) -> None:
        """Remove a page from the prefix cache."""
        self.prefixes.remove(page)
        if self._unqueue(page):
            self._free.append(page)

    def mark_suspect(self, page: int) -> None:
        """A page in use may hold a NaN: never share it again, and zero it before its next use."""
        self._suspect.add(page)
        self.prefixes.remove(page)

    def _evict(self) -> None:
        self.forget(next(iter(self._evicted_first or self._evicted_last)))

    def _unqueue(self, page: int) -> bool:
        """Take a page out of the eviction queues. Returns whether it was in one."""
        queue = self._evicted_first if page in self._evicted_first else self._evicted_last
        return queue.pop(page, False) is None


class PrefixIndex:
    """Finds pages by a key for all the text before them, and by their own tokens."""

    def __init__(self) -> None:
        self._after: dict[Hashable, list[tuple[Tokens, int]]] = {}  # sorted
        self._entries: dict[int, tuple[Hashable, Tokens]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._entries

    def longest_match(self, prefix: Hashable, tokens: Tokens) -> tuple[int, int]:
        """How many of `tokens` the best page after `prefix` starts with, and that page."""
        pages = self._after.get(prefix, ())
        at = bisect_left(pages, (tokens,))
        # In sorted order, the longest common prefix is with a neighbour.
        neighbours = pages[max(at - 1, 0) : at + 1]
        return max(
            ((common_length(tokens, held), page) for held, page in neighbours), default=(0, -1)
        )

    def add(self, page: int, prefix: Hashable, tokens: Tokens) -> None:
        self._entries[page] = prefix, tokens
        insort(self._after.setdefault(prefix, []), (tokens, page))

    def remove(self, page: int) -> None:
        if entry := self._entries.pop(page, None):
            prefix, tokens = entry
            pages = self._after[prefix]
            del pages[bisect_left(pages, (tokens, page))]
            if not pages:
                del self._after[prefix]

    def length_of(self, page: int) -> int:
        return len(self._entries[page][1])


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    if one == other:
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
