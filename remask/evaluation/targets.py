"""What is evaluated: an engine in this process, or any server with OpenAI's routes."""

import asyncio
from typing import NamedTuple

from remask.api import Engine
from remask.evaluation.problems import Body
from remask.gateway.callers import Caller, DirectCaller, HttpCaller, message_of
from remask.gateway.routing.backends import LocalBackend
from remask.gateway.routing.models import Catalogue
from remask_client import InvalidRequest, Unavailable

_RETRIED = (429, 500, 502, 503, 504)
_OWN_FAULT = (400, 413, 422, 500, 504)  # blamed on the request, so retried at most once
_PAUSES = (1, 2, 4, 8, 16)


class Answer(NamedTuple):
    text: str
    seconds: float
    prompt_tokens: int
    tokens: int
    passes: int  # 0 if the server doesn't say


class Target(NamedTuple):
    caller: Caller
    name: str
    identity: str  # saved answers are reused for as long as this stays the same

    async def ask(self, route: str, body: Body) -> Answer:
        """Raises `InvalidRequest` if only this request failed, and `Unavailable` if all would."""
        clock = asyncio.get_running_loop().time
        for pause in (*_PAUSES, 0):
            began = clock()
            status, reply = await self.caller.post(f"/v1{route}", body, "eval")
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


def local_target(engine: Engine) -> Target:
    facts = engine.describe()
    caller = DirectCaller(Catalogue({facts["model"]: LocalBackend(engine)}))
    return Target(
        caller, facts["model"], repr([engine.bundle.recipe, facts["runtime"], engine.limits])
    )


async def remote_target(http: HttpCaller) -> Target:
    """Of the caller's model, or else of the first that the server lists."""
    try:
        http.model = name = http.model or (await http.models())[0]["id"]
    finally:
        await http.close()
    return Target(http, name, f"{http.url} {name}")
