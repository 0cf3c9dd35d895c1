"""The backends that answer the gateway's requests: Triton over gRPC, or an in-process engine."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from types import SimpleNamespace
from typing import Any, Protocol
from weakref import WeakSet

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from remask.api import Engine
from remask.engine.mailbox import Mailbox
from remask.gateway.routing.replicas import Replica, Replicas, prefix_keys
from remask.serving.access import proof_of_all, tenant_of
from remask.serving.metrics import Family, Metrics
from remask.serving.pools import Pools
from remask.serving.queries import answer_query
from remask.serving.settings import STOPPED
from remask_client import Cancelled, Overloaded, RemaskError, Request, Unavailable, Update, wire

_TIMEOUT = 3600.0  # a client that hangs up sooner cancels its request
_PROBE_TIMEOUT = 20.0
_SCRAPE_TIMEOUT = 3.0
_TRIES = 4

_KINDS: dict[str, Any] = {"COUNTER": Counter, "GAUGE": Gauge, "HISTOGRAM": Histogram}


class Backend(Protocol):
    def call(self, request: Request, stream: bool) -> AsyncGenerator[Update, None]:
        """Closing the generator cancels the work. Without `stream`, updates may come as one."""

    async def describe(self) -> dict[str, Any]:
        """The model and its limits. The engine's loop answers, so this is also a health check."""

    async def query(self, values: dict[str, Any]) -> Update:
        """Ask the tokenizer one of `wire.QUERIES`."""

    async def metrics(self) -> dict[str, str | None]:
        """Each replica's page in Prometheus's format, or None if it doesn't answer."""

    async def close(self) -> None:
        """Calls in flight end with `Unavailable`."""


class Wrapper:
    """A backend that passes its calls on to another. A subclass changes some of them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


class TritonBackend:
    def __init__(self, *urls: str, drops_silent: bool = False, keys: Sequence[str] = ()) -> None:
        """With `drops_silent`, replicas are probed, and one that stops answering is dropped.

        Each call sends its tenant's key from `keys`. A call without a tenant sends the first.
        """
        self._replicas = Replicas(urls, drops_silent, keys[0] if keys else None)
        self._keys = {tenant_of(key.encode()): key for key in keys}
        self._metrics_query = {"query": "metrics", "text_input": proof_of_all(keys)}

    def call(self, request: Request, stream: bool) -> AsyncGenerator[Update, None]:
        return self._send({"timeout": _TIMEOUT} | wire.encode_request(request, stream), request)

    async def describe(self) -> dict[str, Any]:
        return json.loads((await self.query(wire.PROBE)).text)

    async def query(self, values: dict[str, Any]) -> Update:
        (update,) = [each async for each in self._send(values | {"timeout": _PROBE_TIMEOUT})]
        return update

    async def metrics(self) -> dict[str, str | None]:
        async def scrape(replica: Replica) -> str | None:
            try:
                updates = replica.call(self._metrics_query | {"timeout": _SCRAPE_TIMEOUT})
                return Update.join([each async for each in updates]).text
            except RemaskError:
                return None

        live = await self._replicas.live()
        names = (replica.url.partition("://")[2] for replica in live)
        return dict(zip(names, await asyncio.gather(*map(scrape, live)), strict=True))

    async def close(self) -> None:
        await self._replicas.close()

    async def _send(
        self, values: dict[str, Any], request: Request | None = None
    ) -> AsyncGenerator[Update, None]:
        """Until its first update has been passed on, a request can still go to another replica."""
        keys = prefix_keys(request) if request and len(await self._replicas.live()) > 1 else []
        api_key = self._keys.get(values.get("tenant", ""), "")
        refusals: list[RemaskError] = []
        for replica in (await self._replicas.ranked(keys))[:_TRIES]:
            has_begun = False
            try:
                async with aclosing(replica.call(values, api_key)) as updates:
                    async for update in updates:
                        if not has_begun:
                            replica.prefixes.add(keys)
                        has_begun = True
                        yield update
                return
            except (Overloaded, Unavailable) as error:
                if has_begun:
                    raise
                refusals.append(error)
        raise max(refusals, key=lambda error: isinstance(error, Overloaded))


class LocalBackend:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._registry = engine, CollectorRegistry()
        self._metrics = Metrics(engine.describe(), self._new_family)
        self._pools = Pools()
        self._mailboxes: WeakSet[Mailbox] = WeakSet()

    async def call(self, request: Request, stream: bool) -> AsyncGenerator[Update, None]:
        began, code, last, first_token = time.monotonic(), Cancelled.code, Update(), 0.0
        has_mail, on_post = _wake_up_event()
        # In a thread, since it tokenises and may compile a grammar.
        values = wire.encode_request(request, stream)
        submitted = self._pools.submit(values, self._engine.submit, request, on_post, stream)
        self._metrics.arrive()
        try:
            sequence = await asyncio.wrap_future(submitted)
            self._mailboxes.add(sequence.mailbox)
            async with aclosing(_read(sequence.mailbox, has_mail)) as updates:
                async for last in updates:
                    if not first_token:
                        self._metrics.first_token(first_token := time.monotonic() - began)
                    code = "ok" if last.finish_reason else code
                    yield last
        except Exception as error:
            code = error.code if isinstance(error, RemaskError) else RemaskError.code
            raise
        finally:
            submitted.add_done_callback(_cancel_job)
            self._metrics.leave(code, last, time.monotonic() - began, first_token)

    async def query(self, values: dict[str, Any]) -> Update:
        return await asyncio.wrap_future(
            self._pools.submit(values, answer_query, self._engine, values)
        )

    async def metrics(self) -> dict[str, str | None]:
        self._metrics.show_stats(self._engine.stats())
        return {"local": generate_latest(self._registry).decode()}

    async def describe(self) -> dict[str, Any]:
        has_mail, on_post = _wake_up_event()
        (update,) = [each async for each in _read(self._engine.probe(on_post), has_mail)]
        return json.loads(update.text)

    async def close(self) -> None:
        """Fail the calls in flight. Whoever made the engine closes it."""
        for mailbox in self._mailboxes:
            mailbox.post(Unavailable(STOPPED))

    def _new_family(
        self, name: str, kind: str, meaning: str, label_names: Iterable[str], **options: Any
    ) -> Family:
        """A metric that is kept in this process, where there is no Triton to keep it."""
        family = _KINDS[kind](name, meaning, label_names, registry=self._registry, **options)

        def series(labels: Mapping[str, str]) -> Any:
            metric = family.labels(**labels) if labels else family
            if kind == "HISTOGRAM":
                return metric
            return SimpleNamespace(increment=metric.inc, set=getattr(metric, "set", None))

        return series


def _wake_up_event() -> tuple[asyncio.Event, Callable[[], None]]:
    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def ring() -> None:
        with suppress(RuntimeError):  # the event loop has ended
            loop.call_soon_threadsafe(event.set)

    return event, ring


async def _read(mailbox: Mailbox, has_mail: asyncio.Event) -> AsyncGenerator[Update, None]:
    while True:
        has_mail.clear()
        updates = mailbox.take(wait=False)
        for update in updates:
            yield update
            if update.finish_reason:
                return
        if not updates:
            await has_mail.wait()


def _cancel_job(submitted: Future[Any]) -> None:
    if not submitted.cancelled() and not submitted.exception():
        submitted.result().cancel()
