"""Serves Triton's public ports, while Triton itself listens on private ones on loopback.

Triton can't take several keys, tell a web page from a client, or serve HTTPS.
"""

import socket
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from typing import Self

import grpc
from aiohttp import web

from remask.serving.access import Sites, is_loopback
from remask.serving.addresses import Addresses, listen
from remask.serving.background import BackgroundLoop
from remask.serving.grpc_proxy import GrpcProxy
from remask.serving.http_proxy import MOST_BYTES, HttpProxy
from remask.serving.installation import ServerError
from remask.serving.tls import Certificate

_GRACE_SECONDS = 1  # for clients to read what Triton sent before it ended
_GRPC_OPTIONS = [("grpc.max_receive_message_length", MOST_BYTES), ("grpc.so_reuseport", 0)]


class TritonProxy:
    """`private` is where Triton is to listen."""

    def __init__(
        self, public: Addresses, keys: Sequence[str], sites: Sites, tls: Certificate | None
    ) -> None:
        self.public, self.keys, self._sites, self._tls = public, keys, sites, tls
        self._reserved, self._running = ExitStack(), AsyncExitStack()
        self._loop: BackgroundLoop | None = None
        # No page can speak gRPC, so an open server on loopback saves those callers the detour.
        self._relays_grpc = bool(keys or tls) or not is_loopback(public.host)
        host = "127.0.0.1" if self._relays_grpc else public.host
        self.private = replace(
            public,
            host=host,
            http=self._reserve(host),
            grpc=self._reserve(host) if self._relays_grpc else public.grpc,
            metrics_host=public.host_of("metrics"),
        )

    def start(self, loop: BackgroundLoop, unlock: Mapping[str, str]) -> None:
        """`unlock` has the headers that Triton's private HTTP port asks for."""
        self._loop = loop
        loop.submit(self._serve_http(unlock)).result()
        if self._relays_grpc:
            loop.submit(self._serve_grpc()).result()

    def stop(self) -> None:
        loop, self._loop = self._loop, None
        if loop and loop.is_alive():
            loop.submit(self._running.aclose()).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._reserved.close()

    def _reserve(self, host: str) -> int:
        """While this socket is bound, Triton can listen on its port, and no one else gets it."""
        holder = self._reserved.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        return int(holder.getsockname()[1])

    async def _serve_http(self, unlock: Mapping[str, str]) -> None:
        listener = listen(self.public.host, self.public.http, "--http-port")
        proxy = HttpProxy(self.private.url("http"), unlock, self.keys, self._sites)
        runner = web.AppRunner(
            proxy.app, access_log=None, handler_cancellation=True, shutdown_timeout=_GRACE_SECONDS
        )
        await runner.setup()
        self._running.push_async_callback(runner.cleanup)
        context = self._tls.context if self._tls else None
        await web.SockSite(runner, listener, ssl_context=context).start()

    async def _serve_grpc(self) -> None:
        proxy = GrpcProxy(f"{self.private.host}:{self.private.grpc}", self.keys)
        self._running.push_async_callback(proxy.close)
        server = grpc.aio.server(handlers=[proxy], options=_GRPC_OPTIONS)
        address = f"{self.public.host}:{self.public.grpc}"
        try:
            if self._tls:
                pairs = [(self._tls.key, self._tls.chain)]
                server.add_secure_port(address, grpc.ssl_server_credentials(pairs))
            else:
                server.add_insecure_port(address)
        except RuntimeError:
            raise ServerError(f"can't listen on {address}: choose another --grpc-port") from None
        await server.start()
        self._running.push_async_callback(server.stop, _GRACE_SECONDS)
