"""Serves Triton's public ports, while Triton itself listens on private ones on loopback.

Triton can't take several keys, tell a web page from a client, or serve HTTPS.
"""

import json
import re
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import aiohttp
import grpc
from aiohttp import web

from remask.serving.access import Sites, check_key, is_loopback
from remask.serving.addresses import Addresses, Certificate, listen
from remask.serving.background import BackgroundLoop
from remask.serving.installation import ServerError
from remask_client import InvalidRequest, RemaskError, Unauthenticated, Unavailable, wire
from remask_client.grpc_transport import STREAM_METHOD, open_channel

_MAX_BYTES = 2**26  # of a request, as in NVIDIA's current Triton
_GRACE_SECONDS = 1  # for clients to read what Triton sent before it ended
_GRPC_OPTIONS = [("grpc.max_receive_message_length", _MAX_BYTES), ("grpc.so_reuseport", 0)]

_GRPC_HEALTH = {
    "/grpc.health.v1.Health/Check",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
    "/inference.GRPCInferenceService/ModelReady",
}

_UNAVAILABLE = "Triton is not available: it may be restarting or stopping"

_HTTP_HEALTH = re.compile(r"/v2/(health/(live|ready)|models/\w+(/versions/\d+)?/ready)")
_RELAYED_HEADERS = ("content-type", "content-encoding", "inference-header-content-length")
_OBJECT_START = re.compile(rb"\A\s*\{\s*(\}?)")


class TritonProxy:
    """`private` is where Triton is to listen."""

    def __init__(
        self, public: Addresses, keys: Sequence[str], sites: Sites, tls: Certificate | None
    ) -> None:
        self.public, self.keys, self._sites, self._tls = public, keys, sites, tls
        self._reserved, self._running = ExitStack(), AsyncExitStack()
        # A web page can't speak gRPC, so on loopback with no keys or TLS that port is not relayed.
        self._relays_grpc = bool(keys or tls) or not is_loopback(public.host)
        host = "127.0.0.1" if self._relays_grpc else public.host
        self.private = replace(
            public,
            host=host,
            http=self._reserve(host),
            grpc=self._reserve(host) if self._relays_grpc else public.grpc,
            metrics_host=public.host_of("metrics"),
        )

    @contextmanager
    def serving(self, loop: BackgroundLoop, unlock: Mapping[str, str]) -> Iterator[None]:
        """`unlock` has the headers that Triton's private HTTP port asks for."""
        try:
            loop.submit(self._serve_http(unlock)).result()
            if self._relays_grpc:
                loop.submit(self._serve_grpc()).result()
            yield
        finally:
            if loop.is_alive():
                loop.submit(self._running.aclose()).result()

    def close(self) -> None:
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


class GrpcProxy(grpc.GenericRpcHandler):
    """Relays gRPC messages as bytes, for callers with a key. Create it inside the event loop.

    No metadata but the key is passed on: the header `triton_grpc_error` can crash Triton 2.51.
    """

    def __init__(self, triton_address: str, keys: Sequence[str]) -> None:
        self._channel, self._keys = open_channel(grpc.aio, triton_address, False), keys

    def service(self, details: Any) -> Any:
        """Every call is taken as a stream, so that its key is checked before it is read."""
        return grpc.stream_stream_rpc_method_handler(partial(self._relay, details.method))

    async def close(self) -> None:
        await self._channel.close()

    async def _relay(self, method: str, requests: Any, context: Any) -> None:
        try:
            keys = () if method in _GRPC_HEALTH else self._keys
            key = check_key(keys, dict(context.invocation_metadata()))
        except Unauthenticated as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        metadata = tuple(wire.key_header(key).items())
        if method == STREAM_METHOD:
            call = self._channel.stream_stream(method)(requests, metadata=metadata)
        else:
            call = self._channel.unary_stream(method)(await anext(requests, b""), metadata=metadata)
        try:
            async for message in call:
                await context.write(message)
        except grpc.RpcError as error:
            await context.abort(error.code(), error.details() or "")
        finally:
            call.cancel()


class HttpProxy:
    """Relays HTTP for the callers and web pages that may use it. Create it inside the event loop.

    `unlock` has the headers that Triton's private port asks for.
    """

    def __init__(
        self, triton_url: str, unlock: Mapping[str, str], keys: Sequence[str], sites: Sites
    ) -> None:
        self._url, self._keys, self._sites = triton_url, keys, sites
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),  # idle ones delay Triton
            headers=unlock,
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=["accept-encoding"],
        )
        self.app = web.Application(client_max_size=_MAX_BYTES)
        self.app.router.add_route("*", "/{path:.*}", self._answer)
        self.app.on_response_prepare.append(self._add_cors_headers)
        self.app.on_cleanup.append(lambda _: self._session.close())

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        own_address, *_ = request.get_extra_info("sockname", ("127.0.0.1",))
        if refusal := self._sites.refusal(request.headers, own_address):
            return _error(403, InvalidRequest(refusal))
        if request.method == "OPTIONS":  # a browser's preflight, which has no key
            return web.Response(status=204)
        try:
            keys = () if _HTTP_HEALTH.fullmatch(request.path) else self._keys
            key, body = check_key(keys, request.headers), await request.read()
        except Unauthenticated as error:
            return _error(401, error)
        except web.HTTPRequestEntityTooLarge:
            return _error(413, InvalidRequest(f"the body has more than {_MAX_BYTES} bytes"))
        except (web.RequestPayloadError, ConnectionError):
            return _error(400, InvalidRequest("the body is cut short, or wrongly compressed"))
        return await self._relay(request, key if key.isascii() and key.isprintable() else "", body)

    async def _relay(self, request: web.Request, key: str, body: bytes) -> web.StreamResponse:
        headers = _among(request.headers, [*_RELAYED_HEADERS, "accept-encoding"])
        headers |= wire.key_header(key)
        headers.pop("content-encoding", None)  # aiohttp has decompressed the body
        if key and request.path.endswith(("/generate", "/generate_stream")):
            body = _with_key(body, key)
        url, response = f"{self._url}{request.rel_url}", web.StreamResponse()
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=body or None
            ) as reply:
                response.set_status(reply.status)
                response.headers.update(
                    _among(reply.headers, [*_RELAYED_HEADERS, "content-length"])
                )
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            if not response.prepared:
                return _error(503, Unavailable(_UNAVAILABLE))
            if request.transport:  # so that a stream that was cut doesn't look whole
                request.transport.close()
        return response

    async def _add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if (origin := request.headers.get("origin")) and self._sites.allows(origin):
            asked = request.headers.get("access-control-request-headers", "")
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Allow-Headers"] = asked
            response.headers["Vary"] = "Origin"


def _with_key(body: bytes, key: str) -> bytes:
    """On these routes Triton passes the model no header, so the key becomes the first field."""
    start = json.dumps(wire.key_header(key)).removesuffix("}").encode()
    return _OBJECT_START.sub(lambda found: start + (found[1] or b","), body)


def _among(headers: Mapping[str, str], names: Sequence[str]) -> dict[str, str]:
    return {name: headers[name] for name in names if name in headers}


def _error(status: int, error: RemaskError) -> web.Response:
    return web.json_response({"error": error.to_wire()}, status=status)
