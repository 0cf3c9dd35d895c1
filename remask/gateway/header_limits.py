"""Limits on a request's headers, which uvicorn's fast HTTP parser doesn't have."""

import asyncio
import json
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from remask.gateway.errors import ApiError

MOST_HEADER_BYTES = 2**16  # with the request line
HEADER_SECONDS = 60
_GRACE_SECONDS = 2  # for the rest of a body, once the server is stopping


class LimitedProtocol(HttpToolsProtocol):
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
