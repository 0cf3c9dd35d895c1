"""Gives each sequence its pages, for any `CacheLayout`, and shares those of common prefixes.

A block table has a row for each `PAGE_SIZE` slots, and a column for each group of layers. Groups
differ only in how many rows they keep behind the committed text: all, or those of their window.
A model with recurrent layers also needs a state, so its hits end where a snapshot of one reaches.
"""

import hashlib
import logging
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from remask.engine.cache.pages import PagePool, Tenant, Tokens
from remask.engine.cache.states import NO_TEXT, PROMPT_TAIL, HeldStates, State, StatePool
from remask.forward import MAX_DRAFT_WIDTH, BlockGrid, ForwardPass
from remask.program.caches import PAGE_SIZE
from remask.runtimes.base import PageStore

log = logging.getLogger(__name__)

# During prefill, a windowed group always has pages for a chunk of this many tokens and a block.
RESERVED_CHUNK = 256
_ALL_ROWS = 1 << 40
_SNAPSHOT_INTERVAL = 2048  # tokens of a long prompt. Before the first, they come at each doubling


@dataclass(slots=True)
class BlockTable:
    """One sequence's pages. Without a `grid`, as under full attention, none is shared or freed."""

    grid: BlockGrid | None
    scope: bytes  # only tables of one `Request.cache_scope` share pages
    tenant: Tenant = None  # whose pages they count as
    pages: "array[int]" = field(default_factory=lambda: array("q"))  # row by row
    rows: list[range] = field(default_factory=list)  # those in which each group holds a page
    reserved: int = 0  # the slot up to which every group has pages
    computed: int = 0  # leading slots whose keys and values have been written
    full_rows: int = 0  # leading rows that are complete, and in the prefix cache if there is one
    key: bytes = b""  # a hash of those rows' tokens
    forks: list[int] = field(default_factory=list)  # lengths that other prompts may well share
    states: HeldStates = field(default_factory=HeldStates)

    def held(self) -> list[int]:
        """The pages that it holds a reference to, row by row."""
        return _pages_in(self.pages, self.rows)


class PrefixMatch(NamedTuple):
    length: int  # in tokens
    pages: list[int]  # row by row. Those of the last row are copied, if `length` reaches into it
    rows: list[range]  # the full rows that each group shares
    key: bytes  # of the full rows
    forks: list[int]  # for `BlockTable.forks`
    state: State = NO_TEXT


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def most_pages(windows: Sequence[int], slots: int, widest_pass: int) -> int:
    """The most pages that a sequence needs at once, on its way to `slots`."""
    ahead = 1 + pages_for(RESERVED_CHUNK + widest_pass)
    return sum(min(pages_for(slots), _rows_kept(window) + ahead) for window in windows)


