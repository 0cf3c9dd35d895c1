"""Keys and values of earlier text, kept for requests that begin the same way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from remask.decoding.passes import Grid
from remask.runtimes.base import Runtime

_MOST_ENTRIES = 128  # they are searched one by one


class _Entry(NamedTuple):
    tokens: np.ndarray
    grid: Grid
    saved: Any


class PrefixStore:
    """Bounded in bytes. The entry that was used least recently leaves first."""

    def __init__(self, runtime: Runtime, most_bytes: float, bytes_a_token: int) -> None:
        self._runtime = runtime
        self._most_tokens = int(most_bytes // bytes_a_token)
        self._entries: list[_Entry] = []

    def restore(self, row: int, tokens: Sequence[int], grid: Grid) -> int:
        """Fill the row with the longest known prefix of `tokens`, and return its length."""
        shared = self._shared_lengths(np.array(tokens), grid)
        length = max(shared, default=0)
        if length:
            entry = self._touch(shared.index(length))
            self._runtime.restore(row, entry.saved, length)
        return length

    def keep(self, row: int, tokens: Sequence[int], grid: Grid) -> None:
        """Copy the row's committed slots, which hold `tokens`."""
        new = np.array(tokens[: grid.floor(self._most_tokens)])
        if not len(new):
            return
        shared = self._shared_lengths(new, grid)
        if len(new) in shared:
            self._touch(shared.index(len(new)))
            return
        pairs = zip(self._entries, shared, strict=True)
        self._entries = [entry for entry, length in pairs if length < len(entry.tokens)]
        del self._entries[: 1 - _MOST_ENTRIES]
        while len(new) + sum(len(entry.tokens) for entry in self._entries) > self._most_tokens:
            del self._entries[0]
        self._entries.append(_Entry(new, grid, self._runtime.save(row, len(new))))

    def _touch(self, index: int) -> _Entry:
        self._entries.append(self._entries.pop(index))
        return self._entries[-1]

    def _shared_lengths(self, tokens: np.ndarray, grid: Grid) -> list[int]:
        """In whole blocks of the same grid, since a token's keys depend on all of its block."""
        lengths = []
        for entry in self._entries:
            length = min(len(tokens), len(entry.tokens)) if entry.grid == grid else 0
            differences = np.flatnonzero(tokens[:length] != entry.tokens[:length])
            lengths.append(grid.floor(int(differences[0]) if len(differences) else length))
        return lengths
