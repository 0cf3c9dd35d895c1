"""Drafts without a pass, from the target's own masks, n-gram lookup and the `prediction`."""

from collections.abc import Sequence

import numpy as np

from remask.decoding.drafters.base import (
    AcceptanceStats,
    Draft,
    DraftToken,
    Proposal,
    confidence_level,
    shares_of,
)
from remask.decoding.drafters.counts import ADAPTER, COPY
from remask.decoding.prediction import MATCH_LENGTHS, PredictedTokens
from remask.decoding.state import DecodingState
from remask.sampling import Candidates, Sampler

# Prior acceptance rates, which measurement replaces as drafts are verified. The first two go by
# the length of the match.
NGRAM_RATES = {0: 0.0, 1: 0.15, 2: 0.35, 3: 0.5, 4: 0.6, 6: 0.7, 10: 0.8, 20: 0.92}
_PREDICTION_RATES = {1: 0.3, 2: 0.5, 3: 0.65, 4: 0.8, 8: 0.92, 16: 0.97, 32: 0.985}
_MASK_RATE = 0.5

_GREEDY_TEMPERATURE = 0.6  # an adapter is trained to be calibrated at this
_LEAST_CHANCE = 0.03  # a draft ends once it is less likely than this to be accepted whole
_BIGRAM_WEIGHT = 0.36  # in logits, for each nat by which a pair is commoner than chance
_SMOOTHING = 0.5
_STUTTER = 1.8  # in logits: a mask often drafts the very token that it couldn't see


class BigramTable:
    """Which token tends to follow which, as counted in the answers that an adapter learned from.

    A mask is filled before the token in front of it is known. Once that token is known, these
    counts correct the mask's candidates, at no cost in positions.
    """

    def __init__(self, table: np.ndarray) -> None:
        """`table` has a row (first token, second token, count) for each pair."""
        firsts, seconds, counts = table[np.lexsort((table[:, 1], table[:, 0]))].T.astype(np.int64)
        chance = np.bincount(seconds, counts)[seconds] / max(counts.sum(), 1)
        # The more kinds of follower a token has had, the less any one count says (Witten-Bell).
        kinds = np.bincount(firsts)[firsts] + 1
        biases = _BIGRAM_WEIGHT * np.log1p(counts / (_SMOOTHING * kinds * chance))
        # In order, with a last key beyond all others for a search to end at.
        self._keys, self._biases = np.append(firsts << 32 | seconds, 1 << 62), np.append(biases, 0)
        shares = counts / (np.bincount(firsts, counts)[firsts] + kinds)
        rising = np.argsort(counts, kind="stable")
        followers = zip(seconds[rising].tolist(), shares[rising].tolist(), strict=True)
        self._likeliest = dict(zip(firsts[rising].tolist(), followers, strict=True))

    def logit_biases(self, previous: int, tokens: np.ndarray) -> np.ndarray:
        """What to add to the logits of `tokens`, now that they are known to follow `previous`."""
        wanted = tokens + (previous << 32)
        rows = self._keys.searchsorted(wanted)
        return self._biases[rows] * (self._keys[rows] == wanted) - _STUTTER * (tokens == previous)

    def likeliest_after(self, previous: int) -> tuple[int, float] | None:
        """The commonest follower, and its share."""
        return self._likeliest.get(previous)


