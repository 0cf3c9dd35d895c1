"""The Triton servers of one model, as their names resolve from moment to moment."""

import asyncio
import math
import random
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from remask.gateway.routing.replica import Replica
from remask_client import AsyncClient, Unavailable

_LOOK_UP_SECONDS = 2.0
_LEAST_LEAD = 4  # requests in flight beyond the idlest replica's, before a prefix stops counting


class Replicas:
    def __init__(
        self, urls: Sequence[str], are_watched: bool = False, api_key: str | None = None
    ) -> None:
        for url in urls:
            AsyncClient(url)  # refuses what is no URL
        self._found: dict[str, list[str]] = {url: [] for url in urls}
        self._replicas: dict[str, Replica] = {}
        self._are_watched, self._api_key = are_watched, api_key
        self._look_up: asyncio.Task[None] | None = None
        self._looked = -math.inf

    async def live(self) -> list[Replica]:
        now = time.monotonic()
        if now - self._looked > _LOOK_UP_SECONDS and (not self._look_up or self._look_up.done()):
            self._look_up, self._looked = asyncio.create_task(self._refresh()), now
        if self._look_up and not self._live():  # otherwise no request waits for a name server
            await asyncio.shield(self._look_up)
        return self._live()

    async def ranked(self, keys: Sequence[int] = ()) -> list[Replica]:
        """By the longest prefix of `keys`, then by load. Overloaded and failing ones go last."""
        if not (live := await self.live()):
            raise Unavailable("no server of this model is up: its name has no address")
        least = min((each.in_flight for each in live if not each.is_shunned), default=0)

        def rank(each: Replica) -> tuple[bool, bool, int, int]:
            is_full = each.in_flight >= each.places > least
            is_overloaded = is_full or each.in_flight - least >= max(_LEAST_LEAD, least / 2)
            return each.is_shunned, is_overloaded, -each.prefixes.matched(keys), each.in_flight

        random.shuffle(live)
        return sorted(live, key=rank)

    async def close(self) -> None:
        if self._look_up:
            self._look_up.cancel()
        for replica in list(self._replicas.values()):
            await replica.close()

    def _live(self) -> list[Replica]:
        return [self._replicas[url] for url in set().union(*self._found.values())]

    async def _refresh(self) -> None:
        """A name that fails keeps its addresses. A replica that has gone finishes its streams."""
        for name in self._found:
            with suppress(OSError, UnicodeError):
                urls = await _resolve(name)
                for url in set(urls) - self._replicas.keys():
                    self._replicas[url] = Replica(url, self._are_watched, self._api_key)
                self._found[name] = urls
        for url, replica in list(self._replicas.items()):
            if not replica.in_flight and replica not in self._live():
                await self._replicas.pop(url).close()


async def _resolve(url: str) -> list[str]:
    parts = urlsplit(url)
    if parts.scheme != "grpc":  # a certificate goes by the name
        return [url]
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(parts.hostname, parts.port or 8001, type=socket.SOCK_STREAM)
    addresses = {(str(address[0]), int(address[1])) for *_, address in found}
    return [f"grpc://{f'[{ip}]' if ':' in ip else ip}:{port}" for ip, port in addresses]
