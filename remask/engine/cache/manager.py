"""The paged KV cache: a pool of pages, shared by reference count, with a prefix cache over them.

The runtime holds the pages' memory. This module only decides which page holds what.
"""

import logging
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from remask.engine.cache.prefixes import PrefixCache, Tokens, extend_key, root_key
from remask.forward import BlockGrid
from remask.program.caches import PAGE_SIZE
from remask.runtimes.base import PageStore

log = logging.getLogger(__name__)

Tenant = str | None


@dataclass(slots=True)
class BlockTable:
    """One sequence's pages. Without a `grid`, as under full attention, none is ever shared."""

    grid: BlockGrid | None
    scope: bytes  # only tables of one `Request.cache_scope` share pages
    tenant: Tenant = None  # whose pages they count as
    pages: "array[int]" = field(default_factory=lambda: array("q"))  # a batch copies these fast
    computed: int = 0  # leading slots whose keys and values are valid
    full_pages: int = 0  # leading pages that are in the prefix cache, and never written again
    key: bytes = b""  # of those pages


class PrefixMatch(NamedTuple):
    pages: list[int]  # to share
    key: bytes  # of those pages
    partial_page: int  # to copy, if `length` reaches into it
    length: int  # in tokens


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


class KVCache:
    """Each page is free, in use by sequences, or unused but kept for its prefix."""

    def __init__(self, store: PageStore, pages: int, most_cached: int) -> None:
        """`most_cached` bounds the unused pages that are kept. With 0, nothing is shared."""
        self.num_pages, self.shares_prefixes = pages, most_cached > 0
        self._store, self._most_cached = store, most_cached
        # A stack, so that a CPU touches new memory only when no page that it has used is free.
        self._free = list(reversed(range(pages)))
        self._references = [0] * pages
        self._holders: list[Tenant] = [None] * pages
        self.pages_in_use = Counter[Tenant]()
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._suspect: set[int] = set()  # to be zeroed once no sequence uses them
        self._prefixes = PrefixCache()

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._cached)

    def match(self, table: BlockTable, tokens: Sequence[int], length: int) -> PrefixMatch:
        """The longest cached prefix of the first `length` tokens."""
        pages: list[int] = []
        if (grid := table.grid) is None or not self.shares_prefixes:
            return PrefixMatch(pages, b"", -1, 0)
        key = root_key(table.scope, grid)
        while True:
            start = len(pages) * PAGE_SIZE
            wanted, is_full = _page_tokens(grid, tokens, start, length)
            matched, page = self._prefixes.longest_match(key, wanted)
            if not is_full or matched < len(wanted):
                return PrefixMatch(pages, key, page, max(grid.floor(start + matched), start))
            pages.append(page)
            key = extend_key(key, wanted)

    def pages_needed(self, match: PrefixMatch, slots: int) -> int:
        """How many of the available pages a new sequence of this length would take."""
        return pages_for(slots) - sum(self._references[page] > 0 for page in match.pages)

    def open(self, table: BlockTable, match: PrefixMatch, slots: int) -> None:
        """Fill an empty table, starting from `match`. `pages_needed` must be available."""
        for page in match.pages:
            self._acquire(page, table.tenant)
        table.pages, table.full_pages, table.key = (
            array("q", match.pages),
            len(match.pages),
            match.key,
        )
        table.computed = table.full_pages * PAGE_SIZE
        if match.length > table.computed:
            self._touch(match.partial_page)
            table.pages.append(own := self._allocate(table.tenant))
            try:
                if own != match.partial_page:  # otherwise it was evicted, and is ours as it is
                    self._store.copy_page(match.partial_page, own)
                table.computed = match.length
            except Exception:
                log.exception("A cached page could not be copied, and is computed again")
        self.reserve(table, slots)

    def reserve(self, table: BlockTable, slots: int) -> bool:
        """Grow the table to hold `slots`, unless the pages aren't available."""
        if slots > len(table.pages) * PAGE_SIZE:
            missing = pages_for(slots) - len(table.pages)
            if missing > self.num_available:
                return False
            table.pages.extend(self._allocate(table.tenant) for _ in range(missing))
        return True

    def share(self, table: BlockTable, tokens: Sequence[int], partial: bool) -> None:
        """Put the table's computed pages in the prefix cache: with `partial`, the last one too."""
        if table.grid is None or not self.shares_prefixes:
            return
        while (start := table.full_pages * PAGE_SIZE) < table.computed:
            if not partial and table.computed < start + PAGE_SIZE:
                return
            held, is_full = _page_tokens(table.grid, tokens, start, table.computed)
            self._index(table, held, is_full)
            if not is_full:
                return
            table.full_pages += 1
            table.key = extend_key(table.key, held)

    def release(self, table: BlockTable, is_suspect: bool = False) -> None:
        """Empty the table. Pages that may hold a NaN leave the prefix cache, and are zeroed."""
        if is_suspect:
            self._suspect.update(table.pages)
            for page in table.pages:
                self._prefixes.remove(page)
        for page in reversed(table.pages):  # so that a prefix is evicted from its end
            self._drop(page)
        table.pages, table.computed, table.full_pages = array("q"), 0, 0

    def _index(self, table: BlockTable, held: Tokens, is_full: bool) -> None:
        """Index the table's next page, unless another page holds the same tokens."""
        own = table.pages[table.full_pages]
        self._prefixes.remove(own)
        matched, other = self._prefixes.longest_match(table.key, held)
        if matched < len(held):
            if matched and matched == self._prefixes.length_of(other):  # ours goes on from it
                self._forget(other)
            self._prefixes.add(own, table.key, held)
        elif is_full:
            self._acquire(other, table.tenant)
            table.pages[table.full_pages] = other
            self._drop(own)
        else:
            self._touch(other)

    def _allocate(self, tenant: Tenant) -> int:
        if not self._free:
            self._forget(next(iter(self._cached)))
        self._acquire(page := self._free.pop(), tenant)
        return page

    def _acquire(self, page: int, tenant: Tenant) -> None:
        if not self._references[page]:
            self._holders[page] = tenant
            self.pages_in_use[tenant] += 1
        self._references[page] += 1
        self._cached.pop(page, None)

    def _touch(self, page: int) -> None:
        if page in self._cached:
            self._cached.move_to_end(page)

    def _forget(self, page: int) -> None:
        self._prefixes.remove(page)
        if page in self._cached:
            del self._cached[page]
            self._free.append(page)

    def _drop(self, page: int) -> None:
        self._references[page] -= 1
        if self._references[page]:
            return
        self.pages_in_use[holder := self._holders[page]] -= 1
        if not self.pages_in_use[holder]:
            del self.pages_in_use[holder]
        if page in self._prefixes:
            self._cached[page] = None
            if len(self._cached) > self._most_cached:
                self._forget(next(iter(self._cached)))
            return
        self._free.append(page)
        if page in self._suspect:
            self._suspect.remove(page)
            try:
                self._store.clear_pages([page])
            except Exception:
                log.exception("A page of a failed request could not be zeroed")


def _page_tokens(
    grid: BlockGrid, tokens: Sequence[int], start: int, length: int
) -> tuple[Tokens, bool]:
    """The tokens that a page's contents depend on, and whether all of them are within `length`.

    A token sees the rest of its block, so they reach to the end of the page's last block.
    """
    end = grid.ceil(start + PAGE_SIZE)
    return tuple(tokens[start : min(end, length)]), end <= length
