"""The gateway's routes."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from remask.gateway.bodies import Object
from remask.gateway.catalogue import Catalogue
from remask.gateway.errors import ApiError
from remask.gateway.exchange import ROUTES, Exchange, Route
from remask.gateway.guard import Guard, bearer_key
from remask.gateway.records import REGISTRY
from remask_client import RemaskError

_PLAYGROUND = Path(__file__).parent / "playground"
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src 'self' data:"}
_MODEL_LISTS = ["/v1/models", *(f"/v1/{n}/completions/models" for n in ("chat", "fim", "edit"))]


@dataclass(frozen=True)
class Settings:
    api_keys: Sequence[str] = ()
    cors_origins: Sequence[str] = ()
    max_body_mb: float = 8


def create_app(catalogue: Catalogue, settings: Settings) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await catalogue.close()

    # FastAPI's own documentation pages would load scripts from a CDN.
    app = FastAPI(
        title="Remask", version=version("remask"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    for path, route in ROUTES.items():
        content = {"application/json": {"schema": route.body.model_json_schema()}}
        described = {"requestBody": {"required": True, "content": content}}
        app.post(path, summary=route.summary, openapi_extra=described)(_answerer(route, catalogue))
    _add_listings(app, catalogue)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return FileResponse(_PLAYGROUND / "index.html", headers=_PAGE_HEADERS)

    @app.get("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        return Response(generate_latest(REGISTRY), media_type=CONTENT_TYPE_LATEST)

    app.mount("/playground", StaticFiles(directory=_PLAYGROUND))
    for kind in (ApiError, RemaskError, HTTPException, ValidationError):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, settings.api_keys, int(settings.max_body_mb * 2**20))
    if settings.cors_origins:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


def _add_listings(app: FastAPI, catalogue: Catalogue) -> None:
    async def list_models() -> Object:
        """A model that can't be reached is left out, unless that goes for all."""
        asked = map(catalogue.entry, catalogue.backends)
        entries = await asyncio.gather(*asked, return_exceptions=True)
        found = [entry for entry in entries if isinstance(entry, dict)]
        if not found and isinstance(entries[0], BaseException):
            raise entries[0]
        return {"object": "list", "data": found}

    for path in _MODEL_LISTS:
        app.get(path, summary="List the models")(list_models)

    @app.get("/v1/models/{model:path}", summary="Describe a model")
    async def describe_model(model: str) -> Object:
        return await catalogue.entry(model)

    @app.get("/health", summary="Whether a model's loop answers")
    async def health() -> Object:
        await list_models()
        return {"status": "ok"}

    @app.get("/health/live", summary="Whether the gateway itself runs")
    async def live() -> Object:
        return {"status": "ok"}


def _answerer(route: Route, catalogue: Catalogue) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        try:  # whatever the content type says: `curl -d` calls it a form
            given = json.loads(await request.body())
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        id_, api_key = request.scope["request_id"], bearer_key(request.headers)
        exchange = Exchange(route, given, catalogue, id_, api_key)
        if exchange.body.stream:
            return _EventStream(exchange.chunks())
        return JSONResponse(await exchange.reply())

    return answer


class _EventStream(Response):
    """Nothing is sent until the first chunk is there, so that a refusal still has its status."""

    def __init__(self, chunks: AsyncGenerator[list[Object], None]) -> None:
        self._chunks, self.background = chunks, None
        self.status_code, self.media_type = 200, "text/event-stream"
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: Sequence[Any]) -> None:
            # In ASCII: clients that split lines at U+2028 or U+0085 would cut an event in two.
            body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await write(first)
            try:
                async for events in chunks:
                    await write(events)
            except Exception as error:
                await write([ApiError.of(error).body()])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _refuse(_: Request, error: Exception) -> Response:
    response = ApiError.of(error).response()
    response.headers.update(getattr(error, "headers", None) or {})
    return response
