"""One call of a route, from its body to its reply or chunks. It knows nothing of HTTP."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

from remask.gateway.apis.openai_replies import ChatFormat, Format, TextFormat
from remask.gateway.apis.openai_requests import Body, ChatBody, Object, TextBody
from remask.gateway.routing.backends import Backend
from remask.gateway.routing.models import Catalogue
from remask.serving.tenants import tenant_input
from remask_client import Overloaded, Request, Update, wire
from remask_client.reply import FinishReason

_RETRY_SECONDS = 0.25
_LARGE_BODY = 2**16  # characters


class Route(NamedTuple):
    body: type[Body]
    task: str | None
    summary: str


ROUTES = {
    "/v1/chat/completions": Route(ChatBody, None, "Answer a chat"),
    "/v1/completions": Route(TextBody, None, "Continue a prompt, or fill in before a suffix"),
    "/v1/fim/completions": Route(TextBody, "fim", "Fill in between a prompt and a suffix"),
    "/v1/edit/completions": Route(ChatBody, "edit", "Rewrite the region at the cursor"),
    "/v1/apply/completions": Route(ChatBody, "apply", "Merge an update into a file"),
}


class Exchange:
    def __init__(
        self, route: Route, given: Any, catalogue: Catalogue, id_: str, api_key: bytes = b""
    ) -> None:
        self.body = body = route.body.model_validate(given)
        model, self._backend = catalogue.find(body.model)
        self._requests = body.requests(route.task, id_, api_key)
        self._is_large = len(self._requests) > 1 and len(json.dumps(given)) > _LARGE_BODY
        self._format: Format
        if isinstance(body, TextBody):
            self._format = TextFormat(body, model)
        else:
            whole = "edit.completion" if route.task == "edit" else "chat.completion"
            self._format = ChatFormat(body, model, whole)

    async def reply(self) -> Object:
        parts: list[list[Update]] = [[] for _ in self._requests]
        async with aclosing(self._updates(stream=False)) as updates:
            async for index, update in updates:
                parts[index].append(update)
        return self._format.whole([Update.join(each) for each in parts])

    async def chunks(self) -> AsyncGenerator[list[Object], None]:
        """Those that are ready together, as a list."""
        async with aclosing(self._updates(stream=True)) as updates:
            async for index, update in updates:
                if chunks := list(self._format.chunks(index, update)):
                    yield chunks
        yield list(self._format.last_chunks())

    async def _updates(self, stream: bool) -> AsyncGenerator[tuple[int, Update], None]:
        only_echoes = isinstance(self.body, TextBody) and self.body.only_echoes
        n = (self.body.n or 1) if self._is_large else 1
        async with aclosing(_together(self._backend, self._requests, stream, n)) as updates:
            async for index, update in updates:
                form = self._format
                if isinstance(form, TextFormat) and form.lacks_prompt(index):
                    form.prompts[index] = await self._prompt_text(index, update)
                update = self.body.with_warnings(update)
                yield index, without_answer(update) if only_echoes else update

    async def _prompt_text(self, index: int, first: Update) -> str:
        prompt = self._requests[index].prompt
        if isinstance(prompt, str):
            return prompt
        if first.prompt_ids:
            return b"".join(first.token_bytes[i] for i in first.prompt_ids).decode(errors="replace")
        own = tenant_input(self._requests[index].tenant)
        return (await self._backend.query(wire.detokenize_query(prompt) | own)).text


def without_answer(update: Update) -> Update:
    """For `max_tokens: 0`. The engine writes at least one token."""
    empty: Object = {"text": "", "token_ids": [], "logprobs": [], "top_logprobs": []}
    empty |= {"reasoning": "", "reasoning_tokens": 0, "tool_calls": []}
    reason: FinishReason | None = "length" if update.finish_reason else None
    return replace(update, **empty, completion_tokens=0, finish_reason=reason)


async def _together(
    backend: Backend, requests: list[Request], stream: bool, group: int
) -> AsyncGenerator[tuple[int, Update], None]:
    """The updates of all, as they come. One's failure ends the others.

    Of each `group` choices, the rest are sent once the first has an update. So a large request
    that the model refuses is sent and read only once.
    """
    arrivals: asyncio.Queue[tuple[int, Update | Exception]] = asyncio.Queue(1)
    refused: set[int] = set()
    tasks: dict[int, asyncio.Task[None]] = {}

    def start(index: int) -> None:
        tasks[index] = asyncio.create_task(follow(index, requests[index]))

    def is_first(index: int) -> bool:
        return group > 1 and index % group == 0

    async def follow(index: int, request: Request) -> None:
        try:
            async with aclosing(backend.call(request, stream or is_first(index))) as updates:
                async for update in updates:
                    await arrivals.put((index, update))
        except Exception as error:
            # Choices can fill the queue themselves. If one has got in, the others wait their turn.
            if isinstance(error, Overloaded) and len(refused | {index}) < len(tasks):
                refused.add(index)
                await asyncio.sleep(_RETRY_SECONDS)
                start(index)
            else:
                await arrivals.put((index, error))

    for index in range(0, len(requests), group):
        start(index)
    try:
        unfinished = len(requests)
        while unfinished:
            index, update = await arrivals.get()
            if isinstance(update, Exception):
                raise update
            if is_first(index) and index + 1 not in tasks:
                for other in range(index + 1, index + group):
                    start(other)
            unfinished -= update.finish_reason is not None
            yield index, update
    finally:
        for task in tasks.values():
            task.cancel()
