"""What may come next in an answer: thinking within its budget, and then what a grammar allows."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from remask.sampling import Bitmask
from remask.text.grammar.repetition import RepetitionGuard
from remask_client import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher


_MOST_BLANKS = 2


class Thinking(NamedTuple):
    opening: int
    closing: int
    is_open: bool  # the prompt has opened it; otherwise the answer's first token may
    budget: float  # tokens
    blanks: Collection[int] = ()  # tokens of newlines, which may come before a grammar's answer


class Constraint:
    def __init__(
        self,
        vocab: int,
        stop_ids: Collection[int],
        matcher: "LLMatcher | None" = None,
        thinking: Thinking | None = None,
        prefix_only: bool = False,
        as_text: Mapping[int, list[int]] | None = None,
    ) -> None:
        """With `prefix_only`, the answer is free as soon as the grammar is satisfied.

        `as_text` has, for each special token, ordinary ones that spell it.
        """
        self._as_text = as_text or {}
        self._vocab, self._stop_ids, self._prefix_only = vocab, stop_ids, prefix_only
        self._matcher, self._consumed = matcher, 0
        self._thinking = thinking  # until it is over
        self._blanks = thinking.blanks if thinking and matcher else ()
        self._blanks_left = 0  # they count as thinking
        self.repetition: RepetitionGuard | None = None
        self.thought = 0  # how many of the answer's first tokens are thinking

    @property
    def has_grammar(self) -> bool:
        return self._matcher is not None

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher and not self._thinking and self._matcher.is_stopped())

    def fork(self) -> "Constraint":
        """A copy that advances by itself."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy() if self._matcher else None
        return other

    def advance(self, token: int) -> None:
        if thinking := self._thinking:
            if thinking.is_open or token == thinking.opening:
                self.thought += 1
                goes_on = token != thinking.closing
                self._thinking = thinking._replace(is_open=True) if goes_on else None
                self._blanks_left = _MOST_BLANKS if self._blanks and not goes_on else 0
                return
            self._thinking = None
        if self._blanks_left and token in self._blanks:
            self.thought += 1
            self._blanks_left -= 1
            return
        self._blanks_left = 0
        if matcher := self._matcher:
            matcher.consume_token(token)
            _check(matcher)
            self._consumed += 1
            self.repetition = self.repetition and self.repetition.after(token)
            if self._prefix_only and matcher.is_accepting():
                self._matcher = None

    def forced(self) -> list[int]:
        """The tokens that must come next."""
        if thinking := self._thinking:
            return [thinking.closing] * (thinking.is_open and self.thought >= thinking.budget)
        if not self._matcher or self._blanks_left:
            return []
        tokens = self._matcher.compute_ff_tokens()
        if self._as_text.keys().isdisjoint(tokens):
            return tokens
        # llguidance turns forced text that spells a special token into that token, and refuses it.
        valid = self._matcher.validate_tokens(tokens)
        wrong = tokens[valid : valid + 1]
        return tokens[:valid] + [id_ for each in wrong for id_ in self._as_text.get(each, ())]

    def bitmask(self) -> Bitmask:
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
        if not (thinking or self._blanks_left):
            return self.repetition.narrow(mask) if self.repetition else mask
        bits = bytearray(mask)
        for token in [thinking.opening] if thinking else self._blanks:
            bits[token >> 3] |= 1 << (token & 7)
        return bytes(bits)

    def allows(self, token: int) -> bool:
        return _has(self.bitmask(), token)

    def bitmasks_along(self, draft: Sequence[int]) -> list[Bitmask]:
        """The bitmask now, and after each leading draft token that is worth verifying.

        One that forced text follows is not: that text costs no pass, once the token is accepted.
        """
        trial, bitmasks = copy.copy(self), [self.bitmask()]
        for token in draft:
            if token in self._stop_ids or not _has(bitmasks[-1], token):
                break
            trial.advance(token)
            if trial.is_complete or trial.forced():
                break
            bitmasks.append(trial.bitmask())
        if self._matcher and (tried := trial._consumed - self._consumed):
            self._matcher.rollback(tried)
        return bitmasks


def _has(bitmask: Bitmask, token: int) -> bool:
    return bitmask is None or bool(bitmask[token >> 3] >> (token & 7) & 1)


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise InvalidRequest(f"the grammar can't be followed any further: {cause:.200}")
