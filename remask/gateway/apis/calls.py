"""What a route is given, and what it gives back: one JSON value, or a stream of events."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from remask.gateway.apis.openai_requests import Object
from remask.gateway.apis.store import ResponseStore
from remask.gateway.errors import ApiError
from remask.gateway.routing.models import Catalogue

_SILENCE_SECONDS = 15.0  # proxies and clients drop a stream that is silent for a minute or so


class Call(NamedTuple):
    given: Any  # the body
    id: str
    api_key: bytes
    catalogue: Catalogue
    store: ResponseStore


def json_response(value: Any) -> Response:
    """In ASCII, since a value that is echoed may hold half of a surrogate pair."""
    return Response(json.dumps(value, separators=(",", ":")), media_type="application/json")


class EventStream(Response):
    """The headers wait for the first chunk or heartbeat, so that a refusal still has its status."""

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
