"""Which masks a pass reveals. A rule ranks the masks, and a schedule says how many must go."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from remask.sampling import SamplingResult

_LAST_TIME = 0.001  # where Dream's schedule ends

# Takes the masks to fill, the positions that they are among, and the steps. Yields each pass's
# quota, which is never 0: a pass that revealed nothing would only be run again.
Schedule = Callable[[int, int, int], Iterator[int]]


def even_schedule(masks: int, positions: int, steps: int) -> Iterator[int]:
    """LLaDA's and SDAR's: equal shares, with the remainder in the first steps."""
    for step in range(min(steps, positions)):
        yield positions // steps + (step < positions % steps)


def time_schedule(masks: int, positions: int, steps: int) -> Iterator[int]:
    """Dream's: time falls evenly from 1, and each step reveals its share of what is left."""
    times = np.linspace(1, _LAST_TIME, steps + 1)
    for share in (1 - times[1:-1] / times[:-2]).tolist():
        if count := int(masks * share):
            yield count
            masks -= count
    yield masks


def confidence(result: SamplingResult, row: int) -> float:
    return math.exp(result.logprob(row))


def certainty(result: SamplingResult, row: int) -> float:
    return -result.entropy(row)


class Rule(NamedTuple):
    rank: Callable[[SamplingResult, int], float]
    schedule: Schedule
    threshold: float = np.inf  # all masks that rank above it are revealed, beyond the quota

    def reveal(self, ranks: list[float], quota: int) -> list[int]:
        """Indices into `ranks`. Among equals, the leftmost goes first."""
        count = max(quota, sum(rank > self.threshold for rank in ranks))
        return sorted(range(len(ranks)), key=lambda index: -ranks[index])[:count]
