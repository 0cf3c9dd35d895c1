"""One request's text: the prompt, what has settled after it, and what is still in doubt."""

from collections.abc import Collection, Sequence

import numpy as np

from remask.decoding.sampling import log_softmax
from remask.text.codec import Codec
from remask.text.stream import TextStream
from remask_client import Request, Span, Update
from remask_client.reply import MASK_GLYPH, FinishReason


class Canvas:
    def __init__(
        self,
        request: Request,
        prompt: Sequence[int],
        max_tokens: int,
        stop_ids: Collection[int],
        codec: Codec,
    ) -> None:
        self.request = request
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.cached = 0  # leading tokens whose keys and values are committed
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

    def settle(self, token: int, logits: np.ndarray) -> None:
        """Append a token for good. `logits` are those that it was chosen from."""
        if token in self._stop_ids:
            self._finish("stop")
            return
        self.tokens.append(token)
        if self.request.logprobs or self.request.top_logprobs:
            self._record_logprobs(token, log_softmax(logits))
        self._text += self._stream.push(token)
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

    def _record_logprobs(self, token: int, logprobs: np.ndarray) -> None:
        self._logprobs.append(float(logprobs[token]))
        if count := min(self.request.top_logprobs, len(logprobs)):
            best = sorted(np.argpartition(logprobs, -count)[-count:], key=lambda t: -logprobs[t])
            self._top_logprobs.append([(int(t), float(logprobs[t])) for t in best])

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
