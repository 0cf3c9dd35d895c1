"""Turns a sequence's tokens into updates for its client: text, stop strings, logprobs, canvas."""

from collections.abc import Callable

from remask.decoding.state import DecodingState, Token
from remask.tasks import PreparedPrompt
from remask_client import Span, Update
from remask_client.reply import MASK_GLYPH, FinishReason


class OutputProcessor:
    def __init__(
        self, state: DecodingState, prepared: PreparedPrompt, bytes_of: Callable[[int], bytes]
    ) -> None:
        self._state, self._prepared, self._bytes_of = state, prepared, bytes_of
        self._parser = prepared.parser
        self._parser.use_token_bytes(bytes_of)
        self._parsed = self._reported = state.prompt_length  # both count the sequence's tokens
        self._reported_text = self._reported_reasoning = 0
        self._scored_prompt = list(prepared.prompt) if state.request.prompt_logprobs else []
        self._logprobs: list[float] = []
        self._top_logprobs: list[list[tuple[int, float]]] = []

    @property
    def needs_each_token(self) -> bool:
        """Otherwise tokens are detokenized together, when an update is due."""
        return self._state.wants_logprobs or self._parser.may_stop

    def on_token(self, token: Token) -> bool:
        """Note an accepted token, and return whether it completes a stop string."""
        if token.logprob is not None:
            self._logprobs.append(token.logprob)
        if token.top_logprobs:
            self._top_logprobs.append(token.top_logprobs)
        if self._parser.may_stop:
            self._parse_new()
        return self._parser.stopped

    def take_update(self, cached_tokens: int) -> Update | None:
        """What has happened since the last update, if a client would want to know."""
        state, parser = self._state, self._parser
        ids = state.tokens[self._reported :]
        if not (ids or state.finish_reason or (state.request.diffusing and state.passes)):
            return None
        self._parse_new()
        reason = self._close() if state.finish_reason else None
        spans = self._spans() if state.request.diffusing else None
        text = parser.text[self._reported_text :]
        reasoning = parser.reasoning[self._reported_reasoning :]
        self._reported_text, self._reported_reasoning = len(parser.text), len(parser.reasoning)
        self._reported += len(ids)
        count = self._reported - state.prompt_length
        logprobs, tops = self._logprobs, self._top_logprobs
        self._logprobs, self._top_logprobs = [], []
        named = {*ids, *(id_ for top in tops for id_, _ in top)} if state.wants_logprobs else set()
        scores, state.prompt_scores = state.prompt_scores, []
        prompt, self._scored_prompt = self._scored_prompt, []
        named = {*named, *prompt, *(id_ for _, top in scores for id_, _ in top)}
        return Update(
            text=text if spans is None else "".join(span.text for span in spans),
            token_ids=ids,
            logprobs=logprobs,
            top_logprobs=tops,
            canvas=spans,
            finish_reason=reason,
            prompt_tokens=state.prompt_length,
            cached_tokens=cached_tokens,
            completion_tokens=count,
            passes=state.passes,
            reasoning=reasoning,
            reasoning_tokens=state.constraint.thought if state.constraint else 0,
            tool_calls=parser.take_calls(),
            token_bytes={id_: self._bytes_of(id_) for id_ in named},
            progress=1.0 if reason else count / self._prepared.max_tokens,
            warning=self._warning() if reason else None,
            truncated=bool(reason) and self._prepared.truncated,
            healed_characters=self._prepared.healed if state.wants_logprobs else 0,
            prompt_ids=prompt,
            prompt_logprobs=[logprob for logprob, _ in scores],
            prompt_top_logprobs=[top for _, top in scores if top],
        )

    def _close(self) -> FinishReason | None:
        reason = self._state.finish_reason
        self._parser.close(was_cut=reason == "length")
        return "tool_calls" if reason == "stop" and self._parser.has_calls else reason

    def _warning(self) -> str | None:
        state, constraint = self._state, self._state.constraint
        notes = [self._prepared.warning]
        if state.finish_reason == "length" and state.room:
            notes += [f"the answer was cut after {state.passes} passes: raise steps or block_size"]
        if constraint and constraint.repetition and constraint.repetition.was_met:
            notes += ["the model was repeating itself, and a value was closed early"]
        return "; ".join(filter(None, notes)) or None

    def _parse_new(self) -> None:
        state = self._state
        thinking_end = state.prompt_length + (state.constraint.thought if state.constraint else 0)
        if self._parsed < thinking_end:
            thinking = state.tokens[self._parsed : thinking_end]
            self._parser.add_thinking(thinking, not state.request.is_structured)
            self._parsed = thinking_end
        if self._parsed < len(state.tokens):
            self._parser.add_answer(state.tokens[self._parsed :])
            self._parsed = len(state.tokens)

    def _spans(self) -> list[Span]:
        state, decode = self._state, self._parser.decode
        spans = [Span(self._parser.text, "settled")]
        if state.finish_reason:
            return spans
        if held := self._parser.held:
            spans.append(Span(held, "guess"))
        last = state.tokens[-1:]
        for token in state.canvas:
            text = "" if token is None else decode([*last, token])[len(decode(last)) :]
            is_shown = text and "\ufffd" not in text  # a part of a character stays masked
            spans.append(Span(text, "guess") if is_shown else Span(MASK_GLYPH, "mask"))
        return spans
