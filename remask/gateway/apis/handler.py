"""One call of a route: its input, its JSON or streamed reply, and the completions routes."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from remask.gateway.apis.fields import Object
from remask.gateway.apis.openai_replies import ChatFormat, Format, TextFormat
from remask.gateway.apis.openai_requests import Body, TextBody
from remask.gateway.apis.store import ResponseStore
from remask.gateway.errors import ApiError
from remask.gateway.routing.backends import Backend
from remask.gateway.routing.models import Catalogue
from remask.serving.access import tenant_of
from remask_client import Overloaded, Request, Update, wire
from remask_client.reply import FinishReason

_SILENCE_SECONDS = 15.0  # proxies and clients drop a stream that is silent for a minute or so

_RETRY_SECONDS = 0.25
_LARGE_BODY = 2**16  # characters


class Call(NamedTuple):
    given: Any  # the body
    id: str
    api_key: bytes
    catalogue: Catalogue
    store: ResponseStore
    reads_images: bool = False  # the body's model does. It is only looked up if there may be any

    async def query(self, backend: Backend, values: dict[str, Any]) -> Update:
        """Send one of `wire.QUERIES` as the caller's tenant, so that tenants take turns."""
        tenant = tenant_of(self.api_key)
        return await backend.query(values | ({"tenant": tenant} if tenant else {}))


def json_response(value: Any) -> Response:
    """Encode as ASCII, since an echoed value may hold half of a surrogate pair."""
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")


class EventStream(Response):
    """Server-sent events. Headers wait for the first event, so a refusal keeps its HTTP status."""

    def __init__(
        self,
        chunks: AsyncGenerator[list[Object], None],
        failure: Callable[[ApiError], Object],
        is_named: bool = False,
        heartbeat: Callable[[], list[Object]] = list,
    ) -> None:
        """With `is_named`, each event is named after its `type`, and no `[DONE]` follows.

        `heartbeat` gives the events that break a long silence. With none, a comment does.
        """
        self._chunks, self._failure, self._is_named = chunks, failure, is_named
        self._heartbeat, self._has_begun, self._written = heartbeat, False, time.monotonic()
        self.status_code, self.media_type, self.background = 200, "text/event-stream", None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        beating = asyncio.create_task(self._beat(send))
        try:
            async with aclosing(self._chunks) as chunks:
                async for events in chunks:
                    await self._write(send, "".join(map(self._spell, events)))
        except Exception as error:
            if not self._has_begun:
                raise
            await self._write(send, self._spell(self._failure(ApiError.of(error))))
        finally:
            beating.cancel()
        end = b"" if self._is_named else b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": end})

    async def _beat(self, send: Send) -> None:
        while True:
            if (left := self._written + _SILENCE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                events = "".join(map(self._spell, self._heartbeat()))
                await self._write(send, events or ": keep-alive\n\n")

    async def _write(self, send: Send, text: str) -> None:
        self._written = time.monotonic()
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    def _spell(self, event: Object) -> str:
        # In ASCII: clients that split lines at U+2028 or U+0085 would cut an event in two.
        name = f"event: {event['type']}\n" if self._is_named else ""
        return f"{name}data: {json.dumps(event)}\n\n"


async def complete(kind: type[Body], task: str | None, call: Call) -> Response:
    completion = _Completion(kind, task, call)
    if completion.body.stream:
        return EventStream(completion.chunks(), ApiError.body)
    return json_response(await completion.reply())


class _Completion:
    """One call of a completions route: an engine request for each choice, and their one reply."""

    def __init__(self, kind: type[Body], task: str | None, call: Call) -> None:
        self.body = body = kind.model_validate(call.given)
        body.parts.reads_images = call.reads_images
        model, self._backend = call.catalogue.find(body.model)
        self._call, self._requests = call, body.requests(task, call.id, call.api_key)
        self._is_large = len(self._requests) > 1 and len(json.dumps(call.given)) > _LARGE_BODY
        self._format: Format
        if isinstance(body, TextBody):
            self._format = TextFormat(body, model)
        else:
            whole = "edit.completion" if task == "edit" else "chat.completion"
            self._format = ChatFormat(body, model, whole)

    async def reply(self) -> Object:
        parts: list[list[Update]] = [[] for _ in self._requests]
        async with aclosing(self._updates(stream=False)) as updates:
            async for index, update in updates:
                parts[index].append(update)
        return self._format.whole([Update.join(each) for each in parts])

    async def chunks(self) -> AsyncGenerator[list[Object], None]:
        """Yield the stream's chunks in lists, one for each update."""
        async with aclosing(self._updates(stream=True)) as updates:
            async for index, update in updates:
                if chunks := list(self._format.chunks(index, update)):
                    yield chunks
        yield list(self._format.last_chunks())

    async def _updates(self, stream: bool) -> AsyncGenerator[tuple[int, Update], None]:
        only_echoes = isinstance(self.body, TextBody) and self.body.only_echoes
        n = (self.body.n or 1) if self._is_large else 1
        async with aclosing(_run_choices(self._backend, self._requests, stream, n)) as updates:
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
        return (await self._call.query(self._backend, wire.detokenize_query(prompt))).text


def without_answer(update: Update) -> Update:
    """Remove the answer for `max_tokens: 0`, since the engine writes at least one token."""
    empty: Object = {"text": "", "token_ids": [], "logprobs": [], "top_logprobs": []}
    empty |= {"reasoning": "", "reasoning_tokens": 0, "tool_calls": []}
    reason: FinishReason | None = "length" if update.finish_reason else None
    return replace(update, **empty, completion_tokens=0, finish_reason=reason)


async def _run_choices(
    backend: Backend, requests: list[Request], stream: bool, group: int
) -> AsyncGenerator[tuple[int, Update], None]:
    """Run all requests at once, and yield their updates. If one fails, the others are cancelled.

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
