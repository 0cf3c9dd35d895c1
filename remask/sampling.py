"""What a decoder asks the runtime to sample, and what it gets back. Logits stay on the device."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from remask_client import Request

CANDIDATES = 48  # top tokens that a drafter gets from a mask
CANDIDATE_RANGE = 10.0  # a token that scores this far below the best is no candidate
EXCLUDED = -1e4  # a draft head's score for a token that it can't choose. It is finite, even in fp16

Bitmask = bytes | None  # a bit for each allowed token, the lowest first; None allows all

_GREEDY_BELOW = 1e-5  # temperature
_FIRST_FRESH_KEY = 1 << 32  # beyond every token's index in an answer


class Sampler:
    """One request's sampling state.

    Token n is the argmax of the processed logits plus Gumbel noise keyed by (seed, n). That is an
    exact draw from the processed distribution, and the same one in whichever pass it is made.
    """

    def __init__(self, request: Request, prompt_length: int, mask_id: int | None = None) -> None:
        self.request, self.prompt_length, self.mask_id = request, prompt_length, mask_id
        self.seed = secrets.randbits(64) if request.seed is None else request.seed
        self.is_greedy = request.temperature < _GREEDY_BELOW
        self.has_penalties = bool(
            request.presence_penalty or request.frequency_penalty or request.repetition_penalty != 1
        )
        self.noise: dict[int, np.ndarray] = {}  # the runtime's cache of recent noise, by key
        self._fresh_key, self._not_stops = _FIRST_FRESH_KEY, b""

    def hold_back(self, stop_ids: Iterable[int], vocab: int) -> None:
        """Keep the stop tokens from being sampled before the request's `min_tokens`."""
        allowed = np.arange(-(-vocab // 32) * 32) < vocab
        allowed[[id_ for id_ in stop_ids if id_ < vocab]] = False
        self._not_stops = np.packbits(allowed, bitorder="little").tobytes()

    def at_offsets(
        self,
        tokens: list[int],
        draft: list[int],
        offsets: Iterable[int],
        bitmasks: Sequence[Bitmask] = (),
        carry: "Carry | None" = None,
    ) -> "SamplingRequest":
        """Sample the tokens that lie `offsets` places after `tokens`, with `draft` in between."""
        first = len(tokens) - self.prompt_length
        history = tokens + draft if self.has_penalties else []
        if isinstance(offsets, range):
            keys: Sequence[int] = range(first + offsets.start, first + offsets.stop)
        else:
            keys = [first + offset for offset in offsets]
        if self._not_stops:
            bitmasks = self._without_stops(bitmasks, keys)
        return SamplingRequest(self, history, keys, bitmasks, carry)

    def with_fresh_noise(
        self,
        tokens: list[int],
        others: list[int],
        rows: int,
        bitmasks: Sequence[Bitmask] = (),
        places: Sequence[int] = (),
    ) -> "SamplingRequest":
        """Sample with noise that no earlier pass had, for strategies that verify nothing.

        `places` are the rows' positions, if they don't simply follow `tokens`.
        """
        if self._not_stops:
            places = places or range(len(tokens), len(tokens) + rows)
            bitmasks = self._without_stops(bitmasks, [at - self.prompt_length for at in places])
        self._fresh_key += rows
        history = tokens + others if self.has_penalties else []
        keys = range(self._fresh_key - rows, self._fresh_key)
        return SamplingRequest(self, history, keys, bitmasks)

    def _without_stops(self, bitmasks: Sequence[Bitmask], indices: Sequence[int]) -> list[Bitmask]:
        """Forbid stop tokens in rows whose `indices` in the answer are below `min_tokens`.

        A row in which the grammar allows only a stop token keeps that token.
        """
        combined = [*bitmasks, *[None] * (len(indices) - len(bitmasks))]
        for row, index in enumerate(indices):
            if index >= self.request.min_tokens:
                continue
            if own := combined[row]:
                both = int.from_bytes(own, "little") & int.from_bytes(self._not_stops, "little")
                combined[row] = both.to_bytes(len(own), "little") if both else own
            else:
                combined[row] = self._not_stops
        return combined


@dataclass(eq=False)
class DeviceText:
    """A sequence's tokens, of which a GPU keeps its own copy and appends to it."""

    tokens: list[int]
    prediction: Sequence[int] = ()  # n-gram lookup searches this
    copies: bool = False  # and, with this, the tokens too


class Action(IntEnum):
    VERIFY = 1  # accept the drafts that equal the sampled tokens, and look up the next draft
    DRAFT = 2  # keep the sampled tokens as drafts
    REVEAL = 3  # keep those of the most confident masks


class Carry(NamedTuple):
    """What a GPU does with a pass's tokens, so that a later pass can read them on the device."""

    action: Action
    text: DeviceText
    is_ahead: bool = False  # the pass is queued before the result of the one before it is read
    # The pass is laid out as if the sequence's last token were at position `last`. It may be up to
    # `slack` positions earlier, and the device then moves the whole pass back.
    last: int = 0
    slack: int = 0
    offset: int = 0  # a row's token belongs this far after the row's own position
    # For REVEAL: the `quota` best rows, and all whose logprob is above `threshold`.
    quota: int = 0
    threshold: float = 0
    by_entropy: bool = False


class SamplingRequest(NamedTuple):
    """How to sample one sequence's rows of logits."""

    sampler: Sampler
    history: list[int]  # the prompt and what follows it, if there are penalties
    noise_keys: Sequence[int]  # one for each row
    bitmasks: Sequence[Bitmask] = ()  # for the leading rows
    carry: Carry | None = None
    branch_histories: Mapping[int, list[int]] = {}  # by row, where a tree leaves `history`
    # A factor on the logits that probabilities follow too. With it, a result has `likeliest`.
    logit_scale: float | None = None
    anchor: int = 0  # for a draft head with a `Selection`: the token before its first row

    def history_of(self, row: int) -> list[int]:
        if row in self.branch_histories:
            return self.branch_histories[row]
        return self.history[: self.sampler.prompt_length + self.noise_keys[row]]


class Candidates(NamedTuple):
    """A row's top tokens by processed and noised score, the best first."""

    ids: np.ndarray
    scores: np.ndarray


class SamplingResult(Protocol):
    """One sequence's results, by row of logits.

    Probabilities are the model's own, before any processing. After a `top_k` of 1, for example,
    every token would have a confidence of 1.
    """

    @property
    def is_finite(self) -> bool: ...

    def token(self, row: int) -> int: ...

    def tokens(self, count: int) -> list[int]:
        """The tokens of the first `count` rows."""

    def logprob(self, row: int) -> float:
        """The logprob of `token`."""

    def entropy(self, row: int) -> float: ...

    def top_logprobs(self, row: int) -> list[tuple[int, float]]:
        """As many tokens and logprobs as the request wants, the likeliest first."""

    def candidates(self, row: int) -> Candidates: ...

    def likeliest(self, row: int) -> tuple[int, float]:
        """The model's own top token, and its logprob."""

    def soft_embeddings(self) -> np.ndarray:
        """What the model's next pass takes as `conditioning`, for each row.

        With self-conditioning that is the mean embedding, and in a draft head its hidden state.
        """

    def confidence(self, row: int) -> float:
        """For a draft head that predicts it: the chance of the token, if those before are right."""


class CarriedResult(SamplingResult, Protocol):
    """The result of a pass with a `Carry`, which also says what the device did."""

    def inputs(self) -> list[int]:
        """For VERIFY: the id that was fed at each row."""

    def kept(self) -> Sequence[int]:
        """For a pass that was repeated: how many of these rows each run gave. Otherwise empty."""

    def matched(self) -> int:
        """For VERIFY: the length of the n-gram that the next draft was found by."""

    def revealed(self) -> set[int]:
        """For REVEAL: the rows whose tokens were kept."""
