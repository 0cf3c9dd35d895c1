"""Decides when a stream gets its next update.

An update costs the host more than a token does, so when steps are fast several steps share one.
Streams take turns, since a burst of all their updates would leave a GPU waiting. A first update,
a last one and the frames of `diffusing` never wait.
"""

import math
from itertools import islice

from remask.engine.sequence import Sequence
from remask.engine.token_budget import ScheduledPass

_SECONDS_A_STREAM = 0.002
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.005, 0.05


class Reporter:
    def __init__(self) -> None:
        self._pending: dict[Sequence, None] = {}
        self._next_flush, self._due = 0.0, 0  # how many, from the one that has waited longest

    def before_pass(self, batch: list[ScheduledPass], now: float, seconds: float) -> None:
        """Updates that would be overdue after the pass's predicted `seconds` are due now."""
        for sequence, _, is_prefill in batch:
            if sequence.request.diffusing and not is_prefill:
                sequence.report()  # the canvas as it goes into this pass
        if (count := len(self._pending)) and (late := now + seconds - self._next_flush) >= 0:
            interval = max(min(count * _SECONDS_A_STREAM, _LONGEST_INTERVAL), _SHORTEST_INTERVAL)
            self._due = min(math.ceil(count * max(late, seconds) / interval), count)
            self._next_flush = now + interval * self._due / count

    def after_pass(self, batch: list[ScheduledPass]) -> None:
        for sequence, _, is_prefill in batch:
            if is_prefill or sequence.ended or sequence.request.diffusing:
                continue
            if not sequence.has_reported:
                sequence.report()
            elif sequence.is_streamed:
                self._pending[sequence] = None

    def flush_if_due(self) -> None:
        due, self._due = list(islice(self._pending, self._due)), 0
        for sequence in due:
            del self._pending[sequence]
            sequence.report()

    def flush(self) -> None:
        self._due = len(self._pending)
        self.flush_if_due()
