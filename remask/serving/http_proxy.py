"""Triton's HTTP API, for the callers and the web pages that may use it."""

import json
import re
from collections.abc import Mapping, Sequence

import aiohttp
from aiohttp import web

from remask.serving.access import Sites, check_key
from remask_client import InvalidRequest, RemaskError, Unauthenticated, Unavailable, wire

MOST_BYTES = 2**26  # of a request, as in NVIDIA's current Triton
AWAY = "Triton is not available: it may be restarting or stopping"

_HEALTH = re.compile(r"/v2/(health/(live|ready)|models/\w+(/versions/\d+)?/ready)")
_BOTH_WAYS = ("content-type", "content-encoding", "inference-header-content-length")
_OBJECT_START = re.compile(rb"\A\s*\{\s*(\}?)")


class HttpProxy:
    """Make it inside the event loop. `unlock` has the headers that Triton's own port asks for."""

    def __init__(
        self, triton_url: str, unlock: Mapping[str, str], keys: Sequence[str], sites: Sites
    ) -> None:
        self._url, self._keys, self._sites = triton_url, keys, sites
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),  # idle ones delay its exit
            headers=unlock,
            timeout=aiohttp.ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=["accept-encoding"],
        )
        self.app = web.Application(client_max_size=MOST_BYTES)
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
            keys = () if _HEALTH.fullmatch(request.path) else self._keys
            key, body = check_key(keys, request.headers), await request.read()
        except Unauthenticated as error:
            return _error(401, error)
        except web.HTTPRequestEntityTooLarge:
            return _error(413, InvalidRequest(f"the body has more than {MOST_BYTES} bytes"))
        except (web.RequestPayloadError, ConnectionError):
            return _error(400, InvalidRequest("the body is cut short, or wrongly compressed"))
        return await self._relay(request, key if key.isascii() and key.isprintable() else "", body)

    async def _relay(self, request: web.Request, key: str, body: bytes) -> web.StreamResponse:
        headers = _among(request.headers, [*_BOTH_WAYS, "accept-encoding"]) | wire.key_header(key)
        headers.pop("content-encoding", None)  # aiohttp has decompressed the body
        if key and request.path.endswith(("/generate", "/generate_stream")):
            body = _with_key(body, key)
        url, response = f"{self._url}{request.rel_url}", web.StreamResponse()
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=body or None
            ) as reply:
                response.set_status(reply.status)
                response.headers.update(_among(reply.headers, [*_BOTH_WAYS, "content-length"]))
                await response.prepare(request)
                async for chunk in reply.content.iter_any():
                    await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            if not response.prepared:
                return _error(503, Unavailable(AWAY))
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
