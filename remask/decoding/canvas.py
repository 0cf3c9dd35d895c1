"""One request's text: the prompt, what has settled after it, and what is still in doubt."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from remask.decoding.sampling import log_softmax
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
        self._text = ""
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

    def score(self, id_: int, logits: np.ndarray) -> Token:
        """The token, with what the request wants to know of the logits that it came from."""
        if not (self.request.logprobs or self.request.top_logprobs):
            return Token(id_)
        logprobs = log_softmax(logits)
        count = min(self.request.top_logprobs, len(logprobs))
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        top = sorted(((other, float(logprobs[other])) for other in best), key=lambda top: -top[1])
        return Token(id_, float(logprobs[id_]), top)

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
        self._text += self._stream.push(token.id)
        if self._stream.stopped:
            self._finish("stop")
        elif not self.room:
            self._finish("length")

    def report(self) -> Update | None:
        """What has happened since the last report, if a client would want to know."""
        answer = self.tokens[self.prompt_length :]
        new = slice(self._reported_tokens, None)
        spans = self._spans() if self.request.diffusing and self.passes else None
        if not (answer[new] or self.finished or spans):
            return None
        text = self._text[self._reported_text :]
        self._reported_text, self._reported_tokens = len(self._text), len(answer)
        return Update(
            text=text if spans is None else "".join(span.text for span in spans),
            token_ids=answer[new],
            logprobs=self._logprobs[new],
            top_logprobs=self._top_logprobs[new],
            canvas=spans,
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.reused,
            completion_tokens=len(answer),
            passes=self.passes,
        )

    def _finish(self, reason: FinishReason) -> None:
        self.finish_reason, self.draft = reason, ()
        self._text += self._stream.flush()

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
