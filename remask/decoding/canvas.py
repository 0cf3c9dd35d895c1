"""One request's text: the prompt, what has settled after it, and what is still in doubt."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from remask.decoding.guide import Guide
from remask.decoding.old_text import Expected, OldText
from remask.decoding.predictions import Allowed, Predictions
from remask.text.transcript import Transcript
from remask_client import Request, Span, Update
from remask_client.reply import MASK_GLYPH, FinishReason


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None


@dataclass
class Brief:
    """What the model is given for a request, and how its answer is held and read."""

    prompt: Sequence[int]
    max_tokens: int
    stop_ids: Collection[int]
    transcript: Transcript
    suffix: Sequence[int] = ()
    guide: Guide | None = None
    prediction: Sequence[int] = ()
    warning: str | None = None


class Canvas:
    def __init__(self, request: Request, brief: Brief, bytes_of: Callable[[int], bytes]) -> None:
        self.request, self.guide = request, brief.guide
        self.tokens, self.suffix = list(brief.prompt), list(brief.suffix)
        self.prompt_length = len(brief.prompt)
        self.cached = 0  # cache slots in use: but for the dual cache, the leading tokens'
        self.reused = 0  # of those, the ones that an earlier request computed
        self.passes = 0
        self.draft: Sequence[int | None] = ()  # after the settled text: guesses, None for a mask
        self.finish_reason: FinishReason | None = None
        self._brief, self._transcript, self._bytes_of = brief, brief.transcript, bytes_of
        self._end = self.prompt_length + brief.max_tokens
        self._old = OldText(brief.prediction, self.prompt_length) if brief.prediction else None
        self._wants_logprobs = bool(request.logprobs or request.top_logprobs)
        self._decoded = self.prompt_length  # tokens that have gone into the transcript
        self._logprobs: list[float] = []
        self._top_logprobs: list[list[tuple[int, float]]] = []
        self._reported_text = self._reported_reasoning = self._reported_tokens = 0
        if not brief.max_tokens:  # the model has nothing to add
            self._finish("stop")

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def room(self) -> int:
        """How many more tokens may settle."""
        return self._end - len(self.tokens)

    @property
    def uncached(self) -> list[int]:
        return self.tokens[self.cached :]

    def read(self, predictions: Predictions, read: int) -> Token:
        """A predicted token, with what the request wants to know of it."""
        if not self._wants_logprobs:
            return Token(predictions.token(read))
        return Token(
            predictions.token(read), predictions.logprob(read), predictions.top_logprobs(read)
        )

    def expect(self, most: int) -> Expected:
        return self._old.expect(self.tokens, most) if self._old else Expected()

    def vet(self, guesses: list[int]) -> tuple[list[int], list[Allowed]]:
        """The guesses that are worth a check, and what may come before and after each."""
        if not self.guide:
            return guesses, []
        allowed = self.guide.vet(guesses)
        return guesses[: len(allowed) - 1], allowed

    def admits(self, token: int) -> bool:
        return not self.guide or self.guide.admits(token)

    def settle(self, token: Token) -> None:
        """Append a token for good."""
        if token.id in self._brief.stop_ids:
            self._finish("stop")
            return
        self.tokens.append(token.id)
        if token.logprob is not None:
            self._logprobs.append(token.logprob)
        if token.top_logprobs:
            self._top_logprobs.append(token.top_logprobs)
        if self.guide:
            self.guide.advance(token.id)
        if self._transcript.may_stop:  # otherwise the text can wait, and be decoded by the pass
            self._decode_new()
        if self._transcript.stopped or (self.guide and self.guide.is_complete):
            self._finish("stop")
        elif len(self.tokens) == self._end:
            self._finish("length")

    def settle_forced(self) -> int:
        """Settle what the guide leaves no choice about, and count it. It is certain: logprob 0."""
        before = len(self.tokens)
        while self.guide and not self.finished and (forced := self.guide.forced()):
            for id_ in takewhile(lambda _: not self.finished, forced):
                tops = [(id_, 0.0)] if self.request.top_logprobs else None
                self.settle(Token(id_, 0.0 if self._wants_logprobs else None, tops))
        return len(self.tokens) - before

    def report(self) -> Update | None:
        """What has happened since the last report, if a client would want to know."""
        ids = self.tokens[self.prompt_length + self._reported_tokens :]
        if not (ids or self.finished or (self.request.diffusing and self.passes)):
            return None
        self._decode_new()
        said, new = self._transcript, slice(self._reported_tokens, None)
        spans = self._spans() if self.request.diffusing else None
        text, reasoning = (
            said.text[self._reported_text :],
            said.reasoning[self._reported_reasoning :],
        )
        self._reported_text, self._reported_reasoning = len(said.text), len(said.reasoning)
        self._reported_tokens += len(ids)
        tops = self._top_logprobs[new]
        named = {*ids, *(id_ for top in tops for id_, _ in top)} if self._wants_logprobs else ()
        return Update(
            text=text if spans is None else "".join(span.text for span in spans),
            token_ids=ids,
            logprobs=self._logprobs[new],
            top_logprobs=tops,
            canvas=spans,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.reused,
            completion_tokens=self._reported_tokens,
            passes=self.passes,
            reasoning=reasoning,
            reasoning_tokens=self.guide.thought if self.guide else 0,
            tool_calls=said.take_calls(),
            token_bytes={id_: self._bytes_of(id_) for id_ in named},
            progress=1.0 if self.finished else self._reported_tokens / self._brief.max_tokens,
            warning=self._warning() if self.finished else None,
        )

    def _warning(self) -> str | None:
        if self.guide and self.guide.loops and self.guide.loops.was_met:
            return "the model was repeating itself, and a value was closed early"
        return self._brief.warning

    def _finish(self, reason: FinishReason) -> None:
        self._decode_new()
        self._transcript.close(was_cut=reason == "length")
        called = reason == "stop" and self._transcript.has_calls
        self.finish_reason, self.draft = "tool_calls" if called else reason, ()

    def _decode_new(self) -> None:
        if self.guide and self._decoded < (end := self.prompt_length + self.guide.thought):
            self._transcript.think(self.tokens[self._decoded : end], not self.request.is_structured)
            self._decoded = end
        if self._decoded < len(self.tokens):
            self._transcript.say(self.tokens[self._decoded :])
            self._decoded = len(self.tokens)

    def _spans(self) -> list[Span]:
        spans, decode = [Span(self._transcript.text, "settled")], self._transcript.decode
        if not self.finished and (held := self._transcript.held):
            spans.append(Span(held, "guess"))
        last = self.tokens[-1:]
        for token in self.draft:
            text = "" if token is None else decode([*last, token])[len(decode(last)) :]
            is_shown = text and "\ufffd" not in text  # a part of a character stays masked
            spans.append(Span(text, "guess") if is_shown else Span(MASK_GLYPH, "mask"))
        return spans
