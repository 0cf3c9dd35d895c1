"""HTTP, through Triton's `/generate_stream`, on the two libraries under tritonclient.

tritonclient's own HTTP calls stop at `/infer`, which neither streams nor notices a disconnect.
"""

import json
import time
from collections.abc import AsyncGenerator, Generator
from typing import Any

import aiohttp
import urllib3

from remask_client import errors, wire

Values = dict[str, Any]

_PATH = f"/v2/models/{wire.STREAMING_MODEL}/generate_stream"
_TOO_SLOW = "the server didn't finish within the timeout"


class HttpTransport:
    def __init__(self, base_url: str) -> None:
        self._url = base_url + _PATH
        self._pool = urllib3.PoolManager(maxsize=32, retries=False)

    def call(
        self, values: Values, timeout: float, api_key: str = ""
    ) -> Generator[Values, None, None]:
        deadline = time.monotonic() + timeout
        try:
            response = self._pool.request(
                "POST",
                self._url,
                json=values,
                headers=wire.key_header(api_key),
                timeout=timeout,
                preload_content=False,
            )
            with response:
                if response.status != 200:
                    raise _refusal(response.status, response.data)
                events = _Events()
                for chunk in response.stream():
                    yield from events.feed(chunk)
                    if socket := getattr(response.connection, "sock", None):
                        socket.settimeout(max(deadline - time.monotonic(), 1e-3))
        except urllib3.exceptions.ReadTimeoutError:
            raise errors.DeadlineExceeded(_TOO_SLOW) from None
        except urllib3.exceptions.HTTPError as error:
            raise errors.Unavailable(f"can't reach {self._url}: {error}") from None

    def close(self) -> None:
        self._pool.clear()


class AsyncHttpTransport:
    def __init__(self, base_url: str) -> None:
        self._url = base_url + _PATH
        self._session: aiohttp.ClientSession | None = None  # made inside the caller's event loop
        self._responses: set[aiohttp.ClientResponse] = set()

    async def call(
        self, values: Values, timeout: float, api_key: str = ""
    ) -> AsyncGenerator[Values, None]:
        if self._session is None:
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        limit, headers = aiohttp.ClientTimeout(total=timeout), wire.key_header(api_key)
        try:
            async with (session := self._session).post(
                self._url, json=values, headers=headers, timeout=limit
            ) as response:
                if session is not self._session:  # `close` came between the headers and this
                    raise errors.Unavailable("the client was closed")
                if response.status != 200:
                    raise _refusal(response.status, await response.read())
                events = _Events()
                self._responses.add(response)
                try:
                    async for chunk in response.content.iter_any():
                        for event in events.feed(chunk):
                            yield event
                finally:
                    self._responses.discard(response)
        except errors.RemaskError:
            raise
        except TimeoutError:
            raise errors.DeadlineExceeded(_TOO_SLOW) from None
        except aiohttp.ClientError as error:
            raise errors.Unavailable(f"can't reach {self._url}: {error}") from None

    async def close(self) -> None:
        """Calls in flight end with `Unavailable`. A later call connects again."""
        for response in list(self._responses):
            response.close()
        session, self._session = self._session, None
        if session is not None:
            await session.close()


class _Events:
    """Parses server-sent events from chunks that can end anywhere."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, chunk: bytes) -> Generator[Values, None, None]:
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield _event(line.removeprefix(b"data:"))


def _event(data: bytes) -> Values:
    try:
        event = json.loads(data)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        text = data.decode(errors="replace").strip()
        raise errors.Unavailable(f"the stream has an event that isn't a JSON object: {text[:80]!r}")
    if "error" in event:
        raise errors.from_wire(str(event["error"]))
    return event


def _refusal(status: int, body: bytes) -> errors.RemaskError:
    text = body.decode(errors="replace").removeprefix("data:")
    try:
        return errors.from_wire(json.loads(text)["error"])
    except (ValueError, KeyError, TypeError):
        return errors.Unavailable(f"HTTP {status} from something that isn't Triton: {text[:80]!r}")
