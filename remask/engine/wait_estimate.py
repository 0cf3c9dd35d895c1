"""Estimates how long the queue takes, so that a hopeless request is refused at once.

A wrong refusal is worse than a late one, which `max_wait` bounds anyway. So the estimate starts
optimistic whenever a queue forms, and rises only with the time that this queue has really taken.
"""

_OPTIMISM = 4  # most answers end well before `max_tokens`, and drafts make them faster
_HALF_LIFE_SECONDS = 30.0


class WaitEstimate:
    def __init__(self) -> None:
        self._seconds = self._tokens = 0.0
        self._updated: float | None = None

    def observe(self, now: float, admitted_tokens: int, has_queue: bool) -> None:
        """Note a step, and the expected tokens of the sequences that it admitted."""
        if not has_queue or self._updated is None:
            self._seconds = self._tokens = 0.0
        else:
            elapsed = now - self._updated
            keep = 0.5 ** (elapsed / _HALF_LIFE_SECONDS)
            self._seconds = self._seconds * keep + elapsed
            self._tokens = self._tokens * keep + admitted_tokens
        self._updated = now if has_queue else None

    def seconds_for(self, tokens: float, running_tokens: float, seconds_a_token: float) -> float:
        """The time to admit `tokens` more. `seconds_a_token` is that of plain decoding."""
        prior = running_tokens * seconds_a_token / _OPTIMISM
        return tokens * (self._seconds + prior) / max(self._tokens + running_tokens, 1)
