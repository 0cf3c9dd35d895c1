"""One Triton server, as the gateway sees it: its load, its prompts, and whether it answers."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc

from remask.gateway.routing.prefixes import Prefixes
from remask.serving.settings import STOPPED
from remask_client import (
    AsyncClient,
    DeadlineExceeded,
    InternalError,
    RemaskError,
    Unauthenticated,
    Unavailable,
    Update,
)

log = logging.getLogger(__name__)

_AWAY = "the model's server is not available: it may be starting or restarting. Try again shortly"
_OTHER_KEYS = "the model's server refuses the gateway's API key: give both the same keys"
_PROBE_EVERY_SECONDS = 1.0
_SILENT_SECONDS = 7.0  # after which a replica is dropped
_MARGIN = 2  # times the slowest step that its engine expects, if that is longer
_SHUN_SECONDS = 2.0
_SILENT = "the model's server has stopped answering"


class Replica:
    def __init__(self, url: str, is_watched: bool = False, api_key: str | None = None) -> None:
        self.url, self.prefixes = url, Prefixes()
        self.in_flight = 0
        self.places = math.inf  # its `--max-batch`, once a probe has told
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
            raise self._in_plain_words(error) from None
        finally:
            self.in_flight -= 1

    async def close(self) -> None:
        self._is_closed = True
        if self._watch:
            self._watch.cancel()
        await self._client.close()

    def _in_plain_words(self, error: RemaskError) -> RemaskError:
        """gRPC's and Triton's own messages name addresses, so they go to the log alone."""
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
        """A frozen process or a lost host keeps its connections open, so only silence shows it."""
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
                self.places = facts["max_batch"]
            self._heard, self._is_silent = time.monotonic(), False
            await asyncio.sleep(_PROBE_EVERY_SECONDS)

    def _drop(self) -> None:
        self._is_silent = True
        while self._reads:
            self._reads.pop().reschedule(0)
