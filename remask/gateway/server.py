"""Runs the gateway on a thread of its own, so that signals stay with the command."""

import asyncio
import threading
import time
from collections.abc import Callable
from typing import Self

import uvicorn

from remask.gateway.app import Settings, create_app
from remask.gateway.catalogue import Catalogue
from remask.gateway.protocol import LimitedProtocol
from remask.serving.addresses import listen, local_host
from remask.serving.installation import ServerError

_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep theirs, so that they close first
_ABORT_SECONDS = 1


class GatewayServer:
    def __init__(self, host: str, port: int, settings: Settings) -> None:
        listen(host, port, "--port").close()  # a busy port shows before a model is loaded
        self._host, self._port, self._settings = host, port, settings
        self.url = f"http://{local_host(host)}:{port}"
        self._server: uvicorn.Server | None = None
        self._thread = threading.Thread()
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
        )
        self._server = server = uvicorn.Server(config)
        sockets = [listen(self._host, self._port, "--port")]

        async def serve() -> None:
            serving = asyncio.create_task(server.serve(sockets))
            while not (serving.done() or self._aborts.is_set()):
                await asyncio.wait([serving], timeout=0.1)
            if not serving.done():
                await catalogue.close()
            await serving

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
        self._thread.start()
        while not server.started:
            self.check_alive()
            time.sleep(0.01)

    def check_alive(self) -> None:
        if self._server and not self._thread.is_alive():
            raise ServerError("the gateway has ended")

    def finish(self, give_up: Callable[[], bool]) -> None:
        """Stop listening, and wait for the requests in flight. Those given up on get an error."""
        if self._server:
            self._server.should_exit = True
            while self._thread.is_alive() and not give_up():
                self._thread.join(0.05)
            self._aborts.set()
            self._thread.join(_ABORT_SECONDS)
            self._server = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.finish(lambda: True)
