"""Drafts with a smaller model of the same vocabulary, which decodes by its own default strategy."""

from collections.abc import Callable, Sequence
from itertools import islice, takewhile

from remask.decoding.drafters.base import (
    AcceptanceStats,
    Draft,
    Drafter,
    DraftToken,
    Proposal,
    confidence_level,
    shares_of,
)
from remask.decoding.state import Decoder, DecodingState, Token
from remask.forward import DraftPass
from remask.program.caches import SPARE_POSITIONS
from remask.sampling import Candidates, Sampler, SamplingResult
from remask_client import Request

_RELIABLE_RATE = 0.9  # a token that is drafted from text at this rate needs no pass
_USUAL_RATE, _USUAL_TOKENS_A_PASS = 0.75, 1.7
_ALTERNATIVES, _LEAST_SHARE = 2, 0.02  # for each token of the chain, as branches
# A draft model reads about this much of a long text's end, and starts again at twice that.
_WINDOW = 384
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")
_SHARED_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "copy_guesses", *_PENALTIES)


def drafting_request(sampler: Sampler) -> Request:
    """The target's options that a model with another size of vocabulary can follow."""
    options = {name: getattr(sampler.request, name) for name in _SHARED_OPTIONS}
    return Request(prompt=[0], seed=sampler.seed, **options)


class DenoiserDrafter:
    """Drafts with the target's sampling noise, so the two agree far more often than by chance."""

    def __init__(
        self,
        start: Callable[[DecodingState], Decoder],
        from_text: Drafter,
        sampler: Sampler,
        acceptance: AcceptanceStats,
        vocab: int,
        trees: bool = True,
        has_window: bool = False,
    ) -> None:
        """`start` gives the smaller model's decoder, and `vocab` is the target's."""
        self._start, self._from_text, self._vocab = start, from_text, vocab
        self._has_window = has_window
        self._alternatives = _ALTERNATIVES if trees else 0
        self._acceptance, self._is_greedy = acceptance, sampler.is_greedy
        self._request = drafting_request(sampler)
        self._draft, self._copied = Draft(), 0
        self._rate = _USUAL_RATE  # of this sequence's recent drafts

    def propose(self, state: DecodingState, most: int, masks: Sequence[Candidates]) -> Proposal:
        self._draft = Draft()
        cheap = yield from self._from_text.propose(state, most, masks)
        chain = list(takewhile(lambda each: each.rate >= _RELIABLE_RATE, cheap.chain))
        del chain[len(state.constrain([each.token for each in chain])[0]) :]
        self._copied, branches = len(chain), list[tuple[int, DraftToken]]()
        if self._has_window:
            state.unread = _unread(state)
        own = _DraftingState(self._request, state, [each.token for each in chain], most)
        decoder, result = self._start(own), None
        while not own.finish_reason:
            try:
                step = decoder.send(result) if result else next(decoder)
                own.passes += 1
            except StopIteration:
                step = None
            for token, candidates in own.take_new():
                if token >= self._vocab:
                    return self._finish(Draft(chain, branches), cheap)
                best, *others = self._rate_tokens(token, candidates)
                branches += [(len(chain), each) for each in others]
                chain.append(best)
            if step is None:
                break
            reach = Draft(chain).reach()
            # The accepted tokens that one more pass should add, and the positions to verify them.
            own_gain = self._rate * (1 + (_USUAL_TOKENS_A_PASS - 1) * self._rate)
            gain, positions = reach[-1] * own_gain, _USUAL_TOKENS_A_PASS
            result = yield DraftPass(step, own.tokens, gain, positions, sum(reach[1:]), len(chain))
            if result is None:
                break
        return self._finish(Draft(chain, branches), cheap)

    def observe(self, accepted: Sequence[int]) -> None:
        self._from_text.observe(accepted)
        chain, branches = self._draft
        own = Draft(chain[self._copied :], [(at - self._copied, each) for at, each in branches])
        if list(accepted[: self._copied]) == [each.token for each in chain[: self._copied]]:
            for was_right in self._acceptance.record_draft(own, accepted[self._copied :]):
                self._rate += (was_right - self._rate) / 24
        if not own.chain:  # or a bad stretch would stop its drafting for good
            self._rate += (_USUAL_RATE - self._rate) / 64

    def _finish(self, draft: Draft, cheap: Draft) -> Draft:
        if len(draft.chain) == self._copied:
            return cheap
        self._draft = draft
        return draft

    def _rate_tokens(self, token: int, candidates: Candidates) -> list[DraftToken]:
        """The drafted token, and then its likeliest alternatives."""
        shares = shares_of(*candidates)
        others = (id_ for id_ in shares if id_ != token and id_ < self._vocab)
        rated = []
        for id_ in (token, *islice(others, self._alternatives)):
            share = shares.get(id_, 0.0)
            if id_ == token or share >= _LEAST_SHARE:
                kind = ("denoiser", self._is_greedy, id_ == token, confidence_level(share))
                rated.append(DraftToken(self._acceptance.rate(kind, share), id_, kind))
        return rated


def _unread(state: DecodingState) -> int:
    """A multiple of any block size. It changes seldom, since the window is then prefilled anew."""
    if len(state.tokens) - state.unread <= 2 * _WINDOW:
        return state.unread
    return (len(state.tokens) - _WINDOW) // SPARE_POSITIONS * SPARE_POSITIONS


class _DraftingState(DecodingState):
    """The smaller model's continuation of a sequence, with the candidates for each new token."""

    def __init__(
        self, request: Request, target: DecodingState, copied: list[int], most: int
    ) -> None:
        text = target.text_to_draft_from(target.unread) + copied
        super().__init__(request, text, max(most - len(copied), 0), ())
        # Sampling noise goes by a token's place in the answer.
        self.prompt_length, self.wants_logprobs = target.prompt_length - target.unread, True
        self._new: list[tuple[int, Candidates]] = []
        self._target_stops = target.stop_ids
        if target.constraint:
            self.constraint = target.constraint.fork()
            for token in copied:
                self.constraint.advance(token)

    def token_at(self, result: SamplingResult, row: int) -> Token:
        return Token(result.token(row), candidates=result.candidates(row))

    def accept(self, token: Token) -> None:
        """The draft ends where the answer would, and where the grammar forces text."""
        if token.id in self._target_stops or token.candidates is None:
            self.finish_reason = "stop"
        else:
            self._new.append((token.id, token.candidates))
            super().accept(token)

    def take_new(self) -> list[tuple[int, Candidates]]:
        new, self._new = self._new, []
        return new
