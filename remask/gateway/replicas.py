"""The Triton servers of one model, as their names resolve from moment to moment."""

import asyncio
import math
import random
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from remask_client import AsyncClient, Unavailable

_LOOK_UP_SECONDS = 2.0
_SHUN_SECONDS = 2.0


class Replica:
    def __init__(self, url: str) -> None:
        self.client = AsyncClient(url)
        self.in_flight = 0
        self.failed = -math.inf

    @contextmanager
    def busy(self) -> Iterator[AsyncClient]:
        self.in_flight += 1
        try:
            yield self.client
        except Unavailable:
            self.failed = time.monotonic()
            raise
        finally:
            self.in_flight -= 1


class Replicas:
    def __init__(self, urls: Sequence[str]) -> None:
        for url in urls:
            AsyncClient(url)  # refuses what is no URL
        self._found: dict[str, list[str]] = {url: [] for url in urls}
        self._replicas: dict[str, Replica] = {}
        self._look_up: asyncio.Task[None] | None = None
        self._looked = -math.inf

    async def ranked(self) -> list[Replica]:
        """The least busy first, and those that have just failed last."""
        now = time.monotonic()
        if now - self._looked > _LOOK_UP_SECONDS and (not self._look_up or self._look_up.done()):
            self._look_up, self._looked = asyncio.create_task(self._refresh()), now
        if self._look_up and not self._live():  # otherwise no request waits for a name server
            await asyncio.shield(self._look_up)
        if not (live := self._live()):
            raise Unavailable("no server of this model is up: its name has no address")
        random.shuffle(live)
        return sorted(live, key=lambda each: (now - each.failed < _SHUN_SECONDS, each.in_flight))

    async def close(self) -> None:
        if self._look_up:
            self._look_up.cancel()
        for replica in list(self._replicas.values()):
            await replica.client.close()

    def _live(self) -> list[Replica]:
        return [self._replicas[url] for url in set().union(*self._found.values())]

    async def _refresh(self) -> None:
        """A name that fails keeps its addresses. A replica that has gone finishes its streams."""
        for name in self._found:
            with suppress(OSError, UnicodeError):
                urls = await _resolve(name)
                self._replicas |= {url: Replica(url) for url in urls if url not in self._replicas}
                self._found[name] = urls
        for url, replica in list(self._replicas.items()):
            if not replica.in_flight and replica not in self._live():
                await self._replicas.pop(url).client.close()


async def _resolve(url: str) -> list[str]:
    parts = urlsplit(url)
    if parts.scheme != "grpc":  # a certificate goes by the name
        return [url]
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(parts.hostname, parts.port or 8001, type=socket.SOCK_STREAM)
    addresses = {(str(address[0]), int(address[1])) for *_, address in found}
    return [f"grpc://{f'[{ip}]' if ':' in ip else ip}:{port}" for ip, port in addresses]
