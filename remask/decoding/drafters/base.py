"""The interface of all drafters, and the statistics by which they rate their drafts."""

from bisect import bisect_right
from collections.abc import Generator, Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from remask.decoding.drafters.counts import DRAFTER
from remask.decoding.state import DecodingState
from remask.forward import DraftPass
from remask.sampling import Candidates, SamplingResult

_PRIOR_WEIGHT, _MEMORY = 8, 400  # both in draft tokens
_CONFIDENCE_EDGES = (0.02, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95)


class DraftToken(NamedTuple):
    rate: float  # its chance of being accepted, if its parent is
    token: int
    kind: Hashable  # what `AcceptanceStats` counts it under
    source: str = DRAFTER


class Draft(NamedTuple):
    """A tree: the likeliest chain of tokens, and branches off it.

    Nodes are numbered from 0, which is the sequence's last token, through the chain and then
    through the branches.
    """

    chain: Sequence[DraftToken] = ()
    branches: Sequence[tuple[int, DraftToken]] = ()  # each with its parent, an earlier node

    @property
    def nodes(self) -> list[tuple[int, DraftToken]]:
        """From node 1 on, each with its parent."""
        return [*enumerate(self.chain), *self.branches]

    def reach(self) -> list[float]:
        """Each node's chance of being accepted."""
        chances = [1.0]
        for parent, each in self.nodes:
            chances.append(chances[parent] * each.rate)
        return chances


# A drafter with weights yields passes of its own model, which the engine batches across sequences.
# It receives None for one that isn't worth its time, and then returns the draft that it has.
Proposal = Generator[DraftPass, SamplingResult | None, Draft]


class Drafter(Protocol):
    """Drafts for one sequence."""

    def propose(self, state: DecodingState, most: int, masks: Sequence[Candidates]) -> Proposal:
        """A draft up to `most` tokens deep. `masks` are the target's own, at its first places."""

    def observe(self, accepted: Sequence[int]) -> None:
        """Learn from the tokens that followed the last draft."""


class AcceptanceStats:
    """How often each kind of draft token has been accepted lately."""

    def __init__(self) -> None:
        self._tallies: dict[Hashable, tuple[float, float]] = {}

    def rate(self, kind: Hashable, prior: float) -> float:
        accepted, tried = self._tallies.get(kind, (0.0, 0.0))
        return (accepted + prior * _PRIOR_WEIGHT) / (tried + _PRIOR_WEIGHT)

    def record(self, kind: Hashable, accepted: float, tried: float = 1) -> None:
        all_accepted, all_tried = self._tallies.get(kind, (0.0, 0.0))
        keep = 1 - tried / _MEMORY
        self._tallies[kind] = all_accepted * keep + accepted, all_tried * keep + tried

    def record_draft(self, draft: Draft, accepted: Sequence[int]) -> list[bool]:
        """Score each node whose parent was accepted. Returns the outcomes along the chain."""
        depths, outcomes = {0: 0}, []
        for node, (parent, each) in enumerate(draft.nodes, 1):
            if (depth := depths.get(parent, len(accepted))) < len(accepted):
                self.record(each.kind, is_right := each.token == accepted[depth])
                outcomes += [is_right] * (node <= len(draft.chain))
                if is_right:
                    depths[node] = depth + 1
        return outcomes


def confidence_level(confidence: float) -> int:
    return bisect_right(_CONFIDENCE_EDGES, confidence)


def shares_of(ids: np.ndarray, scores: np.ndarray) -> dict[int, float]:
    """The softmax of candidates' scores, by token."""
    weights = np.exp(scores - scores.max())
    return dict(zip(ids.tolist(), (weights / weights.sum()).tolist(), strict=True))