class KVCache:
    """The scheduler's whole view of the cache: whether a sequence fits, and what is committed."""

    def __init__(
        self,
        store: PageStore,
        windows: Sequence[int],
        pages: int,
        most_cached: int,
        states: StatePool | None = None,
    ) -> None:
        """`most_cached` bounds the unused pages that are kept. With 0, nothing is shared."""
        self.pool, self._store, self.states = PagePool(store, pages, most_cached), store, states
        self.groups, self.shares_prefixes = len(windows), most_cached > 0
        self._kept = [_rows_kept(window) for window in windows]

    def match(self, table: BlockTable, tokens: Sequence[int], length: int) -> PrefixMatch:
        """The longest prefix of the first `length` tokens that every layer can continue from."""
        found = first = self._match_pages(table, tokens, length)
        if not self.states:
            return found
        while (best := self.states.match(table.scope, tokens, found.length))[0] < found.length:
            found = self._match_pages(table, tokens, best[0])
        # Where another prompt has left the same pages, a third may well do so too.
        forks = [first.length] * (first.length - found.length >= PROMPT_TAIL) + [length]
        return found._replace(forks=forks, state=best[1])

    def _match_pages(self, table: BlockTable, tokens: Sequence[int], length: int) -> PrefixMatch:
        if (grid := table.grid) is None or not self.shares_prefixes:
            return PrefixMatch(0, [], self._rows_behind(0), b"", [])
        pages, key, find = list[int](), _extend_key(table.scope, grid), self.pool.prefixes
        best, row, first_usable = (0, 0, key), 0, 0
        while True:
            start, is_usable = row * PAGE_SIZE, row >= first_usable
            wanted, is_full = _page_tokens(grid, tokens, start, length)
            common = len(wanted)
            for group, kept in enumerate(self._kept):
                matched, page = find.longest_match((group, key), wanted)
                pages.append(page)
                if matched < len(wanted):  # no prefix can end before its window has passed this row
                    common, first_usable = min(common, matched), max(first_usable, row + 1 + kept)
            if is_usable:
                best = max(grid.floor(start + common), start), row, key
            if not is_full or first_usable > _ALL_ROWS:
                break
            row, key = row + 1, _extend_key(key, wanted)
        hit, row, key = best
        # Later prompts may well end their hit where this one does, where it would have but for a
        # window's evicted pages, or where this prompt ends.
        forks = [hit, start, length]
        return PrefixMatch(
            hit, pages[: (row + 1) * self.groups], self._rows_behind(row), key, forks
        )

    def pages_needed(self, table: BlockTable, match: PrefixMatch, end: int, context: int) -> int:
        """How many of the pool's available pages `open` would take."""
        stops = self._stops(table.grid, match.length, end, context)
        in_use = sum(self.pool.references[page] > 0 for page in _pages_in(match.pages, match.rows))
        return sum(stops) - sum(rows.start for rows in match.rows) - in_use

    def open(self, table: BlockTable, match: PrefixMatch, end: int, context: int) -> None:
        """Fill an empty table from `match`, and `reserve`. `pages_needed` must be available."""
        table.full_rows = match.rows[0].stop
        table.computed = table.reserved = table.full_rows * PAGE_SIZE
        table.pages = array("q", match.pages[: table.full_rows * self.groups])
        table.rows, table.key, table.forks = list(match.rows), match.key, match.forks
        for page in table.held():
            self.pool.acquire(page, table.tenant)
        self._fill_behind_windows(table)
        if match.length > table.computed and self._copy_row(table, match.pages[-self.groups :]):
            table.computed = match.length
        if self.states and table.computed >= match.state.start:
            self.states.open(table.states, match.state)
        elif self.states:  # the row wasn't copied, and the snapshot is past it
            table.computed = 0
        self.reserve(table, end, context)

    def reserve(self, table: BlockTable, end: int, context: int = 0) -> bool:
        """Take pages for a pass that ends at slot `end`. False if too few are available.

        If much of the pass's `context` is still to be prefilled, a windowed group takes pages only
        as far as the next chunk.
        """
        if end <= table.reserved:
            return True
        stops = self._stops(table.grid, table.computed, end, context)
        missing = [range(rows.stop, stop) for rows, stop in zip(table.rows, stops, strict=True)]
        if sum(map(len, missing)) > self.pool.num_available:
            return False
        table.pages.extend([-1] * (max(stops) * self.groups - len(table.pages)))
        for group, new in enumerate(missing):
            for row in new:
                table.pages[row * self.groups + group] = self.pool.allocate(table.tenant)
            table.rows[group] = range(table.rows[group].start, new.start + len(new))
        table.reserved = PAGE_SIZE * min([rows.stop for rows in table.rows])
        return True

    def commit(self, table: BlockTable, tokens: Sequence[int], partial: bool) -> None:
        """The computed slots are final. Cache their pages, and free those that a window has left.

        With `partial`, the last row goes in the prefix cache even if it is not full.
        """
        if table.grid is None:
            return
        if not self.shares_prefixes:
            table.full_rows = table.computed // PAGE_SIZE
        while self.shares_prefixes and (start := table.full_rows * PAGE_SIZE) < table.computed:
            if not partial and table.computed < start + PAGE_SIZE:
                break
            held, is_full = _page_tokens(table.grid, tokens, start, table.computed)
            for group in range(self.groups):
                self._index(table, group, held, is_full)
            if not is_full:
                break
            table.full_rows, table.key = table.full_rows + 1, _extend_key(table.key, held)
        if table.full_rows > min(self._kept):
            self._slide_windows(table)

    def chunk_end(self, table: BlockTable, end: int) -> int:
        """`end`, or a fork before it, where a prefill chunk should stop to leave a snapshot."""
        ahead = sorted(fork for fork in table.forks if fork > table.computed)
        if not (self.states and self.shares_prefixes and ahead):
            return end
        return min(max(fork for fork in ahead if fork - ahead[0] < PROMPT_TAIL), end)

    def commit_state(self, table: BlockTable, ran: ForwardPass, tokens: Sequence[int]) -> None:
        """Go on from the state that a pass wrote. Keep a snapshot if later prompts may want it."""
        if not self.states:
            return
        self.states.commit(table.states, ran)
        state, before, now = table.states.current, ran.context, table.computed
        is_at_fork = any(max(state.start, before) <= fork <= now for fork in table.forks)
        interval = min(1 << before.bit_length(), _SNAPSHOT_INTERVAL)
        is_due = now - before > MAX_DRAFT_WIDTH and before // interval < now // interval
        if (is_at_fork or is_due) and state.start < now:
            self.states.keep(state, table.scope, tokens[:now], is_likely=is_at_fork)

    def close(self, table: BlockTable, tokens: Sequence[int]) -> None:
        """Leave all that the table has computed in the prefix cache, and `release` it."""
        self.commit(table, tokens, partial=True)
        if self.states and table.states.current.start < table.computed:
            self.states.keep(table.states.current, table.scope, tokens[: table.computed], True)
        self.release(table)

    def release(self, table: BlockTable, is_suspect: bool = False) -> None:
        """Empty the table. Pages that may hold a NaN leave the prefix cache, and are zeroed."""
        for page in reversed(table.held()):  # so that a prefix is evicted from its end
            if is_suspect:
                self.pool.mark_suspect(page)
            self.pool.drop(page)
        if self.states:
            self.states.release(table.states)
        table.pages, table.rows = array("q"), []
        table.reserved = table.computed = table.full_rows = 0

    def _rows_behind(self, row: int) -> list[range]:
        """For each group, the rows before `row` that a pass which starts in `row` can read."""
        return [range(max(row - kept, 0), row) for kept in self._kept]

    def _stops(self, grid: BlockGrid | None, computed: int, end: int, context: int) -> list[int]:
        """For each group, the row before which `reserve` gives it pages."""
        if grid is None or context - computed <= (chunk := RESERVED_CHUNK + grid.size):
            return [pages_for(end)] * self.groups
        # A whole window is taken from the start, so that an admitted prompt can be finished.
        reaches = (max(computed, kept * PAGE_SIZE) + chunk for kept in self._kept)
        return [pages_for(min(reach, end)) for reach in reaches]

    def _copy_row(self, table: BlockTable, sources: list[int]) -> bool:
        """Append a row of the table's own pages. Returns whether they are copies of `sources`."""
        is_copied = True
        for source in sources:  # so that one group's copy doesn't evict another's source
            self.pool.acquire(source, table.tenant)
        for source in sources:
            self.pool.drop(source)
            table.pages.append(own := self.pool.allocate(table.tenant))
            try:
                if own != source:  # otherwise it was evicted, and is ours as it is
                    self._store.copy_page(source, own)
            except Exception:
                log.exception("A cached page could not be copied, and is computed again")
                is_copied = False
        table.rows = [range(rows.start, rows.stop + 1) for rows in table.rows]
        return is_copied

    def _index(self, table: BlockTable, group: int, held: Tokens, is_full: bool) -> None:
        """Index a group's page in the table's next row, unless another holds the same tokens."""
        pool, at, prefix = self.pool, table.full_rows * self.groups + group, (group, table.key)
        pool.prefixes.remove(own := table.pages[at])
        matched, other = pool.prefixes.longest_match(prefix, held)
        if matched < len(held):
            if matched and matched == pool.prefixes.length_of(other):  # ours goes on from it
                pool.forget(other)
            pool.prefixes.add(own, prefix, held)
            return
        pool.acquire(other, table.tenant)
        if is_full:  # share it
            table.pages[at] = other
        pool.drop(own if is_full else other)  # which leaves `other` the most recently used

    def _slide_windows(self, table: BlockTable) -> None:
        """A page that a window has left is evicted first, unless a hit at a fork would need it."""
        forks = [length // PAGE_SIZE for length in table.forks]
        for group, needed in enumerate(self._rows_behind(table.full_rows)):
            rows, reach = table.rows[group], self._kept[group] + 1  # a hit may end a row earlier
            for row in range(rows.start, needed.start):
                is_near_fork = any(0 <= fork - row <= reach for fork in forks)
                self.pool.drop(table.pages[row * self.groups + group], not is_near_fork)
            table.rows[group] = range(needed.start, rows.stop)
        self._fill_behind_windows(table)

    def _fill_behind_windows(self, table: BlockTable) -> None:
        """Point the freed entries at the group's first page. A runtime may gather them and mask
        them out, and another sequence's NaN would get through that mask."""
        for group, rows in enumerate(table.rows):
            first = rows.start * self.groups + group
            table.pages[group : first : self.groups] = table.pages[first : first + 1] * rows.start


def _rows_kept(window: int) -> int:
    """The rows that a group keeps before the one in which the committed text ends.

    A pass starts at that end or later, except that a GPU moves a draft model's pass back by up to
    `MAX_DRAFT_WIDTH` slots.
    """
    return pages_for(window - 1 + MAX_DRAFT_WIDTH) if window else _ALL_ROWS


def _pages_in(pages: Sequence[int], rows: Sequence[range]) -> list[int]:
    """The pages in each group's `rows` of a table, row by row."""
    entries = (row * len(rows) + group for group, own in enumerate(rows) for row in own)
    return [pages[at] for at in sorted(entries)]


def _extend_key(prefix: bytes, tokens: Tokens) -> bytes:
    """The first key hashes the scope and the grid, since keys and values depend on the grid."""
    return hashlib.blake2b(prefix + array("i", tokens).tobytes(), digest_size=16).digest()


def _page_tokens(
    grid: BlockGrid, tokens: Sequence[int], start: int, length: int
) -> tuple[Tokens, bool]:
    """The tokens that a page's contents depend on, and whether all of them are within `length`.

    A token sees the rest of its block, so they reach to the end of the page's last block.
    """
    end = grid.ceil(start + PAGE_SIZE)
    return tuple(tokens[start : min(end, length)]), end <= length
