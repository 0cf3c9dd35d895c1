"""Writes the engine's updates as OpenAI's and Mercury's replies and chunks."""

import codecs
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import ClassVar

from remask.gateway.apis.fields import Object
from remask.gateway.apis.openai_requests import Body
from remask_client import ToolCall, Update


class Format(ABC):
    _closing: ClassVar[Object]  # the content of a choice's last chunk

    def __init__(self, body: Body, model: str, id_prefix: str, whole: str, chunk: str) -> None:
        self._body, self._whole, self._chunk = body, whole, chunk
        self._began = time.monotonic()
        self._head = {
            "id": id_prefix + uuid.uuid4().hex,
            "created": int(time.time()),
            "model": model,
        }
        self._last: dict[int, Update] = {}

    def whole(self, replies: Sequence[Update]) -> Object:
        self._last = dict(enumerate(replies))
        choices = [
            self._choice(index, reply, self._content(index, reply), reply.finish_reason)
            for index, reply in enumerate(replies)
        ]
        warning = next(filter(None, (reply.warning for reply in replies)), None)
        rest = {"choices": choices, "usage": self._usage(), "warning": warning}
        return {**self._head, "object": self._whole, **rest}

    def chunks(self, index: int, update: Update) -> Iterator[Object]:
        is_first = index not in self._last
        self._last[index] = update
        is_news = update.text or update.reasoning or update.tool_calls or update.logprobs
        if is_first or is_news or update.canvas is not None:
            chunk = self._wrap([self._choice(index, update, self._delta(index, update, is_first))])
            yield chunk if update.canvas is None else chunk | {"diffusion_meta": _meta(update)}
        if update.finish_reason:
            closing = self._choice(index, Update(), self._closing, update.finish_reason)
            yield self._wrap([closing]) | ({"warning": update.warning} if update.warning else {})

    def last_chunks(self) -> Iterator[Object]:
        if self._body.wants_usage:
            timing = {"server_latency_ms": round(1000 * (time.monotonic() - self._began))}
            yield self._wrap([]) | {"usage": self._usage(), "server_timing": timing}

    @abstractmethod
    def _content(self, index: int, reply: Update) -> Object: ...

    @abstractmethod
    def _delta(self, index: int, update: Update, is_first: bool) -> Object: ...

    @abstractmethod
    def _logprobs(self, index: int, update: Update) -> Object: ...

    def _choice(
        self, index: int, update: Update, fields: Object, reason: str | None = None
    ) -> Object:
        logprobs = self._logprobs(index, update) if update.logprobs or update.prompt_ids else None
        return {"index": index, **fields, "logprobs": logprobs, "finish_reason": reason}

    def _wrap(self, choices: list[Object]) -> Object:
        usage: Object = {"usage": None} if self._body.wants_usage else {}
        if (self._body.stream_options or {}).get("continuous_usage_stats"):
            usage["usage"] = self._usage()
        return {**self._head, "object": self._chunk, "choices": choices, **usage}

    def _usage(self) -> Object:
        """Count each prompt once. A token counts as cached only if it was for all its choices."""
        ends, n = [end for _, end in sorted(self._last.items())], self._body.n or 1
        prompts = [ends[start : start + n] for start in range(0, len(ends), n)]
        asked = sum(choices[0].prompt_tokens for choices in prompts)
        cached = sum(min(end.cached_tokens for end in choices) for choices in prompts)
        answered = sum(end.completion_tokens for end in ends)
        return {
            "prompt_tokens": asked,
            "completion_tokens": answered,
            "total_tokens": asked + answered,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(e.reasoning_tokens for e in ends)
            },
            "passes": sum(end.passes for end in ends),
        }


