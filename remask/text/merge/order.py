"""Chooses among the places of each hunk by how well they go with those of its neighbours."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from remask.text.merge.edits import Placement
from remask.text.merge.lines import Lines

_TIE = 0.01
_Fit = Callable[[Placement, Placement], float]


def best_places(options: Sequence[list[Placement]], file: Lines) -> list[list[Placement]]:
    """For each hunk, its place in the best reading of the snippet, then any that tie with it."""
    ahead = _totals(options, lambda a, b: _fit(a, b, file))
    behind = _totals(options[::-1], lambda a, b: _fit(b, a, file))[::-1]
    chosen: list[list[Placement]] = []
    for places, forward, backward in zip(options, ahead, behind, strict=True):
        totals = [a + b - one.score for one, a, b in zip(places, forward, backward, strict=True)]
        best = max(totals) - _TIE
        tied = [at for at, total in enumerate(totals) if total >= best]
        if chosen:  # the first choices must also go with each other
            tied.sort(
                key=lambda at: -round(backward[at] + _fit(chosen[-1][0], places[at], file), 6)
            )
        chosen.append([places[at] for at in tied])
    return chosen


def _totals(options: Sequence[list[Placement]], fit: _Fit) -> list[list[float]]:
    """For each place, the best score of the hunks up to its own, given that it is taken."""
    totals = [[one.score for one in places] for places in options[:1]]
    for earlier, places in pairwise(options):
        scored = list(zip(earlier, totals[-1], strict=True))
        totals.append([b.score + max(total + fit(a, b) for a, total in scored) for b in places])
    return totals


def _fit(a: Placement, b: Placement, file: Lines) -> float:
    if b.start >= a.end:
        # A hunk that shows a definition's first line says where the next one is.
        opened = a.start <= file.owners[b.start] < a.end
        return 0.3 * opened + 0.3 * (b.start < file.block_end(a.end - 1))
    if b.end <= a.start:
        return -1.0
    if a.edits and b.edits and a.edits[-1].end <= b.edits[0].start and a.edits[-1] != b.edits[0]:
        return -0.1  # they only share context
    return -3.0
