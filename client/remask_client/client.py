"""The clients: `generate` and `stream`, with the options of `Request`."""

import json
import os
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, closing
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import SplitResult, urlsplit

from remask_client import wire
from remask_client.errors import InvalidRequest, Unavailable
from remask_client.reply import Reply, Update
from remask_client.request import Request

# The transports are imported on use: the server needs this package's types, but neither of them.
if TYPE_CHECKING:
    from remask_client.grpc_transport import AsyncGrpcTransport, GrpcTransport
    from remask_client.http_transport import AsyncHttpTransport, HttpTransport

DEFAULT_URL = "grpc://127.0.0.1:8001"
DEFAULT_TIMEOUT = 600.0

_CUT_SHORT = "the server closed the stream before the answer ended"


class Client:
    """Thread-safe. `url` is grpc://, grpcs://, http:// or https://, with Triton's port.

    `timeout` is the deadline in seconds of each request that doesn't give its own. `api_key` is
    REMASK_API_KEY by default.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
    ) -> None:
        self._timeout, self._api_key = timeout, _checked_key(api_key)
        self._transport: GrpcTransport | HttpTransport
        parts = _split(url)
        self._must_stream = _misses_disconnects(parts)
        if parts.scheme.startswith("grpc"):
            from remask_client import grpc_transport

            self._transport = grpc_transport.GrpcTransport(parts.netloc, parts.scheme == "grpcs")
        else:
            from remask_client import http_transport

            self._transport = http_transport.HttpTransport(url.rstrip("/"))

    def generate(self, prompt: Any = None, **options: Any) -> Reply:
        return Reply.join(self._call(_encode(prompt, options, self._timeout, self._must_stream)))

    def stream(self, prompt: Any = None, **options: Any) -> Generator[Update, None, None]:
        """The request is sent at the first read. Closing the generator cancels it."""
        yield from self._call(_encode(prompt, options, self._timeout, stream=True))

    def tokenize(self, prompt: Any = None, **options: Any) -> list[int]:
        """The ids that the model would get for this request, also if they exceed the context."""
        values = wire.tokenize_query(Request.of(prompt=prompt, **options))
        return Reply.join(self._call({"timeout": self._timeout} | values)).token_ids

    def detokenize(self, ids: Sequence[int]) -> str:
        """With special tokens spelled out."""
        return Reply.join(self._call({"timeout": self._timeout} | wire.detokenize_query(ids))).text

    def describe(self, timeout: float = 10) -> dict[str, Any]:
        """The model and its limits. The loop itself answers, however full its queue."""
        return json.loads(Reply.join(self._call(wire.PROBE | {"timeout": timeout})).text)

    def close(self) -> None:
        self._transport.close()

    def _call(self, values: dict[str, Any]) -> Generator[Update, None, None]:
        finished = False
        with closing(self._transport.call(values, values["timeout"], self._api_key)) as responses:
            for update in map(wire.decode_update, responses):
                finished = update.finish_reason is not None
                yield update
        if not finished:
            raise Unavailable(_CUT_SHORT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Cancelling a task cancels its request."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
    ) -> None:
        self._timeout, self._api_key = timeout, _checked_key(api_key)
        self._transport: AsyncGrpcTransport | AsyncHttpTransport
        parts = _split(url)
        self._must_stream = _misses_disconnects(parts)
        if parts.scheme.startswith("grpc"):
            from remask_client import grpc_transport

            secure = parts.scheme == "grpcs"
            self._transport = grpc_transport.AsyncGrpcTransport(parts.netloc, secure)
        else:
            from remask_client import http_transport

            self._transport = http_transport.AsyncHttpTransport(url.rstrip("/"))

    async def generate(self, prompt: Any = None, **options: Any) -> Reply:
        values = _encode(prompt, options, self._timeout, self._must_stream)
        return Reply.join([update async for update in self.call(values)])

    async def stream(self, prompt: Any = None, **options: Any) -> AsyncGenerator[Update, None]:
        async with aclosing(self.call(_encode(prompt, options, self._timeout, True))) as updates:
            async for update in updates:
                yield update

    async def tokenize(self, prompt: Any = None, **options: Any) -> list[int]:
        values = wire.tokenize_query(Request.of(prompt=prompt, **options))
        (update,) = [each async for each in self.call({"timeout": self._timeout} | values)]
        return update.token_ids

    async def detokenize(self, ids: Sequence[int]) -> str:
        values = wire.detokenize_query(ids)
        (update,) = [each async for each in self.call({"timeout": self._timeout} | values)]
        return update.text

    async def describe(self, timeout: float = 10) -> dict[str, Any]:
        updates = [update async for update in self.call(wire.PROBE | {"timeout": timeout})]
        return json.loads(updates[0].text)

    async def call(self, values: dict[str, Any], api_key: str = "") -> AsyncGenerator[Update, None]:
        """Send a request that `wire` has encoded, with its `timeout`, and maybe another key."""
        finished, key = False, api_key or self._api_key
        async with aclosing(self._transport.call(values, values["timeout"], key)) as responses:
            async for response in responses:
                update = wire.decode_update(response)
                finished = update.finish_reason is not None
                yield update
        if not finished:
            raise Unavailable(_CUT_SHORT)

    async def close(self) -> None:
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _split(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if (
            parts.scheme in ("grpc", "grpcs", "http", "https")
            and parts.hostname
            and parts.port != 0
        ):
            return parts
    except ValueError:
        pass
    raise InvalidRequest(f"{url} is not a URL like {DEFAULT_URL} or http://127.0.0.1:8000")


def _checked_key(given: str | None) -> str:
    key = (os.environ.get("REMASK_API_KEY", "") if given is None else given).strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidRequest("the API key has a character that a header can't carry: use ASCII")
    return key


def _misses_disconnects(parts: SplitResult) -> bool:
    """Triton notices that an HTTP client has gone only while writing to it."""
    return parts.scheme.startswith("http")


def _encode(prompt: Any, options: dict[str, Any], timeout: float, stream: bool) -> dict[str, Any]:
    if options.get("timeout") is None:
        options = options | {"timeout": timeout}
    return wire.encode_request(Request.of(prompt=prompt, **options), stream)