class ChatFormat(Format):
    _closing: ClassVar[Object] = {"delta": {}}  # an empty `content` would blank some clients

    def __init__(self, body: Body, model: str, whole: str) -> None:
        super().__init__(body, model, "chatcmpl-", whole, "chat.completion.chunk")

    def whole(self, replies: Sequence[Update]) -> Object:
        return super().whole(replies) | {"reasoning_summary": None}

    def _content(self, index: int, reply: Update) -> Object:
        message = {"role": "assistant", **_message_fields(reply), "refusal": None}
        if reply.tool_calls and not reply.text:
            message["content"] = None
        return {"message": message}

    def _delta(self, index: int, update: Update, is_first: bool) -> Object:
        # Only the first has the role: some SDKs append every string in a delta.
        return {"delta": ({"role": "assistant"} if is_first else {}) | _message_fields(update)}

    def _logprobs(self, index: int, update: Update) -> Object:
        def entry(id_: int, logprob: float) -> Object:
            raw = update.token_bytes[id_]
            return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}

        rows = zip_longest(update.token_ids, update.logprobs, update.top_logprobs)
        content = [
            entry(id_, logprob) | {"top_logprobs": [entry(*pair) for pair in top or ()]}
            for id_, logprob, top in rows
        ]
        return {"content": content}


class TextFormat(Format):
    _closing: ClassVar[Object] = {"text": ""}

    def __init__(self, body: Body, model: str) -> None:
        super().__init__(body, model, "cmpl-", "text_completion", "text_completion")
        self.prompts: dict[int, str] = {}  # each choice's, if it is echoed or has logprobs
        self._offsets: dict[int, _Offsets] = {}

    def lacks_prompt(self, index: int) -> bool:
        return index not in self.prompts and (self._body.echo or self._body.logprobs is not None)

    def _content(self, index: int, reply: Update) -> Object:
        return {"text": (self.prompts[index] if self._body.echo else "") + reply.text}

    def _delta(self, index: int, update: Update, is_first: bool) -> Object:
        starts_over = is_first or update.canvas is not None
        return self._content(index, update) if starts_over else {"text": update.text}

    def _logprobs(self, index: int, update: Update) -> Object:
        spelt = {id_: _token_name(raw) for id_, raw in update.token_bytes.items()}
        ids = [*update.prompt_ids, *update.token_ids]
        start = 0 if update.prompt_ids else len(self.prompts[index]) - update.healed_characters
        offsets = self._offsets.setdefault(index, _Offsets(start))
        logprobs = [*update.prompt_logprobs, *update.logprobs]
        scored = zip(ids[bool(update.prompt_ids) :], logprobs, strict=False)
        alternatives = (*update.prompt_top_logprobs, *update.top_logprobs)
        tops = [
            {spelt[id_]: p for id_, p in (*reversed(top), own)}
            for top, own in zip(alternatives, scored, strict=False)
        ]
        unscored = [None] if update.prompt_ids else []  # nothing predicts a prompt's first token
        return {
            "tokens": [spelt[id_] for id_ in ids],
            "token_logprobs": [*unscored, *logprobs],
            "top_logprobs": [*unscored, *tops] if tops else None,
            "text_offset": [offsets.advance(update.token_bytes[id_]) for id_ in ids],
        }


class _Offsets:
    """Tracks each token's offset in characters. A character may take several tokens."""

    def __init__(self, start: int) -> None:
        self._next, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, token: bytes) -> int:
        start, self._next = self._next, self._next + len(self._decoder.decode(token))
        return start


def _token_name(raw: bytes) -> str:
    """As at OpenAI, a token that splits a character is written as its bytes."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _message_fields(update: Update) -> Object:
    fields: Object = {"content": update.text}
    if update.reasoning:
        fields["reasoning_content"] = update.reasoning
    if update.tool_calls:
        fields["tool_calls"] = list(map(_call, Update.join([update]).tool_calls))
    return fields


def _call(call: ToolCall) -> Object:
    if not call.name:
        return {"index": call.number, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    id_ = f"call_{uuid.uuid4().hex[:24]}"
    return {"index": call.number, "id": id_, "type": "function", "function": function}


def _meta(update: Update) -> Object:
    return {
        "diffusion_content": True,
        "diffusion_progress": update.progress,
        "passes": update.passes,
        "completion_tokens": update.completion_tokens,
        "unsettled": (update.canvas or [])[1:],
    }
