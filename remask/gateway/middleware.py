"""What every request goes through: its id, its key, the body's limit, and a watch for hang-ups."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence

from starlette.datastructures import Headers
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from remask.gateway.endpoints import ENDPOINTS
from remask.gateway.errors import ApiError
from remask.gateway.metrics import HUNG_UP, record
from remask.serving.access import Sites, check_key
from remask_client.values import REQUEST_ID

_SILENCE_SECONDS = 60  # the longest pause in a body
_LEAST_BYTES_A_SECOND = 1024  # the slowest rate for a long upload

# Every other path asks for a key. `/metrics` checks its own.
_PUBLIC = {"/", "/health", "/health/live", "/ping", "/version", "/openapi.json", "/metrics"}
_UNDER_V1 = {"models", *(path.split("/")[2] for path in ENDPOINTS if path.startswith("/v1/"))}


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        keys: Sequence[str],
        most_bytes: Callable[[int], Awaitable[int]],
        sites: Sites,
        root_path: str,
    ) -> None:
        self._app, self._keys, self._most_bytes = app, keys, most_bytes
        self._sites, self._root_path = sites, root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if scope["path"] == self._root_path:  # the playground's links are relative
            return await RedirectResponse(f"{self._root_path}/")(scope, receive, send)
        scope["path"] = canonical(scope["path"], self._root_path)
        headers, began, status = Headers(scope=scope), time.monotonic(), HUNG_UP
        given = headers.get("x-request-id", "")
        scope["request_id"] = id_ = given if REQUEST_ID.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name, id_.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            if refusal := self._sites.refusal(headers, scope["server"][0]):
                raise ApiError(403, refusal, "forbidden_site")
            if scope["path"] not in _PUBLIC and not scope["path"].startswith("/playground/"):
                scope["api_key"] = check_key(self._keys, headers).encode("latin-1")
            if (body := await self._read(headers, receive)) is not None:
                await self._run_until_hang_up(scope, body, receive, send_with_id)
        except Exception as error:
            await ApiError.of(error).response(scope)(scope, receive, send_with_id)
        finally:
            record(id_, scope["path"], status, time.monotonic() - began)

    async def _read(self, headers: Headers, receive: Receive) -> bytes | None:
        """Read the body within the size and time limits. Return None if the client has gone."""
        body, announced = bytearray(), int(headers.get("content-length", 0))
        began = time.monotonic()
        most = await self._most_bytes(announced)
        while max(len(body), announced) <= most:
            behind = max(time.monotonic() - began - len(body) / _LEAST_BYTES_A_SECOND, 0)
            try:
                message = await asyncio.wait_for(receive(), _SILENCE_SECONDS - behind)
            except TimeoutError:
                silent = f"the body stopped arriving for {_SILENCE_SECONDS} s, or came too slowly"
                raise ApiError(408, silent, "request_timeout") from None
            if message["type"] == "http.disconnect":
                return None
            body += message["body"]
            most = await self._most_bytes(len(body)) if len(body) > most else most
            if not message.get("more_body") and len(body) <= most:
                return bytes(body)
        message_ = f"the body has more than {most} bytes (see --max-body-mb)"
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


def canonical(path: str, root_path: str) -> str:
    """The route's path: remove `root_path` unless a proxy has, and add a missing `/v1`."""
    if path.startswith(f"{root_path}/"):
        path = path.removeprefix(root_path)
    if path == "/v1/health":  # as in llama-server
        return "/health"
    return f"/v1{path}" if path.removeprefix("/").partition("/")[0] in _UNDER_V1 else path
