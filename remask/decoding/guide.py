"""What may come next in an answer: thinking within its budget, and then what a grammar allows."""

import copy
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from remask.decoding.loops import Loops
from remask.decoding.predictions import Allowed
from remask_client import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Thinking(NamedTuple):
    opening: int
    closing: int
    is_open: bool  # the prompt has opened it; otherwise the answer's first token may
    budget: float  # tokens


class Guide:
    def __init__(
        self,
        vocab: int,
        stop_ids: Collection[int],
        matcher: "LLMatcher | None" = None,
        thinking: Thinking | None = None,
        lets_go: bool = False,
    ) -> None:
        """With `lets_go`, the answer is free as soon as the grammar is satisfied."""
        self._vocab, self._stop_ids, self._lets_go = vocab, stop_ids, lets_go
        self._matcher, self._consumed = matcher, 0
        self._thinking = thinking  # until it is over
        self.loops: Loops | None = None
        self.thought = 0  # how many of the answer's first tokens are thinking

    @property
    def has_grammar(self) -> bool:
        return self._matcher is not None

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher and not self._thinking and self._matcher.is_stopped())

    def advance(self, token: int) -> None:
        if thinking := self._thinking:
            if thinking.is_open or token == thinking.opening:
                self.thought += 1
                goes_on = token != thinking.closing
                self._thinking = thinking._replace(is_open=True) if goes_on else None
                return
            self._thinking = None
        if matcher := self._matcher:
            matcher.consume_token(token)
            _check(matcher)
            self._consumed += 1
            self.loops = self.loops and self.loops.after(token)
            if self._lets_go and matcher.is_accepting():
                self._matcher = None

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        if thinking := self._thinking:
            return [thinking.closing] * (thinking.is_open and self.thought >= thinking.budget)
        return self._matcher.compute_ff_tokens() if self._matcher else []

    def allowed(self) -> Allowed:
        if not self._matcher:
            return None
        thinking = self._thinking
        if thinking and thinking.is_open:  # anything, but the answer is still to come
            bits = bytearray(b"\xff" * (-(-self._vocab // 32) * 4))
            for stop in self._stop_ids:
                bits[stop >> 3] &= ~(1 << (stop & 7))
            return bytes(bits)
        mask = self._matcher.compute_bitmask()
        _check(self._matcher)
        if not thinking:
            return self.loops.narrow(mask) if self.loops else mask
        bits = bytearray(mask)
        bits[thinking.opening >> 3] |= 1 << (thinking.opening & 7)
        return bytes(bits)

    def admits(self, token: int) -> bool:
        return _has(self.allowed(), token)

    def vet(self, guesses: Sequence[int]) -> list[Allowed]:
        """What is allowed now, and after each of the leading guesses that are worth a check.

        A guess that forced text follows is not: that text comes free, once the guess has settled.
        """
        trial, allowed = copy.copy(self), [self.allowed()]
        for guess in guesses:
            if guess in self._stop_ids or not _has(allowed[-1], guess):
                break
            trial.advance(guess)
            if trial.is_complete or trial.forced():
                break
            allowed.append(trial.allowed())
        if self._matcher and (tried := trial._consumed - self._consumed):
            self._matcher.rollback(tried)
        return allowed


def _has(allowed: Allowed, token: int) -> bool:
    return allowed is None or bool(allowed[token >> 3] >> (token & 7) & 1)


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise InvalidRequest(f"the grammar can't be followed any further: {cause:.200}")
