"""What a decoder reads and writes of a sequence: its tokens, and the masks ahead of them."""

import math
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Literal, NamedTuple

from remask.decoding.prediction import PredictedTokens, PredictionDrafter
from remask.forward import ForwardPass
from remask.sampling import Bitmask, Candidates, SamplingResult
from remask.text.grammar.constraint import Constraint
from remask_client import Request

Decoder = Generator[ForwardPass, SamplingResult, None]

FIRST_TOKENS = 32  # that a draft model reads of any text

_NO_PREDICTION = PredictedTokens()


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None
    candidates: Candidates | None = None  # only a draft model's tokens have them


class DecodingState:
    def __init__(
        self,
        request: Request,
        prompt: Sequence[int],
        max_tokens: int,
        stop_ids: Collection[int],
        suffix: Sequence[int] = (),
        constraint: Constraint | None = None,
        prediction: Sequence[int] = (),
    ) -> None:
        self.request, self.constraint = request, constraint
        self.tokens, self.suffix = list(prompt), list(suffix)  # `tokens` only ever grows
        self.prompt_length = len(prompt)
        self.passes = 0  # those that the decoder has yielded: prefill doesn't count
        self.max_passes = math.inf
        # With `prompt_logprobs`: each prompt token's logprob and top logprobs, from the second on.
        self.prompt_scores: list[tuple[float, list[tuple[int, float]]]] = []
        self.canvas: Sequence[int | None] = ()  # after `tokens`: a draft, and None for each mask
        self.finish_reason: Literal["stop", "length"] | None = None if max_tokens else "stop"
        self.wants_logprobs = bool(request.logprobs or request.top_logprobs)
        # Sees each token as it is accepted, and returns whether it completes a stop string.
        self.on_token: Callable[[Token], bool] | None = None
        self.stop_ids = frozenset(stop_ids)
        self.end = len(prompt) + max_tokens  # the most tokens that it can have
        self.prediction = prediction
        self.unread = 0  # tokens that a draft model skips: see `text_to_draft_from`
        self._prediction = PredictionDrafter(prediction, len(prompt)) if prediction else None

    @property
    def room(self) -> int:
        """How many more tokens may be accepted."""
        return self.end - len(self.tokens)

    @property
    def can_run_ahead(self) -> bool:
        """Whether a pass can be queued early. A grammar and `diffusing` need the last result."""
        return not (self.request.diffusing or (self.constraint and self.constraint.has_grammar))

    def text_to_draft_from(self, unread: int) -> list[int]:
        """The first tokens stay, since they draw much of a model's attention."""
        tokens = self.tokens
        return tokens[:FIRST_TOKENS] + tokens[FIRST_TOKENS + unread :] if unread else tokens

    def token_at(self, result: SamplingResult, row: int) -> Token:
        """A sampled token, with its logprobs if the request wants them."""
        if not self.wants_logprobs:
            return Token(result.token(row))
        return Token(result.token(row), result.logprob(row), result.top_logprobs(row))

    def predicted(self, most: int) -> PredictedTokens:
        """What comes next according to the request's `prediction`."""
        if not self._prediction:
            return _NO_PREDICTION
        return self._prediction.propose(self.tokens, most)

    def constrain(self, draft: list[int]) -> tuple[list[int], list[Bitmask]]:
        """The part of a draft that is worth verifying, and the bitmasks before and after each."""
        if not self.constraint:
            return draft, []
        bitmasks = self.constraint.bitmasks_along(draft)
        return draft[: len(bitmasks) - 1], bitmasks

    def next_bitmask(self) -> list[Bitmask]:
        """The bitmasks of a pass in which only the first row of logits is constrained."""
        return self.constrain([])[1]

    def allows(self, token: int) -> bool:
        return not self.constraint or self.constraint.allows(token)

    def accept(self, token: Token) -> None:
        """Append a token for good."""
        if token.id in self.stop_ids:
            self.finish_reason = "stop"
            return
        self.tokens.append(token.id)
        if constraint := self.constraint:
            constraint.advance(token.id)
        if (self.on_token and self.on_token(token)) or (constraint and constraint.is_complete):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.end:
            self.finish_reason = "length"

    def accept_rows(self, result: SamplingResult, rows: Sequence[int], ids: list[int]) -> None:
        """Accept `ids`, which were sampled in `rows`, up to the end of the answer."""
        is_plain = not (self.constraint or self.on_token or self.wants_logprobs)
        if is_plain and len(ids) < self.room and self.stop_ids.isdisjoint(ids):
            self.tokens += ids
            return
        for row in rows:
            self.accept(self.token_at(result, row))
            if self.finish_reason:
                break

    def accept_while_allowed(self, tokens: Sequence[Token]) -> None:
        """Accept a finished block, as far as the constraint agrees with it."""
        start, ids = len(self.tokens), [each.id for each in tokens]
        while not self.finish_reason:
            has_forced, done = self.accept_forced(), len(self.tokens) - start
            if self.finish_reason or (has_forced and self.tokens[start:] != ids[:done]):
                return
            if done >= len(ids) or not self.allows(ids[done]):
                return
            self.accept(tokens[done])

    def passes_for_block(self, own_positions: int, size: int) -> float:
        """This block's passes, if it shares `max_passes` equally with later blocks of `size`."""
        if self.max_passes == math.inf:
            return math.inf
        later = math.ceil(max(self.room - own_positions, 0) / size)
        return max((self.max_passes - self.passes) // (1 + later), 1)

    def accept_forced(self) -> int:
        """Accept and count the tokens that the constraint forces. Their logprob is 0."""
        before = len(self.tokens)
        while self.constraint and not self.finish_reason and (forced := self.constraint.forced()):
            for id_ in forced:
                tops = [(id_, 0.0)] if self.request.top_logprobs else None
                self.accept(Token(id_, 0.0 if self.wants_logprobs else None, tops))
                if self.finish_reason:
                    break
        return len(self.tokens) - before
