"""The server's default options for requests, and its limit on an answer's length."""

import json
import random
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from remask.gateway.routing.backends import Backend, Wrapper
from remask_client import Request, Update

_OTHER_NAMES = {"repeat_penalty": "repetition_penalty"}


@dataclass(frozen=True)
class Defaults:
    sampling: Mapping[str, Any] = field(default_factory=dict)  # fields of a body
    max_new_tokens: int | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    seeds: random.Random | None = None  # for the requests that have none

    def fill(self, body: Any) -> Any:
        """Add default sampling options to a raw body. A `Request` can't tell which were unset."""
        if not self.sampling or not isinstance(body, dict):
            return body
        extra = body.get("extra_body")
        given = (extra | body if isinstance(extra, dict) else body).items()
        named = {_OTHER_NAMES.get(name, name) for name, value in given if value is not None}
        return body | {name: value for name, value in self.sampling.items() if name not in named}

    def apply(self, request: Request) -> Request:
        changes: dict[str, Any] = {}
        if (most := self.max_new_tokens) and (request.open_ended or request.max_tokens > most):
            changes |= {"max_tokens": most, "open_ended": False}
        if self.chat_template_kwargs and request.messages and not request.task:
            own = request.chat_template_kwargs or {}
            changes["chat_template_kwargs"] = self.variables(own, request.reasoning_effort)
        if self.seeds and request.seed is None:
            request = request.with_seed(self.seeds.getrandbits(64))
        return replace(request, **changes) if changes else request

    def variables(self, own: Mapping[str, Any], effort: str | None) -> dict[str, Any]:
        """Merge the template variables. A `reasoning_effort` overrides a default for thinking."""
        usual = dict(self.chat_template_kwargs)
        if effort:
            usual.pop("enable_thinking", None)
        return usual | dict(own)


class WithDefaults(Wrapper):
    def __init__(self, backend: Backend, defaults: Defaults) -> None:
        super().__init__(backend)
        self._defaults = defaults

    async def call(self, request: Request, stream: bool) -> AsyncGenerator[Update, None]:
        sent = self._defaults.apply(request)
        is_lowered = not request.open_ended and sent.max_tokens < request.max_tokens
        async with aclosing(self._backend.call(sent, stream)) as updates:
            async for update in updates:
                if is_lowered and update.finish_reason == "length":
                    note = f"max_tokens was lowered to the server's limit of {sent.max_tokens}"
                    update = update.with_warnings(note)
                yield update

    async def query(self, values: dict[str, Any]) -> Update:
        """Add the default template variables, so that a count matches the real prompt."""
        if self._defaults.chat_template_kwargs and "messages" in values:
            own = json.loads(values.get("chat_template_kwargs", "{}"))
            variables = self._defaults.variables(own, values.get("reasoning_effort"))
            values = values | {"chat_template_kwargs": json.dumps(variables)}
        return await self._backend.query(values)
