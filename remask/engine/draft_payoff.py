"""Stops a drafter with weights whose accepted tokens aren't worth the time that they take."""

import logging
from dataclasses import dataclass, field
from functools import lru_cache
from weakref import WeakKeyDictionary

from remask.decoding.drafters.counts import Verified
from remask.decoding.state import DecodingState
from remask.engine.latency import LatencyModel

log = logging.getLogger(__name__)

_TRIAL_DRAFTS, _DRAFTS_A_REQUEST = 256, 64  # so a verdict rests on at least four requests
_PAUSE_PASSES = 10_000
_LEAST_SPEEDUP = 1.05
_MOST_TENANTS = 1024

_ByRequest = WeakKeyDictionary[DecodingState, int]


@dataclass
class _Trial:
    pause: int = 0  # the passes that go without the drafter before this trial begins
    drafts: int = 0
    seconds: float = 0
    verified: Verified = field(default_factory=lambda: Verified(0, 0, 0))
    # On a GPU a draft is charged before the one before it is verified, so each has its count.
    charged: _ByRequest = field(default_factory=WeakKeyDictionary)
    credited: _ByRequest = field(default_factory=WeakKeyDictionary)

    def admits(self, state: DecodingState, counts: _ByRequest, drafts: int) -> bool:
        """Whether these drafts of a request are evidence. If so, they are added to `counts`."""
        if state.request.width or self.pause or counts.get(state, 0) >= _DRAFTS_A_REQUEST:
            return False
        counts[state] = counts.get(state, 0) + drafts
        return True


class DraftPayoff:
    """Each tenant has its own verdict. Costs are those of a lone stream, so load changes none."""

    def __init__(self, name: str, target: LatencyModel) -> None:
        self._name, self._target, self.stops = name, target, 0
        self._trial_of = lru_cache(_MOST_TENANTS)(lambda tenant: _Trial())

    def allows(self, state: DecodingState) -> bool:
        """Ask once before each draft."""
        trial = self._trial_of(state.request.tenant)
        if state.request.width or not trial.pause:
            return True
        trial.pause -= 1
        return False

    def charge(self, state: DecodingState, seconds: float) -> None:
        """Count a draft, with the time of the drafter's passes for it."""
        trial = self._trial_of(state.request.tenant)
        if trial.drafts >= _TRIAL_DRAFTS:
            self._judge(trial)
        if trial.admits(state, trial.charged, 1):
            trial.drafts, trial.seconds = trial.drafts + 1, trial.seconds + seconds

    def credit(self, state: DecodingState, verified: Verified) -> None:
        trial = self._trial_of(state.request.tenant)
        if trial.admits(state, trial.credited, verified.drafts):
            trial.verified = Verified(*map(sum, zip(trial.verified, verified, strict=True)))

    def _judge(self, trial: _Trial) -> None:
        # A draft may go unverified, and a GPU repeats passes that were charged only once.
        passes, seconds = max(trial.drafts, trial.verified.drafts), self._target.seconds
        tokens = 1 + trial.verified.accepted_tokens / passes
        verifying = seconds(1 + round(trial.verified.draft_tokens / passes))
        needed = _LEAST_SPEEDUP * (verifying + trial.seconds / trial.drafts) / seconds(1)
        vars(trial).update(vars(_Trial(_PAUSE_PASSES if tokens < needed else 0)))
        if trial.pause:
            self.stops += 1
            log.log(
                logging.WARNING if self.stops == 1 else logging.DEBUG,
                "Stopped using the drafter %s: it gives %.2f tokens a pass, and needs %.2f to pay "
                "for its time. It is tried again every %d passes. Was it made for this model?",
                *(self._name, tokens, needed, _PAUSE_PASSES),
            )
