"""Paces the updates that streams get."""

import math
from itertools import islice
from typing import NamedTuple

from remask.engine.sequence import Sequence
from remask.engine.token_budget import ScheduledPass


class Pace(NamedTuple):
    """The seconds between a stream's updates: so many for each stream, within two bounds."""

    a_stream: float
    shortest: float
    longest: float

    def interval(self, streams: int) -> float:
        return min(max(streams * self.a_stream, self.shortest), self.longest)


# On a CPU, an update's millisecond in Triton and the gateway is taken from the model's cores.
GPU_PACE, CPU_PACE = Pace(0.002, 0.005, 0.05), Pace(0.02, 0.02, 0.125)


class Reporter:
    """Decides when each stream gets its next update.

    An update costs the host more than a token does, so fast steps share one. Streams take turns,
    since a burst of updates would leave a GPU waiting. A first update, a last one and the frames
    of `diffusing` never wait.
    """

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._pending: dict[Sequence, None] = {}
        self._next_flush, self._due = 0.0, 0  # how many, from the one that has waited longest

    def before_pass(self, batch: list[ScheduledPass], now: float, seconds: float) -> None:
        """Updates that would be overdue after the pass's predicted `seconds` are due now."""
        for sequence, _, is_prefill in batch:
            if sequence.request.diffusing and not is_prefill:
                sequence.report()  # the canvas as it goes into this pass
        if (count := len(self._pending)) and (late := now + seconds - self._next_flush) >= 0:
            interval = self._pace.interval(count)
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
