"""Decides when a stream gets its next update.

An update costs the host more than a token does, so when steps are fast several steps share one.
A first update, a last one and the frames of `diffusing` never wait.
"""

from remask.engine.sequence import Sequence
from remask.engine.token_budget import ScheduledPass

_SECONDS_A_STREAM = 0.002
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.005, 0.05


class Reporter:
    def __init__(self) -> None:
        self._pending: dict[Sequence, None] = {}
        self._next_flush, self._is_due = 0.0, False

    def before_pass(self, batch: list[ScheduledPass], now: float, seconds: float) -> None:
        """Updates that would be overdue after the pass's predicted `seconds` are due now."""
        for sequence, _, is_prefill in batch:
            if sequence.request.diffusing and not is_prefill:
                sequence.report()  # the canvas as it goes into this pass
        if self._pending and now + seconds >= self._next_flush:
            interval = min(len(self._pending) * _SECONDS_A_STREAM, _LONGEST_INTERVAL)
            self._next_flush, self._is_due = now + max(interval, _SHORTEST_INTERVAL), True

    def after_pass(self, batch: list[ScheduledPass]) -> None:
        for sequence, _, is_prefill in batch:
            if is_prefill or sequence.ended or sequence.request.diffusing:
                continue
            if not sequence.has_reported:
                sequence.report()
            elif sequence.is_streamed:
                self._pending[sequence] = None

    def flush_if_due(self) -> None:
        if self._is_due:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._is_due = self._pending, {}, False
        for sequence in pending:
            sequence.report()
