"""Runs the gateway in the background."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Self

import uvicorn

from remask.gateway.app import Settings, create_app
from remask.gateway.header_limits import LimitedProtocol
from remask.gateway.routing.models import Catalogue
from remask.serving.addresses import listen, local_host
from remask.serving.background import BackgroundLoop
from remask.serving.installation import ServerError
from remask.serving.tls import Certificate

_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep theirs, so that they close first
_ABORT_SECONDS = 1


class GatewayServer:
    def __init__(
        self, host: str, port: int, settings: Settings, tls: Certificate | None = None
    ) -> None:
        listen(host, port, "--port").close()  # a busy port shows before a model is loaded
        self._host, self._port, self._settings, self._tls = host, port, settings, tls
        self.url = f"{'https' if tls else 'http'}://{local_host(host)}:{port}"
        self.loop = BackgroundLoop()
        self._running: tuple[uvicorn.Server, Future[None]] | None = None
        self._aborts = threading.Event()

    def start(self, catalogue: Catalogue) -> None:
        config = uvicorn.Config(
            create_app(catalogue, self._settings),
            loop="asyncio",
            http=LimitedProtocol,
            ws="none",
            log_config=None,  # its lines go through our handler
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_certfile=self._tls.certfile if self._tls else None,
            ssl_keyfile=self._tls.keyfile if self._tls else None,
        )
        server, sockets = uvicorn.Server(config), [listen(self._host, self._port, "--port")]

        async def serve() -> None:
            serving = asyncio.create_task(server.serve(sockets))
            while not (serving.done() or self._aborts.is_set()):
                await asyncio.wait([serving], timeout=0.1)
            if not serving.done():
                await catalogue.close()
            await serving

        self._running = server, self.loop.submit(serve())
        while not server.started:
            self.check_alive()
            time.sleep(0.01)

    def check_alive(self) -> None:
        if self._running and (serving := self._running[1]).done():
            cause = "it was cancelled" if serving.cancelled() else repr(serving.exception())
            raise ServerError(f"the gateway has ended: {cause}")
        if not self.loop.is_alive():
            raise ServerError("the gateway has ended")

    def finish(self, give_up: Callable[[], bool]) -> None:
        """Stop listening, and wait for the requests in flight. Those given up on get an error."""
        if self._running:
            server, serving = self._running
            server.should_exit = True
            while not serving.done() and not give_up():
                wait([serving], 0.05)
            self._aborts.set()
            wait([serving], _ABORT_SECONDS)
            self._running = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish(lambda: True)
        self.loop.close()
