"""Guesses at the next tokens, with their odds: from masks, earlier text and a prediction."""

from bisect import bisect_right
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from remask.decoding.old_text import MATCH_LENGTHS, Expected
from remask.decoding.pairs import Pairs
from remask.decoding.predictions import Sampler

# The odds that we start from. Each is replaced by measurement as guesses are checked.
_MATCH_ODDS = {0: 0.0, 1: 0.15, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.7, 10: 0.8, 20: 0.92}
_EXPECTED_ODDS = {1: 0.3, 2: 0.5, 3: 0.65, 4: 0.8, 8: 0.92, 16: 0.97, 32: 0.985}
_MASK_ODDS = 0.5
_PRIOR_WEIGHT, _MEMORY = 8, 400  # both in guesses

_CONFIDENCE_EDGES = (0.02, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 0.95)
_GREEDY_TEMPERATURE = 0.6  # an adapter is trained to be calibrated at this
_HOPELESS = 0.03

Hint = tuple[np.ndarray, np.ndarray]  # a mask's best tokens, and their scores


class Odds:
    """How often each kind of guess has been right lately."""

    def __init__(self) -> None:
        self._tallies: dict[Hashable, tuple[float, float]] = {}

    def of(self, kind: Hashable, prior: float) -> float:
        right, tried = self._tallies.get(kind, (0.0, 0.0))
        return (right + prior * _PRIOR_WEIGHT) / (tried + _PRIOR_WEIGHT)

    def record(self, kind: Hashable, was_right: bool) -> None:
        right, tried = self._tallies.get(kind, (0.0, 0.0))
        keep = 1 - 1 / _MEMORY
        self._tallies[kind] = right * keep + was_right, tried * keep + 1


class Lore(NamedTuple):
    """What all of an engine's guessers know."""

    pairs: Pairs
    odds: Odds


class Guess(NamedTuple):
    odds: float  # of being right, if the guesses before it are
    token: int
    kind: Hashable


class Guesser:
    def __init__(self, sampler: Sampler, lore: Lore, masks: int, may_copy: bool) -> None:
        self._sampler, self._masks, self._may_copy = sampler, masks, may_copy
        self._pairs, self._odds = lore
        self._text = ""  # a character for each token, so that `rfind` does the searching
        self._weighed: list[list[Guess]] = []  # for each guess, all that were considered
        self._hinted = 0  # how many of them had a mask to go by

    def propose(
        self, tokens: list[int], hints: Sequence[Hint], expected: Expected, most: int
    ) -> list[Guess]:
        """A run of guesses to follow `tokens`. `hints` come from masks at those places."""
        self._text += "".join(map(chr, tokens[len(self._text) :]))
        text, tokens = self._text, tokens.copy()
        self._weighed, self._hinted = [], len(hints)
        guesses: list[Guess] = []
        reach = 1.0
        while len(guesses) < most and reach > _HOPELESS:
            hint = hints[len(guesses)] if len(guesses) < len(hints) else None
            candidates = self._candidates(tokens, text, hint, len(guesses))
            if expected.tokens:
                candidates.append(self._expected(expected))
            if not candidates:
                break
            best = max(candidates, key=lambda guess: guess.odds)
            self._weighed.append(candidates)
            guesses.append(best)
            tokens.append(best.token)
            text += chr(best.token)
            reach *= best.odds
            if expected.tokens:
                goes_on = best.token == expected.tokens[0]
                expected = Expected(expected.tokens[1:] if goes_on else (), expected.matched + 1)
        return guesses

    def learn(self, settled: Sequence[int]) -> None:
        """Tally the last proposal against the tokens that followed."""
        for slot, (candidates, token) in enumerate(zip(self._weighed, settled, strict=False)):
            for guess in candidates:
                self._odds.record(guess.kind, guess.token == token)
            if self._hinted > slot:
                self._odds.record((self._sampler.is_greedy, slot), candidates[0].token == token)

    def mask_odds(self) -> list[float]:
        """For each mask of a block, the odds of its guess if those before it are right."""
        greedy = self._sampler.is_greedy
        return [self._odds.of((greedy, slot), _MASK_ODDS) for slot in range(self._masks)]

    def _expected(self, expected: Expected) -> Guess:
        length = next(length for length in MATCH_LENGTHS if length <= expected.matched)
        kind = ("expected", self._sampler.is_greedy, length)
        return Guess(self._odds.of(kind, _EXPECTED_ODDS[length]), expected.tokens[0], kind)

    def _candidates(
        self, tokens: list[int], text: str, hint: Hint | None, slot: int
    ) -> list[Guess]:
        """The adapter's guess and the copied one. With a hint, the adapter's comes first."""
        matched, copied = find_repeat(text) if self._may_copy else (0, None)
        confidences = self._confidences(tokens, hint, copied)
        guesses = []
        for token, sure in confidences.items():
            length, level = matched * (token == copied), bisect_right(_CONFIDENCE_EDGES, sure)
            kind = (self._sampler.is_greedy, length, level, hint is None, slot > 0)
            prior = 1 - (1 - sure) * (1 - _MATCH_ODDS[length])
            guesses.append(Guess(self._odds.of(kind, prior), token, kind))
        return guesses

    def _confidences(
        self, tokens: list[int], hint: Hint | None, copied: int | None
    ) -> dict[int, float]:
        """How sure the adapter is of its own guess, and of the copied one."""
        others = [] if copied is None else [copied]
        if hint is None:
            follower = self._pairs.likeliest_after(tokens[-1])
            return dict.fromkeys(others, 0.0) | dict([follower] if follower else [])
        (ids, scores), sampler = hint, self._sampler
        lifts = self._pairs.lifts(tokens[-1], ids)
        if sampler.is_greedy:
            scores = (scores + lifts) / _GREEDY_TEMPERATURE
        else:
            scores = scores + lifts / sampler.request.temperature
        weights = np.exp(scores - scores.max())
        shares = dict(zip(ids.tolist(), (weights / weights.sum()).tolist(), strict=True))
        return {token: shares.get(token, 0.0) for token in (int(ids[scores.argmax()]), *others)}


def find_repeat(text: str) -> tuple[int, int | None]:
    """How much of the text's end has stood before, and the token that last followed it."""
    found: tuple[int, int | None] = (0, None)
    for length in list(_MATCH_ODDS)[1:]:
        at = text.rfind(text[-length:], 0, len(text) - 1)
        if at < 0:
            break
        found = length, ord(text[at + length])
    return found
