"""Counts the draft tokens that were verified and accepted, by their source."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from remask.decoding.state import DecodingState

DRAFTER, COPY, ADAPTER = "drafter", "copy", "adapter"  # the first is a head or a draft model


class Verified(NamedTuple):
    """The fields have the names of vLLM's counters."""

    drafts: int  # passes that verified some of the source's tokens
    draft_tokens: int
    accepted_tokens: int


class DraftCounts:
    def __init__(self) -> None:
        self._totals = Counter[tuple[str, str]]()
        self.on_drafter: Callable[[DecodingState, Verified], None] = lambda state, verified: None

    def add(self, state: DecodingState, source: str, verified: Verified) -> None:
        for field, count in zip(Verified._fields, verified, strict=True):
            self._totals[source, field] += count
        if source == DRAFTER:
            self.on_drafter(state, verified)

    def stats(self) -> dict[str, int]:
        return {
            f"{source}_{field}": self._totals[source, field]
            for source in (DRAFTER, COPY, ADAPTER)
            for field in Verified._fields
        }
