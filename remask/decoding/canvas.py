"""One request's text: the prompt, what has settled after it, and what is still in doubt."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from remask.decoding.predictions import Predictions
from remask.text.codec import Codec
from remask.text.stream import TextStream
from remask_client import Request, Span, Update
from remask_client.reply import MASK_GLYPH, FinishReason


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top_logprobs: list[tuple[int, float]] | None = None


class Canvas:
    def __init__(
        self,
        request: Request,
        prompt: Sequence[int],
        max_tokens: int,
        stop_ids: Collection[int],
        codec: Codec,
        suffix: Sequence[int] = (),
    ) -> None:
        self.request = request
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.suffix = list(suffix)
        self.cached = 0  # cache slots in use: but for the dual cache, the leading tokens'
        self.reused = 0  # of those, the ones that an earlier request computed
        self.passes = 0
        self.draft: Sequence[int | None] = ()  # after the settled text: guesses, None for a mask
        self.finish_reason: FinishReason | None = None
        self._end = len(prompt) + max_tokens
        self._stop_ids = {*stop_ids, *request.stop_ids}
        self._decode = codec.decode
        self._stream = TextStream(codec.decode, request.stop, prompt if request.prompt else ())
        self._text, self._decoded = "", len(prompt)  # and the tokens that have gone into it
        self._logprobs: list[float] = []
        self._top_logprobs: list[list[tuple[int, float]]] = []
        self._reported_text = self._reported_tokens = 0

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
        if not (self.request.logprobs or self.request.top_logprobs):
            return Token(predictions.token(read))
        return Token(
            predictions.token(read), predictions.logprob(read), predictions.top_logprobs(read)
        )

    def settle(self, token: Token) -> None:
        """Append a token for good."""
        if token.id in self._stop_ids:
            self._finish("stop")
            return
        self.tokens.append(token.id)
        if token.logprob is not None:
            self._logprobs.append(token.logprob)
        if token.top_logprobs:
            self._top_logprobs.append(token.top_logprobs)
        if self.request.stop:  # otherwise the text can wait, and be decoded a pass at a time
            self._decode_new()
        if self._stream.stopped:
            self._finish("stop")
        elif len(self.tokens) == self._end:
            self._finish("length")

    def report(self) -> Update | None:
        """What has happened since the last report, if a client would want to know."""
        ids = self.tokens[self.prompt_length + self._reported_tokens :]
        is_shown = self.request.diffusing and self.passes
        if not (ids or self.finished or is_shown):
            return None
        self._decode_new()
        spans = self._spans() if is_shown else None
        text, new = self._text[self._reported_text :], slice(self._reported_tokens, None)
        self._reported_text = len(self._text)
        self._reported_tokens += len(ids)
        return Update(
            text=text if spans is None else "".join(span.text for span in spans),
            token_ids=ids,
            logprobs=self._logprobs[new],
            top_logprobs=self._top_logprobs[new],
            canvas=spans,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.reused,
            completion_tokens=self._reported_tokens,
            passes=self.passes,
        )

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason, self.draft = reason, ()
        self._decode_new()
        self._text += self._stream.flush()

    def _decode_new(self) -> None:
        if self._decoded < len(self.tokens):
            self._text += self._stream.push(self.tokens[self._decoded :])
            self._decoded = len(self.tokens)

    def _spans(self) -> list[Span]:
        spans = [Span(self._text, "settled")]
        if self._stream.held:
            spans.append(Span(self._stream.held, "guess"))
        last = self.tokens[-1:]
        for token in self.draft:
            text = "" if token is None else self._decode([*last, token])[len(self._decode(last)) :]
            is_shown = text and "\ufffd" not in text  # a part of a character stays masked
            spans.append(Span(text, "guess") if is_shown else Span(MASK_GLYPH, "mask"))
        return spans
