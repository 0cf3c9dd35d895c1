"""Calls the gateway's routes for `batch` and `eval`: in this process, or over HTTP."""

import json
import os
from typing import Any

import aiohttp

from remask.gateway.apis.fields import Object
from remask.gateway.apis.handler import Call
from remask.gateway.apis.store import ResponseStore
from remask.gateway.endpoints import ENDPOINTS
from remask.gateway.errors import ApiError
from remask.gateway.routing.models import Catalogue
from remask_client import InvalidRequest, Unavailable

_TIMEOUT = aiohttp.ClientTimeout(total=3600, sock_connect=10)


class DirectCaller:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue

    async def post(self, route: str, body: Object, id_: str) -> tuple[int, Any]:
        try:
            await self._catalogue.learn_of(body)
            call = Call(body, id_, b"", self._catalogue, ResponseStore(0))
            return 200, json.loads(bytes((await ENDPOINTS[route].answer(call)).body))
        except Exception as error:
            refusal = ApiError.of(error)
            return refusal.status, refusal.body()

    async def close(self) -> None:
        await self._catalogue.close()


class HttpCaller:
    """Calls any server that has OpenAI's routes."""

    def __init__(self, url: str, key: str | None, model: str | None = None) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidRequest("--url is an OpenAI base URL, such as http://127.0.0.1:8080/v1")
        url = url.rstrip("/")
        self.url, self.model = url if url.count("/") > 2 else f"{url}/v1", model
        key = key or os.environ.get("REMASK_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._session: aiohttp.ClientSession | None = None

    async def models(self) -> list[Object]:
        """It closes its connection, so it may run in an event loop of its own."""
        try:
            status, listed = await self._call("GET", "/models")
        finally:
            await self.close()
        entries = listed.get("data") if isinstance(listed, dict) else None
        if status in (401, 403):
            raise InvalidRequest(f"{self.url} wants a valid key: give --api-key or REMASK_API_KEY")
        if not (entries and isinstance(entries, list) and all("id" in each for each in entries)):
            raise Unavailable(f"{self.url} lists no model: {message_of(listed)}")
        return entries

    async def post(self, route: str, body: Object, id_: str) -> tuple[int, Any]:
        return await self._call(
            "POST", route.removeprefix("/v1"), {"model": self.model} | body, id_
        )

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def _call(
        self, method: str, route: str, body: Object | None = None, id_: str = ""
    ) -> tuple[int, Any]:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers=self._headers, timeout=_TIMEOUT
        )
        url, headers = self.url + route, {"x-request-id": id_} if id_ else {}
        try:
            async with self._session.request(method, url, json=body, headers=headers) as response:
                text = await response.text(errors="replace")
        except aiohttp.ServerDisconnectedError:
            return 503, "the server hung up"
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"can't reach {self.url}: {error}") from None
        try:
            return response.status, json.loads(text)
        except ValueError:
            return response.status, text


# Each `post` takes a path such as /v1/completions, and returns the status and the reply.
Caller = DirectCaller | HttpCaller


def message_of(reply: Any) -> str:
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    return str(error.get("message", error) if isinstance(error, dict) else error)[:300]
