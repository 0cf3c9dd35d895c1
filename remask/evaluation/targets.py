"""Who is evaluated: an engine in this process, or any server with OpenAI's routes."""

import asyncio
from abc import ABC, abstractmethod
from typing import NamedTuple

from remask.api import Engine
from remask.evaluation.problems import Body
from remask.gateway.callers import Caller, DirectCaller, HttpCaller, message_of
from remask.gateway.routing.backends import LocalBackend
from remask.gateway.routing.models import Catalogue
from remask_client import InvalidRequest, Unavailable

_RETRIED = (429, 500, 502, 503, 504)
_OWN_FAULT = (400, 413, 422, 500, 504)
_PAUSES = (1, 2, 4, 8, 16)


class Answer(NamedTuple):
    text: str
    seconds: float
    prompt_tokens: int
    tokens: int
    passes: int  # 0 if the server doesn't say


class Target(ABC):
    name: str
    identity: str  # answers are reused for as long as this stays the same
    _caller: Caller

    async def ask(self, route: str, body: Body) -> Answer:
        """`InvalidRequest` is this request's fault alone, and `Unavailable` everyone's."""
        clock = asyncio.get_running_loop().time
        for pause in (*_PAUSES, 0):
            began = clock()
            status, reply = await self._caller.post(f"/v1{route}", body, "eval")
            if status not in _RETRIED or (status in _OWN_FAULT and pause != _PAUSES[0]):
                break
            await asyncio.sleep(pause)
        if status != 200:
            kind = InvalidRequest if status in _OWN_FAULT else Unavailable
            raise kind(f"status {status}: {message_of(reply)}")
        try:
            choice, usage = reply["choices"][0], reply.get("usage") or {}
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            counts = (usage.get(k) or 0 for k in ("prompt_tokens", "completion_tokens", "passes"))
            return Answer(text or "", clock() - began, *counts)
        except (LookupError, TypeError, AttributeError):
            raise Unavailable(f"the reply is not in OpenAI's form: {message_of(reply)}") from None

    @abstractmethod
    async def open(self) -> None: ...

    async def close(self) -> None:
        await self._caller.close()


class Local(Target):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def open(self) -> None:
        facts = self._engine.describe()
        self.name = facts["model"]
        self.identity = repr([self._engine.bundle.recipe, facts["runtime"], self._engine.limits])
        self._caller = DirectCaller(Catalogue({self.name: LocalBackend(self._engine)}))


class Remote(Target):
    def __init__(self, url: str, model: str | None, key: str | None) -> None:
        self._caller = self._http = HttpCaller(url, key, model)

    async def open(self) -> None:
        http = self._http
        self.name = http.model = http.model or (await http.models())[0]["id"]
        self.identity = f"{http.url} {self.name}"
