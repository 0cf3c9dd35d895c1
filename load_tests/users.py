"""A Locust user for each way into the server."""

import json
import math
import random
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar

import gevent
import urllib3
from locust import User, task
from locust.env import Environment

from load_tests import mixes, objective
from remask_client import Client, InternalError, Overloaded, RemaskError, Reply, Unavailable, Update

_TIMEOUT = 300
_RETRY_SECONDS = 1


class GatewayClient:
    """Calls the gateway, with the same `stream` method as `remask_client.Client`."""

    def __init__(self, url: str, key: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._pool = urllib3.PoolManager(retries=False, headers=headers)

    def stream(self, timeout: float, **options: Any) -> Generator[Update, None, None]:
        route = "fim" if options.pop("task", None) else "chat"
        if schema := options.pop("json_schema", None):
            options["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        body = options | {"stream": True, "stream_options": {"include_usage": True}}
        url = f"{self._url}/v1/{route}/completions"
        try:
            with self._pool.request(
                "POST", url, json=body, timeout=timeout, preload_content=False
            ) as response:
                if response.status != 200:
                    kind = Overloaded if response.status == 429 else InternalError
                    raise kind(f"HTTP {response.status}: {response.data[:200]!r}")
                yield from _updates(response)
        except urllib3.exceptions.HTTPError as error:
            raise Unavailable(f"can't reach {url}: {type(error).__name__}") from None

    def close(self) -> None:
        self._pool.clear()


def _updates(response: urllib3.BaseHTTPResponse) -> Generator[Update, None, None]:
    reason = None
    for line in response:
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            raise InternalError(chunk["error"]["message"])
        for choice in chunk["choices"]:
            reason = choice["finish_reason"]
            yield Update(choice["text"] if "text" in choice else choice["delta"].get("content", ""))
        if usage := chunk.get("usage"):
            yield Update(finish_reason=reason, completion_tokens=usage["completion_tokens"])


@dataclass(eq=False)
class _Pending:
    began: float
    first_token: float | None = None  # seconds


class RemaskUser(User):
    abstract = True
    via: ClassVar[str]
    references: ClassVar[dict[str, str]] = {}  # the idle server's answers to the canaries
    pending: ClassVar[set[_Pending]] = set()  # all users' requests in flight

    @classmethod
    def note_unfinished(cls, environment: Environment) -> None:
        """A wait that is already over the objective counts, though the first token never came."""
        stats, options = environment.stats, environment.parsed_options
        slowest = getattr(options, "first_token_ms", None) or math.inf
        for each in cls.pending:
            waited = 1000 * (time.perf_counter() - each.began)
            stats.get(*objective.UNFINISHED).log(round(waited), 0)
            if each.first_token is not None or waited > slowest:
                first = waited if each.first_token is None else 1000 * each.first_token
                stats.get(*objective.FIRST_TOKEN).log(round(first), 0)

    @classmethod
    def connect(cls, options: Any) -> Client | GatewayClient:
        return Client(getattr(options, f"{cls.via}_url"), api_key=options.api_key)

    def on_start(self) -> None:
        self._options: Any = self.environment.parsed_options
        self._client, self._chance = self.connect(self._options), random.Random()

    def on_stop(self) -> None:
        self._client.close()

    @task
    def ask(self) -> None:
        options, chance = self._options, self._chance
        asks = list(chance.choice(mixes.MIXES[options.mix])(chance, options.max_tokens))
        if self.references and chance.random() < 0.2:
            asks = [mixes.canary(chance.choice(mixes.CANARIES))]
        for ask in asks:
            self.pending.add(request := _Pending(time.perf_counter()))
            self._send(ask, request)
            self.pending.discard(request)  # one that the run's end interrupts stays
        time.sleep(chance.uniform(0, 2 * options.think))

    def _send(self, ask: mixes.Ask, request: _Pending) -> None:
        began, failure, reply, first = request.began, None, None, 0.0
        try:
            stream = self._client.stream(timeout=_TIMEOUT, **ask.options)
            with gevent.Timeout(ask.abandon_after, False), closing(stream):
                updates = [next(stream)]
                first = request.first_token = time.perf_counter() - began
                reply = self._checked(ask, Reply.join([*updates, *stream]))
        except Overloaded:
            self._note(objective.REFUSED, 1000 * (time.perf_counter() - began))
            self.pending.discard(request)
            time.sleep(_RETRY_SECONDS)
            return
        except (RemaskError, ValueError, StopIteration) as error:
            failure = error
        seconds = time.perf_counter() - began
        if reply:
            self._note(objective.FIRST_TOKEN, 1000 * first)
            self._note(objective.RATE, reply.completion_tokens / seconds, reply.completion_tokens)
        elif not failure:
            self._note(objective.ABANDONED, 1000 * seconds)
            return
        self.environment.events.request.fire(
            request_type=self.via,
            name=ask.kind,
            response_time=1000 * seconds,
            response_length=reply.completion_tokens if reply else 0,
            exception=failure,
        )

    def _checked(self, ask: mixes.Ask, reply: Reply) -> Reply:
        if not reply.finish_reason:
            raise InternalError("the stream ended before the answer did")
        is_json = ask.kind == "json" and reply.finish_reason == "stop"
        if is_json and list(json.loads(reply.text)) != mixes.SCHEMA["required"]:
            raise InternalError("the JSON has the wrong keys")
        if ask.kind == "canary" and reply.text != self.references[str(ask.options)]:
            raise InternalError("the answer differs from the idle server's")
        return reply

    def _note(self, row: tuple[str, str], value: float, size: int = 0) -> None:
        self.environment.stats.get(*row).log(value, size)


class GatewayUser(RemaskUser):
    via = "gateway"

    @classmethod
    def connect(cls, options: Any) -> GatewayClient:
        return GatewayClient(options.host or "http://127.0.0.1:8080", options.api_key)


class GrpcUser(RemaskUser):
    via = "grpc"


class TritonHttpUser(RemaskUser):
    via = "http"
