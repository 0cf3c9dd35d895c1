"""The clients: `generate` and `stream`, with the options of `Request`."""

import json
import os
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, closing, suppress
from typing import Any, ClassVar, Self
from urllib.parse import SplitResult, urlsplit

from remask_client import wire
from remask_client.errors import InvalidRequest, Unavailable
from remask_client.reply import Reply, Update
from remask_client.request import Request

DEFAULT_URL = "grpc://127.0.0.1:8001"
DEFAULT_TIMEOUT = 600.0

_SCHEMES = ("grpc", "grpcs", "http", "https")
_CUT_SHORT = "the server closed the stream before the answer ended"


class _BaseClient:
    _is_async: ClassVar[bool] = False

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        api_key: str | None = None,
    ) -> None:
        self._timeout, self._api_key = timeout, _checked_key(api_key)
        parts = _split(url)
        self._is_http = parts.scheme.startswith("http")
        # Import lazily: the server needs this package's types, but neither transport.
        if self._is_http:
            from remask_client.http_transport import AsyncHttpTransport, HttpTransport

            http = AsyncHttpTransport if self._is_async else HttpTransport
            self._transport: Any = http(url.rstrip("/"))
        else:
            from remask_client.grpc_transport import AsyncGrpcTransport, GrpcTransport

            grpc = AsyncGrpcTransport if self._is_async else GrpcTransport
            self._transport = grpc(parts.netloc, parts.scheme == "grpcs")

    def _encode(self, prompt: Any, options: dict[str, Any], stream: bool) -> dict[str, Any]:
        """HTTP always streams, since Triton notices that a client has gone only when it writes."""
        if options.get("timeout") is None:
            options = options | {"timeout": self._timeout}
        return wire.encode_request(Request.of(prompt=prompt, **options), stream or self._is_http)


class Client(_BaseClient):
    """A thread-safe client. `url` is grpc://, grpcs://, http:// or https://, with Triton's port.

    `timeout` is the deadline in seconds of each request that doesn't give its own. `api_key` is
    REMASK_API_KEY by default.
    """

    def generate(self, prompt: Any = None, **options: Any) -> Reply:
        return self._reply(self._encode(prompt, options, stream=False))

    def stream(self, prompt: Any = None, **options: Any) -> Generator[Update, None, None]:
        """The request is sent at the first read. Closing the generator cancels it."""
        yield from self._call(self._encode(prompt, options, stream=True))

    def tokenize(self, prompt: Any = None, **options: Any) -> list[int]:
        """The ids that the model would get for this request, even if they exceed the context."""
        return self._reply(wire.tokenize_query(Request.of(prompt=prompt, **options))).token_ids

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of these ids, special tokens included."""
        return self._reply(wire.detokenize_query(ids)).text

    def describe(self, timeout: float = 10) -> dict[str, Any]:
        """The model and its limits. The engine's loop answers, however full its queue."""
        return json.loads(self._reply(wire.PROBE | {"timeout": timeout}).text)

    def _reply(self, values: dict[str, Any]) -> Reply:
        return Reply.join(self._call({"timeout": self._timeout} | values))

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


class AsyncClient(_BaseClient):
    """`Client` for asyncio. Cancelling a task cancels its request."""

    _is_async = True

    async def generate(self, prompt: Any = None, **options: Any) -> Reply:
        return await self._reply(self._encode(prompt, options, stream=False))

    async def stream(self, prompt: Any = None, **options: Any) -> AsyncGenerator[Update, None]:
        async with aclosing(self.call(self._encode(prompt, options, stream=True))) as updates:
            async for update in updates:
                yield update

    async def tokenize(self, prompt: Any = None, **options: Any) -> list[int]:
        values = wire.tokenize_query(Request.of(prompt=prompt, **options))
        return (await self._reply(values)).token_ids

    async def detokenize(self, ids: Sequence[int]) -> str:
        return (await self._reply(wire.detokenize_query(ids))).text

    async def describe(self, timeout: float = 10) -> dict[str, Any]:
        return json.loads((await self._reply(wire.PROBE | {"timeout": timeout})).text)

    async def _reply(self, values: dict[str, Any]) -> Reply:
        return Reply.join([each async for each in self.call({"timeout": self._timeout} | values)])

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
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in _SCHEMES and parts.hostname and parts.port != 0:
            return parts
    raise InvalidRequest(f"{url} is not a URL like {DEFAULT_URL} or http://127.0.0.1:8000")


def _checked_key(given: str | None) -> str:
    key = (os.environ.get("REMASK_API_KEY", "") if given is None else given).strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidRequest("the API key has a character that a header can't carry: use ASCII")
    return key
