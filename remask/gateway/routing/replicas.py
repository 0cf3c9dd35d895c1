"""A model's Triton servers, ranked for each request by health, load and cached prefixes."""

import asyncio
import json
import logging
import math
import random
import socket
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, Hashable, Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import accumulate, takewhile
from typing import Any
from urllib.parse import urlsplit

import grpc

from remask.serving.settings import STOPPED
from remask_client import (
    AsyncClient,
    DeadlineExceeded,
    InternalError,
    RemaskError,
    Request,
    Unauthenticated,
    Unavailable,
    Update,
)

_CHUNK_CHARACTERS, _CHUNK_IDS = 256, 64
_MOST_CHUNKS = 65536  # for each replica: about four million tokens

log = logging.getLogger(__name__)

_AWAY = "the model's server is not available: it may be starting or restarting. Try again shortly"
_OTHER_KEYS = "the model's server refuses the gateway's API key: give both the same keys"
_PROBE_EVERY_SECONDS = 1.0
_SILENT_SECONDS = 7.0  # after which a replica is dropped
_MARGIN = 2  # times the slowest step that its engine expects, if that is longer
_SHUN_SECONDS = 2.0
_SILENT = "the model's server has stopped answering"

_LOOK_UP_SECONDS = 2.0
_LEAST_LEAD = 4  # requests in flight beyond the idlest replica's, before a prefix stops counting


def prefix_keys(request: Request) -> list[int]:
    """A key for each chunk of the prompt, which also depends on its scope and earlier chunks."""
    scope = hash(request.cache_scope)
    keys = accumulate(_chunks(request), lambda key, chunk: hash((key, chunk)), initial=scope)
    return list(keys)[1:]


class Prefixes:
    """The prompts that a replica has had, and so probably holds in its prefix cache."""

    def __init__(self) -> None:
        self._keys: OrderedDict[int, None] = OrderedDict()

    def matched(self, keys: Sequence[int]) -> int:
        return sum(1 for _ in takewhile(self._keys.__contains__, keys))

    def add(self, keys: Sequence[int]) -> None:
        for key in reversed(keys):  # so that a prompt is forgotten from its end
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > _MOST_CHUNKS:
            self._keys.popitem(last=False)


def _chunks(request: Request) -> Iterator[Hashable]:
    """Cut a prompt into chunks. A raw prompt's partial last chunk may grow, so it is dropped."""
    if request.messages:
        for part in filter(None, [request.tools, *request.messages]):
            text = json.dumps(part, ensure_ascii=False)
            yield from (
                text[at : at + _CHUNK_CHARACTERS] for at in range(0, len(text), _CHUNK_CHARACTERS)
            )
    elif prompt := request.prompt:
        size = _CHUNK_CHARACTERS if isinstance(prompt, str) else _CHUNK_IDS
        yield from (tuple(prompt[at - size : at]) for at in range(size, len(prompt) + 1, size))


class Replica:
    """One Triton server: its load, the prompts that it has had, and whether it answers."""

    def __init__(self, url: str, is_watched: bool = False, api_key: str | None = None) -> None:
        self.url, self.prefixes = url, Prefixes()
        self.in_flight = 0
        self.max_batch = math.inf  # until a probe reports it
        self._client = AsyncClient(url, api_key=api_key)
        self._failed, self._heard = -math.inf, time.monotonic()
        self._is_silent = self._is_closed = False
        self._reads: set[asyncio.Timeout] = set()
        self._watch = asyncio.create_task(self._keep_watch()) if is_watched else None

    @property
    def is_shunned(self) -> bool:
        return self._is_silent or time.monotonic() - self._failed < _SHUN_SECONDS

    async def call(self, values: dict[str, Any], api_key: str = "") -> AsyncGenerator[Update, None]:
        self.in_flight += 1
        try:
            async with aclosing(self._client.call(values, api_key)) as updates:
                while update := await self._read(updates):
                    self._heard = time.monotonic()
                    yield update
        except RemaskError as error:
            raise self._public_error(error) from None
        finally:
            self.in_flight -= 1

    async def close(self) -> None:
        self._is_closed = True
        if self._watch:
            self._watch.cancel()
        await self._client.close()

    def _public_error(self, error: RemaskError) -> RemaskError:
        """Replace gRPC's and Triton's own errors, which name addresses, and only log those."""
        if isinstance(error, Unauthenticated):
            return InternalError(_OTHER_KEYS)
        is_grpcs = isinstance(error.__cause__, grpc.RpcError)
        if is_grpcs and isinstance(error, DeadlineExceeded):
            return DeadlineExceeded("the model's server did not finish the answer in time")
        if not (is_grpcs or isinstance(error, Unavailable)):
            return error
        if self._is_closed or str(error) == STOPPED:
            return Unavailable(STOPPED)
        if self._failed < self._heard:  # once for each outage
            log.warning("%s is not available: %s", self.url, error)
        self._failed = time.monotonic()
        return Unavailable(_SILENT if self._is_silent else _AWAY)

    async def _read(self, updates: AsyncGenerator[Update, None]) -> Update | None:
        if self._is_silent:
            raise Unavailable(_SILENT)
        read = asyncio.timeout(None)
        try:
            async with read:
                self._reads.add(read)
                return await anext(updates, None)
        except TimeoutError:
            if read.expired():
                raise Unavailable(_SILENT) from None
            raise
        finally:
            self._reads.discard(read)

    async def _keep_watch(self) -> None:
        """Probe the replica, since a frozen process or a lost host keeps its connections open."""
        patience = _SILENT_SECONDS
        while True:
            left = patience if self._is_silent else self._heard + patience - time.monotonic()
            try:
                facts = await self._client.describe(max(left, _PROBE_EVERY_SECONDS))
            except DeadlineExceeded:
                if time.monotonic() - self._heard >= patience:
                    self._drop()
                continue
            except RemaskError:  # its streams have failed by themselves, or it is draining them
                self._failed = time.monotonic()
            else:
                patience = max(_SILENT_SECONDS, _MARGIN * facts["slowest_step"])
                self.max_batch = facts["max_batch"]
            self._heard, self._is_silent = time.monotonic(), False
            await asyncio.sleep(_PROBE_EVERY_SECONDS)

    def _drop(self) -> None:
        self._is_silent = True
        while self._reads:
            self._reads.pop().reschedule(0)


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
        """Sort by longest cached prefix, then by load. Overloaded and failing replicas go last."""
        if not (live := await self.live()):
            raise Unavailable("no server of this model is up: its name has no address")
        least = min((each.in_flight for each in live if not each.is_shunned), default=0)

        def rank(each: Replica) -> tuple[bool, bool, int, int]:
            is_full = each.in_flight >= each.max_batch > least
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
        """Resolve the names again. A failed look-up changes nothing, and no stream is cut off."""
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
    if parts.scheme != "grpc":  # TLS checks the name, so keep it
        return [url]
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(parts.hostname, parts.port or 8001, type=socket.SOCK_STREAM)
    addresses = {(str(address[0]), int(address[1])) for *_, address in found}
    return [f"grpc://{f'[{ip}]' if ':' in ip else ip}:{port}" for ip, port in addresses]
