"""Runs the gateway under uvicorn, in a background thread."""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from remask.gateway.app import Settings, create_app
from remask.gateway.errors import ApiError
from remask.gateway.routing.models import Catalogue
from remask.serving.addresses import Certificate, listen, local_host
from remask.serving.background import BackgroundLoop
from remask.serving.installation import ServerError

_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep theirs, so that they close first
_ABORT_SECONDS = 1

MOST_HEADER_BYTES = 2**16  # with the request line
HEADER_SECONDS = 60
_GRACE_SECONDS = 2  # for the rest of a body, once the server is stopping


class GatewayServer(AbstractContextManager["GatewayServer"]):
    def __init__(
        self, host: str, port: int, settings: Settings, tls: Certificate | None = None
    ) -> None:
        listen(host, port, "--port").close()  # a busy port shows before a model is loaded
        self._host, self._port, self._settings, self._tls = host, port, settings, tls
        self.url = f"{'https' if tls else 'http'}://{local_host(host)}:{port}"
        self.loop = BackgroundLoop()
        self._running: tuple[uvicorn.Server, Future[None], Catalogue] | None = None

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
        self._running = server, self.loop.submit(server.serve(sockets)), catalogue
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
        """Stop listening, and wait for requests in flight. Once `give_up()` is true, they fail."""
        if self._running:
            server, serving, catalogue = self._running
            server.should_exit = True
            while not serving.done() and not give_up():
                wait([serving], 0.05)
            if not serving.done():
                self.loop.submit(catalogue.close())
            wait([serving], _ABORT_SECONDS)
            self._running = None

    def __exit__(self, *_: object) -> None:
        self.finish(lambda: True)
        self.loop.close()


class LimitedProtocol(HttpToolsProtocol):
    """Limits the size and the time of a request's headers, which uvicorn's parser doesn't."""

    _header_bytes = 0  # since the parser last got to a body, or to a request's end
    _is_in_body = False
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not self.transport.is_closing():
            if not (room := MOST_HEADER_BYTES - self._header_bytes):
                message = f"the headers have more than {MOST_HEADER_BYTES} bytes"
                return self._refuse(ApiError(431, message, "request_too_large"))
            part, data = data[:room], data[room:]
            self._header_bytes += len(part)
            super().data_received(part)
        # Any byte cancels uvicorn's keep-alive timer, such as one of a body that was refused.
        if self.cycle and self.cycle.response_complete:
            self._expect_headers()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_headers()

    def on_headers_complete(self) -> None:
        self._cancel_timer()
        self._header_bytes, self._is_in_body = 0, True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._cancel_timer()
        self._header_bytes, self._is_in_body = 0, False
        super().on_message_complete()

    def shutdown(self) -> None:
        super().shutdown()
        if self._is_in_body:
            error = ApiError(503, "the server is shutting down", "service_unavailable")
            self._timer = self.loop.call_later(_GRACE_SECONDS, self._refuse, error)

    def _expect_headers(self) -> None:
        if not self._timer:
            message = f"the headers did not arrive within {HEADER_SECONDS} s"
            error = ApiError(408, message, "request_timeout")
            self._timer = self.loop.call_later(HEADER_SECONDS, self._refuse, error)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def _refuse(self, error: ApiError) -> None:
        """A connection that has sent nothing, or is in the middle of a reply, is only closed."""
        is_replying = (
            self.cycle and self.cycle.response_started and not self.cycle.response_complete
        )
        if self.scope and not (is_replying or self.transport.is_closing()):
            body = json.dumps(error.body())
            self.transport.write(
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
        self.transport.close()
