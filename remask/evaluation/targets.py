"""Who is evaluated: an engine in this process, or any server with OpenAI's routes."""

import asyncio
import json
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import aiohttp

from remask.api import Engine
from remask.evaluation.problems import Body
from remask.gateway.backends import LocalBackend
from remask.gateway.catalogue import Catalogue
from remask.gateway.errors import ApiError
from remask.gateway.exchange import ROUTES, Exchange
from remask_client import InvalidRequest, Unavailable

_RETRIED = (429, 500, 502, 503, 504)
_OWN_FAULT = (400, 413, 422, 500, 504)
_PAUSES = (1, 2, 4, 8, 16)
_TIMEOUT = aiohttp.ClientTimeout(total=3600, sock_connect=10)


class Answer(NamedTuple):
    text: str
    seconds: float
    prompt_tokens: int
    tokens: int
    passes: int  # 0 if the server doesn't say


class Target(ABC):
    name: str
    identity: str  # answers are reused for as long as this stays the same

    async def ask(self, route: str, body: Body) -> Answer:
        """`InvalidRequest` is this request's fault alone, and `Unavailable` everyone's."""
        clock = asyncio.get_running_loop().time
        for pause in (*_PAUSES, 0):
            began = clock()
            status, reply = await self._post(route, body)
            if status not in _RETRIED or (status in _OWN_FAULT and pause != _PAUSES[0]):
                break
            await asyncio.sleep(pause)
        if status != 200:
            kind = InvalidRequest if status in _OWN_FAULT else Unavailable
            raise kind(f"status {status}: {_message(reply)}")
        try:
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            counts = (usage.get(k) or 0 for k in ("prompt_tokens", "completion_tokens", "passes"))
            return Answer(text or "", clock() - began, *counts)
        except (LookupError, TypeError, AttributeError):
            raise Unavailable(f"the reply is not in OpenAI's form: {_message(reply)}") from None

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _post(self, route: str, body: Body) -> tuple[int, Any]: ...


class Local(Target):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def open(self) -> None:
        facts = self._engine.describe()
        self.name = facts["model"]
        self.identity = repr([self._engine.bundle.recipe, facts["runtime"], self._engine.limits])
        self._catalogue = Catalogue({self.name: LocalBackend(self._engine)})

    async def close(self) -> None:
        await self._catalogue.close()

    async def _post(self, route: str, body: Body) -> tuple[int, Any]:
        try:
            return 200, await Exchange(ROUTES[f"/v1{route}"], body, self._catalogue, "eval").reply()
        except Exception as error:
            refusal = ApiError.of(error)
            return refusal.status, refusal.body()


class Remote(Target):
    def __init__(self, url: str, model: str | None, key: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise InvalidRequest("--url is an OpenAI base URL, such as http://127.0.0.1:8080/v1")
        url = url.rstrip("/")
        self._url, self.name = url if url.count("/") > 2 else f"{url}/v1", model or ""
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    async def open(self) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(
            connector=connector, headers=self._headers, timeout=_TIMEOUT
        )
        if not self.name:
            _, listed = await self._call("GET", "/models")
            try:
                self.name = listed["data"][0]["id"]
            except (LookupError, TypeError):
                raise Unavailable(f"{self._url} lists no model: {_message(listed)}") from None
        self.identity = f"{self._url} {self.name}"

    async def close(self) -> None:
        await self._session.close()

    async def _post(self, route: str, body: Body) -> tuple[int, Any]:
        return await self._call("POST", route, {"model": self.name, **body})

    async def _call(self, method: str, route: str, body: Body | None = None) -> tuple[int, Any]:
        try:
            async with self._session.request(method, self._url + route, json=body) as response:
                text = await response.text(errors="replace")
        except aiohttp.ServerDisconnectedError:
            return 503, "the server hung up"
        except (aiohttp.ClientError, TimeoutError) as error:
            raise Unavailable(f"can't reach {self._url}: {error}") from None
        try:
            return response.status, json.loads(text)
        except ValueError:
            return response.status, text


def _message(reply: Any) -> str:
    error = reply.get("error", reply) if isinstance(reply, dict) else reply
    return str(error.get("message", error) if isinstance(error, dict) else error)[:300]
