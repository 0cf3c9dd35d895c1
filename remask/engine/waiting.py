"""The queue of sequences that wait to be admitted, shared fairly between users."""

import heapq
import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from remask.engine.sequence import Sequence

User = str | None

_LONG_ANSWER = 256  # tokens: a larger `max_tokens` says little about an answer's length


def expected_tokens(sequence: Sequence) -> int:
    state = sequence.state
    return min(len(state.tokens) + state.room - state.prompt_length, _LONG_ANSWER)


@dataclass
class _Lane:
    """One user's sequences of one priority, the oldest first."""

    sequences: list[Sequence] = field(default_factory=list)
    tokens: int = 0


class WaitingQueue:
    """The lowest `priority` goes first, then the user with the fewest running sequences.

    Users who tie take turns.
    """

    def __init__(self) -> None:
        self._lanes: dict[tuple[int, User], _Lane] = {}
        self._last_served: dict[User, float] = {}
        self.counts = Counter[User]()

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for lane in self._lanes.values() for sequence in lane.sequences)

    def add(self, sequence: Sequence) -> None:
        user = sequence.request.user
        lane = self._lanes.setdefault((sequence.request.priority, user), _Lane())
        insort(lane.sequences, sequence, key=lambda each: each.arrived)
        lane.tokens += expected_tokens(sequence)
        self.counts[user] += 1
        self._last_served.setdefault(user, sequence.arrived)

    def remove(self, sequence: Sequence) -> None:
        key = _, user = sequence.request.priority, sequence.request.user
        lane = self._lanes[key]
        lane.sequences.remove(sequence)
        lane.tokens -= expected_tokens(sequence)
        if not lane.sequences:
            del self._lanes[key]
        self.counts[user] -= 1
        if not self.counts[user]:
            del self.counts[user], self._last_served[user]

    def note_served(self, user: User, now: float) -> None:
        if user in self._last_served:
            self._last_served[user] = now

    def in_order(self, running: Counter[User]) -> Iterator[Sequence]:
        """As they would be admitted, if none ended meanwhile. The queue must not change."""

        def ranked(priority: int, user: User, lane: _Lane) -> Iterator[tuple[tuple, Sequence]]:
            for share, sequence in enumerate(lane.sequences, running[user]):
                yield (priority, share, self._last_served[user]), sequence

        lanes = (ranked(*key, lane) for key, lane in self._lanes.items())
        return (sequence for _, sequence in heapq.merge(*lanes, key=lambda pair: pair[0]))

    def ahead_of(self, new: Sequence, running: Counter[User]) -> tuple[int, float]:
        """How many sequences would be admitted before a new one, and their expected tokens."""
        own_priority, own_user = new.request.priority, new.request.user
        own_share = running[own_user] + self.counts[own_user]
        count, tokens = 0, 0.0
        for (priority, user), lane in self._lanes.items():
            if priority <= own_priority:
                most = own_share + 1 - running[user] if priority == own_priority else math.inf
                ahead = int(max(min(len(lane.sequences), most), 0))
                count += ahead
                tokens += lane.tokens * ahead / len(lane.sequences)
        return count, tokens
