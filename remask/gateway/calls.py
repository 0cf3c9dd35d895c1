"""What a route is given, and what it gives back: one JSON value, or a stream of events."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from remask.gateway.bodies import Object
from remask.gateway.catalogue import Catalogue
from remask.gateway.errors import ApiError
from remask.gateway.store import ResponseStore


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
    """Nothing is sent until the first chunk is there, so that a refusal still has its status."""

    def __init__(
        self,
        chunks: AsyncGenerator[list[Object], None],
        failure: Callable[[ApiError], Object],
        is_named: bool = False,
    ) -> None:
        """With `is_named`, each event is named after its `type`, and no `[DONE]` follows."""
        self._chunks, self._failure, self._is_named = chunks, failure, is_named
        self.status_code, self.media_type, self.background = 200, "text/event-stream", None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: list[Object]) -> None:
            body = "".join(map(self._spell, events)).encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await write(first)
            try:
                async for events in chunks:
                    await write(events)
            except Exception as error:
                await write([self._failure(ApiError.of(error))])
        end = b"" if self._is_named else b"data: [DONE]\n\n"
        await send({"type": "http.response.body", "body": end})

    def _spell(self, event: Object) -> str:
        # In ASCII: clients that split lines at U+2028 or U+0085 would cut an event in two.
        name = f"event: {event['type']}\n" if self._is_named else ""
        return f"{name}data: {json.dumps(event)}\n\n"
