"""Who answers the gateway's requests: Triton over gRPC, or an engine in this process."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any, Protocol

from remask.gateway.replicas import Replicas
from remask_client import Overloaded, RemaskError, Request, Unavailable, Update, wire

if TYPE_CHECKING:
    from remask.api import Engine
    from remask.engine import Mailbox

_TIMEOUT = 3600.0  # a client that tires sooner hangs up, which ends the work
_PROBE_TIMEOUT = 20.0
_TRIES = 4


class Backend(Protocol):
    def call(self, request: Request, stream: bool) -> AsyncGenerator[Update, None]:
        """Closing the generator cancels the work. Without `stream`, updates may come as one."""

    async def describe(self) -> dict[str, Any]:
        """Answered by the model's loop, so it shows that the loop runs."""

    async def close(self) -> None: ...


class TritonBackend:
    def __init__(self, *urls: str) -> None:
        self._replicas = Replicas(urls)

    def call(self, request: Request, stream: bool) -> AsyncGenerator[Update, None]:
        return self._send({"timeout": _TIMEOUT} | wire.encode_request(request, stream))

    async def describe(self) -> dict[str, Any]:
        (update,) = [each async for each in self._send(wire.PROBE | {"timeout": _PROBE_TIMEOUT})]
        return json.loads(update.text)

    async def close(self) -> None:
        await self._replicas.close()

    async def _send(self, values: dict[str, Any]) -> AsyncGenerator[Update, None]:
        """Until its first update has been passed on, a request can still go to another replica."""
        refusals: list[RemaskError] = []
        for replica in (await self._replicas.ranked())[:_TRIES]:
            has_begun = False
            try:
                with replica.busy() as client:
                    async with aclosing(client.call(values)) as updates:
                        async for update in updates:
                            has_begun = True
                            yield update
                return
            except (Overloaded, Unavailable) as error:
                if has_begun:
                    raise
                refusals.append(error)
        raise max(refusals, key=lambda error: isinstance(error, Overloaded))


class LocalBackend:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    async def call(self, request: Request, stream: bool) -> AsyncGenerator[Update, None]:
        has_mail, on_post = _doorbell()
        # In a thread, since it tokenises and may compile a grammar.
        submitted = asyncio.ensure_future(
            asyncio.to_thread(self._engine.submit, request, on_post, stream)
        )
        try:
            sequence = await asyncio.shield(submitted)
            async with aclosing(_read(sequence.mailbox, has_mail)) as updates:
                async for update in updates:
                    yield update
        finally:
            submitted.add_done_callback(_cancel_job)

    async def describe(self) -> dict[str, Any]:
        has_mail, on_post = _doorbell()
        (update,) = [each async for each in _read(self._engine.probe(on_post), has_mail)]
        return json.loads(update.text)

    async def close(self) -> None:
        """The engine is its owner's to close."""


def _doorbell() -> tuple[asyncio.Event, Callable[[], None]]:
    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def ring() -> None:
        with suppress(RuntimeError):  # the event loop has ended
            loop.call_soon_threadsafe(event.set)

    return event, ring


async def _read(mailbox: "Mailbox", has_mail: asyncio.Event) -> AsyncGenerator[Update, None]:
    while True:
        has_mail.clear()
        updates = mailbox.take(wait=False)
        for update in updates:
            yield update
            if update.finish_reason:
                return
        if not updates:
            await has_mail.wait()


def _cancel_job(submitted: asyncio.Future[Any]) -> None:
    if not submitted.cancelled() and not submitted.exception():
        submitted.result().cancel()
