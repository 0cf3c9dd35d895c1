"""Finds the page that holds given tokens, after a given prefix."""

import hashlib
from array import array
from bisect import bisect_left, insort
from collections.abc import Sequence

from remask.forward import BlockGrid

Tokens = tuple[int, ...]


def root_key(scope: bytes, grid: BlockGrid) -> bytes:
    """The key of the empty prefix. Keys and values depend on the grid, so grids share nothing."""
    return extend_key(scope, grid)


def extend_key(prefix: bytes, tokens: Tokens) -> bytes:
    return hashlib.blake2b(prefix + array("i", tokens).tobytes(), digest_size=16).digest()


class PrefixCache:
    """An index of pages, by the key of the pages before them and by their own tokens."""

    def __init__(self) -> None:
        self._after: dict[bytes, list[tuple[Tokens, int]]] = {}  # sorted
        self._entries: dict[int, tuple[bytes, Tokens]] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._entries

    def longest_match(self, prefix: bytes, tokens: Tokens) -> tuple[int, int]:
        """How many of `tokens` the best page after `prefix` starts with, and that page."""
        pages = self._after.get(prefix, ())
        at = bisect_left(pages, (tokens,))
        # In sorted order, the longest common prefix is with a neighbour.
        neighbours = pages[max(at - 1, 0) : at + 1]
        return max(
            ((common_length(tokens, held), page) for held, page in neighbours), default=(0, -1)
        )

    def add(self, page: int, prefix: bytes, tokens: Tokens) -> None:
        self.remove(page)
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
