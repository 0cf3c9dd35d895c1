"""What every request goes through: its id, its key, the body's limit, and a watch for hang-ups."""

import asyncio
import hmac
import time
import uuid
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from remask.gateway.errors import ApiError
from remask.gateway.records import HUNG_UP, record
from remask_client.values import REQUEST_ID


def bearer_key(headers: Headers) -> bytes:
    """The API key that the client sent, which is empty if it sent none."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


class Guard:
    def __init__(self, app: ASGIApp, keys: Sequence[str], most_bytes: int) -> None:
        self._app, self._keys, self._most_bytes = app, [key.encode() for key in keys], most_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, began, status = Headers(scope=scope), time.monotonic(), HUNG_UP
        given = headers.get("x-request-id", "")
        scope["request_id"] = id_ = given if REQUEST_ID.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", id_.encode())]
            await send(message)

        try:
            if scope["path"].startswith("/v1"):
                self._check_key(headers)
            if (body := await self._read(headers, receive)) is not None:
                await self._run_until_hang_up(scope, body, receive, send_with_id)
        except Exception as error:
            await ApiError.of(error).response()(scope, receive, send_with_id)
        finally:
            record(id_, scope["path"], status, time.monotonic() - began)

    def _check_key(self, headers: Headers) -> None:
        given = bearer_key(headers)
        if self._keys and not any([hmac.compare_digest(given, key) for key in self._keys]):  # noqa: C419
            problem = "the API key is wrong" if given else "send a key: Authorization: Bearer KEY"
            raise ApiError(401, problem, "invalid_api_key")

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client has gone."""
        body, announced = bytearray(), int(headers.get("content-length", 0))
        while max(len(body), announced) <= self._most_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message["body"]
            if not message.get("more_body") and len(body) <= self._most_bytes:
                return bytes(body)
        message_ = f"the body has more than {self._most_bytes} bytes (see --max-body-mb)"
        raise ApiError(413, message_, "request_too_large")

    async def _run_until_hang_up(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        """A hang-up cancels the work, whether it is queued, silent or streaming."""
        replay: asyncio.Queue[Message] = asyncio.Queue()
        replay.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, replay.get, send))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            work.cancel()
        if work.done():
            work.result()
