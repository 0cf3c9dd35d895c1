"""Limits an answer's next token: thinking within its budget, and then what a grammar allows."""

import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from remask.sampling import Bitmask
from remask_client import InvalidRequest

if TYPE_CHECKING:
    from llguidance import LLMatcher

_LEAST_TOKENS, _LEAST_ROUNDS = 48, 4
_REMEMBERED = 256  # tokens
_NUMBERS = re.compile(rb"(?=.*,)([-\d.,\[\] ]|true|false|null)+")

_MOST_BLANKS = 2


class ExitTokens(NamedTuple):
    """Bitmasks of the tokens that can end each kind of JSON value."""

    of_string: np.ndarray
    of_number: np.ndarray
    # All but those that go on to another item, in a list of objects or lists, or of strings.
    of_list: np.ndarray
    of_strings: np.ndarray

    @classmethod
    def among(cls, spellings: Sequence[bytes]) -> "ExitTokens":
        def matching(pattern: bytes) -> np.ndarray:
            found = list(map(bool, map(re.compile(pattern).search, spellings)))
            return np.packbits(found, bitorder="little")

        closing = matching(rb'^[^\\]*"'), matching(rb"^[,}\]]")
        return cls(*closing, ~matching(rb"[}\]],"), ~matching(rb'",|^,'))


class RepetitionGuard(NamedTuple):
    """Leads a JSON answer out of an exact loop, which would run to `max_tokens` and never parse.

    Its strings hold token ids, one `chr(id)` each, so that `rfind` can search them.
    """

    exits: ExitTokens
    bytes_of: Callable[[int], bytes]
    prompt: str
    tail: str = ""
    period: str = ""  # of the loop that the answer is in
    was_met: bool = False

    def after(self, token: int) -> "RepetitionGuard":
        tail = self.tail[1 - _REMEMBERED :] + chr(token)
        ending = tail[-_LEAST_TOKENS // 2 :]
        period = tail[tail.rfind(ending, 0, -1) + len(ending) :]
        rounds = max(_LEAST_ROUNDS, -(-_LEAST_TOKENS // max(len(period), 1)))
        # What the prompt has is being copied, and a list of equal numbers can well be meant.
        is_loop = period and tail.endswith(period * rounds) and period * 2 not in self.prompt
        if not is_loop or _NUMBERS.fullmatch(self._spell(period)):
            period = ""
        return self._replace(tail=tail, period=period, was_met=self.was_met or bool(period))

    def narrow(self, allowed: bytes) -> bytes:
        """In a loop, allow only the tokens that end the value, if the grammar allows any."""
        if self.period:
            exits, spelt = self.exits, self._spell(self.period)
            of_list = exits.of_list if re.search(rb"[}\]]", spelt) else exits.of_strings
            for wanted in [of_list] if b'"' in spelt else [exits.of_string, exits.of_number]:
                if (both := np.frombuffer(allowed, np.uint8, len(wanted)) & wanted).any():
                    return both.tobytes().ljust(len(allowed), b"\0")
        return allowed

    def _spell(self, text: str) -> bytes:
        return b"".join(self.bytes_of(ord(token)) for token in text)


class Thinking(NamedTuple):
    opening: int
    closing: int
    is_open: bool  # the prompt has opened it; otherwise the answer's first token may
    budget: float  # tokens
    blanks: Collection[int] = ()  # tokens of newlines, which may come before a grammar's answer
    # In Harmony a thought is a message, and a grammar sees its header and its closing token.
    header: Sequence[int] = ()  # opens it, in place of `opening`
    trailer: Sequence[int] = ()  # must follow it where there is no grammar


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
        self._due: Sequence[int] = ()  # the rest of a thought's trailer
        self.repetition: RepetitionGuard | None = None
        self.thought = 0  # how many of the answer's first tokens are thinking

    @property
    def has_grammar(self) -> bool:
        return self._matcher is not None

    @property
    def is_complete(self) -> bool:
        return bool(self._matcher and not self._thinking and self._matcher.is_stopped())

    def fork(self) -> "Constraint":
        """A copy with its own position in the grammar."""
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy() if self._matcher else None
        return other

    def advance(self, token: int) -> None:
        self._due = self._due[1:] if token in self._due[:1] else ()
        thinking, self._thinking = self._thinking, None
        if thinking and thinking.header:
            if token == thinking.header[0]:
                rest = thinking.header[1:]
                self._thinking = thinking._replace(header=rest, is_open=not rest)
        elif thinking and (thinking.is_open or token == thinking.opening):
            self.thought += 1
            if token != thinking.closing:
                self._thinking = thinking._replace(is_open=True)
                return
            if not thinking.trailer:
                self._blanks_left = _MOST_BLANKS if self._blanks else 0
                return
            self._due = thinking.trailer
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
        if not self._matcher:
            return list(self._due)
        if self._blanks_left:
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
        if not ((thinking and not thinking.header) or self._blanks_left):
            return self.repetition.narrow(mask) if self.repetition else mask
        bits = bytearray(mask)
        for token in [thinking.opening] if thinking else self._blanks:
            bits[token >> 3] |= 1 << (token & 7)
        return bytes(bits)

    def allows(self, token: int) -> bool:
        return _has(self.bitmask(), token)

    def bitmasks_along(self, draft: Sequence[int]) -> list[Bitmask]:
        """The bitmask now, and after each leading draft token that is worth verifying.

        The list ends at a token that forced text follows, since forced text needs no verifying.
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
