"""What a decoder asks of a pass's logits, and what it is told. The logits stay where they are."""

import secrets
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from remask_client import Request

CANDIDATES = 48

Allowed = bytes | None  # a bit for each token, the lowest first; or None for all

_COLDEST = 1e-5  # any temperature below this is greedy
_FIRST_FRESH_DRAW = 1 << 32  # beyond every token's number


class Sampler:
    """One request's way of choosing tokens.

    Token n is the argmax of the processed logits plus Gumbel noise keyed by (seed, n). That is an
    exact draw from the processed distribution, and the same one in whichever pass it is made.
    """

    def __init__(self, request: Request, prompt_length: int, mask_id: int | None = None) -> None:
        self.request, self.prompt_length, self.mask_id = request, prompt_length, mask_id
        self.seed = secrets.randbits(64) if request.seed is None else request.seed
        self.is_greedy = request.temperature < _COLDEST
        self.has_penalties = bool(
            request.presence_penalty or request.frequency_penalty or request.repetition_penalty != 1
        )
        self.noise: dict[int, np.ndarray] = {}  # recent draws, for whoever makes them to keep
        self._fresh = _FIRST_FRESH_DRAW

    def ask(
        self, tokens: list[int], guesses: list[int], offsets: Iterable[int], hints: int = 0
    ) -> "Question":
        """For the tokens that lie `offsets` places after `tokens`, if `guesses` come between."""
        first = len(tokens) - self.prompt_length
        history = tokens + guesses if self.has_penalties else []
        return Question(self, history, [first + offset for offset in offsets], hints)

    def ask_afresh(
        self, tokens: list[int], others: list[int], count: int, entropy: bool
    ) -> "Question":
        """With new noise, for unchecked strategies: a mask that stays is drawn again."""
        self._fresh += count
        history = tokens + others if self.has_penalties else []
        return Question(self, history, range(self._fresh - count, self._fresh), 0, entropy)


class Question(NamedTuple):
    sampler: Sampler
    history: list[int]  # the prompt and what follows it, if there are penalties
    numbers: Sequence[int]  # for each read, the key of its noise
    hints: int = 0  # trailing reads whose candidates are wanted
    entropy: bool = False
    allowed: Sequence[Allowed] = ()  # for the leading reads

    def within(self, allowed: Sequence[Allowed]) -> "Question":
        return self._replace(allowed=allowed) if allowed else self

    def history_of(self, read: int) -> list[int]:
        return self.history[: self.sampler.prompt_length + self.numbers[read]]


class Predictions(Protocol):
    """For each read of a pass. Probabilities are the model's own, before any processing.

    After a `top_k` of 1, for one, every token would be sure.
    """

    @property
    def is_finite(self) -> bool: ...

    def token(self, read: int) -> int: ...

    def logprob(self, read: int) -> float:
        """Of `token`."""

    def entropy(self, read: int) -> float: ...

    def top_logprobs(self, read: int) -> list[tuple[int, float]]:
        """As many as the request wants, the likeliest first."""

    def candidates(self, read: int) -> tuple[np.ndarray, np.ndarray]:
        """The best tokens by processed and noised score, and those scores."""