class TextDrafter:
    """At each place of a draft it takes the source with the best acceptance rate."""

    def __init__(
        self,
        sampler: Sampler,
        bigrams: BigramTable,
        acceptance: AcceptanceStats,
        masks: int,
        uses_ngrams: bool,
    ) -> None:
        self._sampler, self._bigrams, self._acceptance = sampler, bigrams, acceptance
        self._masks, self._uses_ngrams = masks, uses_ngrams
        self._text = ""  # a character for each token, so that `rfind` does the searching
        self._options: list[list[DraftToken]] = []  # at each place of the last draft
        self._from_masks = 0  # how many of those places had a mask's candidates

    def propose(self, state: DecodingState, most: int, masks: Sequence[Candidates]) -> Proposal:
        yield from ()  # it needs no pass
        self._text += "".join(map(chr, state.tokens[len(self._text) :]))
        text, predicted = self._text, state.predicted(most)
        self._options, self._from_masks = [], len(masks)
        draft: list[DraftToken] = []
        chance = 1.0
        while len(draft) < most and chance > _LEAST_CHANCE:
            place = len(draft)
            options = self._options_at(text, masks[place] if place < len(masks) else None, place)
            if predicted.tokens:
                options.append(self._from_prediction(predicted))
            if not options:
                break
            best = max(options, key=lambda option: option.rate)
            self._options.append(options)
            draft.append(best)
            text += chr(best.token)
            chance *= best.rate
            if predicted.tokens:
                rest = predicted.tokens[1:] if best.token == predicted.tokens[0] else ()
                predicted = PredictedTokens(rest, predicted.matched + 1)
        return Draft(draft)

    def observe(self, accepted: Sequence[int]) -> None:
        """Score every source of the last draft against the tokens that followed."""
        for place, (options, token) in enumerate(zip(self._options, accepted, strict=False)):
            for option in options:
                self._acceptance.record(option.kind, option.token == token)
            if self._from_masks > place:
                self._acceptance.record((self._sampler.is_greedy, place), options[0].token == token)
            if max(options, key=lambda option: option.rate).token != token:
                break

    def mask_rates(self) -> list[float]:
        """For each mask of a block, the acceptance rate of the token that it drafts."""
        greedy = self._sampler.is_greedy
        return [self._acceptance.rate((greedy, place), _MASK_RATE) for place in range(self._masks)]

    def _from_prediction(self, predicted: PredictedTokens) -> DraftToken:
        length = next(length for length in MATCH_LENGTHS if length <= predicted.matched)
        kind = ("prediction", self._sampler.is_greedy, length)
        rate = self._acceptance.rate(kind, _PREDICTION_RATES[length])
        return DraftToken(rate, predicted.tokens[0], kind, COPY)

    def _options_at(self, text: str, mask: Candidates | None, place: int) -> list[DraftToken]:
        """The adapter's token and the n-gram's. With a mask, the adapter's comes first."""
        matched, copied = find_ngram(text) if self._uses_ngrams else (0, None)
        options = []
        for token, confidence in self._confidences(ord(text[-1]), mask, copied).items():
            length = matched * (token == copied)
            level = confidence_level(confidence)
            kind = (self._sampler.is_greedy, length, level, mask is None, place > 0)
            prior = 1 - (1 - confidence) * (1 - NGRAM_RATES[length])
            source = COPY if token == copied else ADAPTER
            options.append(DraftToken(self._acceptance.rate(kind, prior), token, kind, source))
        return options

    def _confidences(
        self, previous: int, mask: Candidates | None, copied: int | None
    ) -> dict[int, float]:
        """The adapter's confidence in its own best token, and in the n-gram's."""
        others = [] if copied is None else [copied]
        if mask is None:
            follower = self._bigrams.likeliest_after(previous)
            return dict.fromkeys(others, 0.0) | dict([follower] if follower else [])
        (ids, scores), sampler = mask, self._sampler
        biases = self._bigrams.logit_biases(previous, ids)
        if sampler.is_greedy:
            scores = (scores + biases) / _GREEDY_TEMPERATURE
        else:
            scores = scores + biases / sampler.request.temperature
        shares = shares_of(ids, scores)
        return {token: shares.get(token, 0.0) for token in (int(ids[scores.argmax()]), *others)}


def find_ngram(text: str) -> tuple[int, int | None]:
    """The length of the longest ending of `text` that occurs earlier, and what last followed it."""
    found: tuple[int, int | None] = (0, None)
    for length in list(NGRAM_RATES)[1:]:
        at = text.rfind(text[-length:], 0, len(text) - 1)
        if at < 0:
            break
        found = length, ord(text[at + length])
    return found
