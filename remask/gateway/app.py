"""The gateway's routes."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from remask.gateway.apis.defaults import Defaults, WithDefaults
from remask.gateway.apis.fields import Object, read_json
from remask.gateway.apis.handler import Call, json_response
from remask.gateway.apis.llama_server import props
from remask.gateway.apis.refusals import unsupported
from remask.gateway.apis.store import ResponseStore
from remask.gateway.endpoints import ENDPOINTS
from remask.gateway.errors import ApiError
from remask.gateway.markdown import render_markdown
from remask.gateway.metrics import REGISTRY, check_scraper, models_page
from remask.gateway.middleware import Guard
from remask.gateway.routing.models import Catalogue
from remask.serving.access import Sites

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_PLAYGROUND = Path(__file__).parent / "playground"
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src 'self' data:"}
_USUAL_BODY_MB, _BODY_MB_WITH_IMAGES = 8, 48  # Triton takes 64
_MAY_HAVE_IMAGES = re.compile(rb'"(image|input_image|image_url|previous_response_id)"')
_MODEL_LISTS = ["/v1/models", *(f"/v1/{n}/completions/models" for n in ("chat", "fim", "edit"))]


@dataclass(frozen=True)
class Settings:
    api_keys: Sequence[str] = ()
    sites: Sites = field(default_factory=Sites)
    max_body_mb: float | None = None
    response_store_mb: float = 64
    metrics_key: str = ""
    root_path: str = ""
    defaults: Defaults = field(default_factory=Defaults)
    tracer: "Tracer | None" = None


def create_app(catalogue: Catalogue, settings: Settings) -> FastAPI:
    catalogue = _wrapped(catalogue, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await catalogue.close()

    # FastAPI's own documentation pages would load scripts from a CDN.
    app = FastAPI(
        title="Remask", version=version("remask"), lifespan=lifespan, docs_url=None, redoc_url=None
    )
    app.servers = [{"url": settings.root_path}] if settings.root_path else []
    store = ResponseStore(int(settings.response_store_mb * 2**20))

    async def answer(request: Request) -> Response:
        body = await request.body()
        given = read_json(body)  # of any content type: `curl -d` calls it a form
        await catalogue.learn_of(given)
        model, reads_images = given.get("model") if isinstance(given, dict) else None, False
        if isinstance(model, str | None) and _MAY_HAVE_IMAGES.search(body):
            reads_images = await catalogue.reads_images(model)
        id_, api_key = request.scope["request_id"], request.scope["api_key"]
        call = Call(settings.defaults.fill(given), id_, api_key, catalogue, store, reads_images)
        return await ENDPOINTS[request.scope["route"].path].answer(call)

    for path, endpoint in ENDPOINTS.items():
        content = {"application/json": {"schema": endpoint.body.model_json_schema()}}
        described = {"requestBody": {"required": True, "content": content}}
        app.post(path, summary=endpoint.summary, openapi_extra=described)(answer)
    _add_stored_responses(app, store)
    _add_listings(app, catalogue)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return FileResponse(_PLAYGROUND / "index.html", headers=_PAGE_HEADERS)

    @app.put("/markdown", include_in_schema=False)
    async def markdown(request: Request) -> Response:
        return json_response(
            await asyncio.to_thread(render_markdown, read_json(await request.body()))
        )

    @app.get("/metrics", include_in_schema=False)
    async def metrics(request: Request, only: str = "") -> Response:
        sent = request.headers.get("authorization", "")
        check_scraper(sent, settings.metrics_key, settings.api_keys)
        models = b"" if only == "gateway" else await models_page(catalogue)
        return Response(generate_latest(REGISTRY) + models, media_type=CONTENT_TYPE_LATEST)

    @app.get("/props", summary="A model's settings, in llama-server's API")
    async def show_props(model: str | None = None) -> Object:
        await catalogue.learn_of({"model": model})
        return await props(catalogue, settings.defaults, model)

    @app.get("/version", summary="Remask's version")
    async def show_version() -> Object:
        return {"version": app.version}

    app.mount("/playground", StaticFiles(directory=_PLAYGROUND))
    app.add_exception_handler(HTTPException, _refuse)  # `Guard` answers every other error
    if settings.tracer:
        from remask.gateway.tracing import JoinTraces

        app.add_middleware(JoinTraces)
    most_bytes = partial(_most_bytes, catalogue, settings.max_body_mb)
    app.add_middleware(Guard, settings.api_keys, most_bytes, settings.sites, settings.root_path)
    if settings.sites.origins:  # outside the guard, since a browser's preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.sites.origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    return app


async def _most_bytes(catalogue: Catalogue, megabytes: float | None, size: int) -> int:
    """The limit for a body of this size. The models are asked only if that depends on them."""
    if megabytes is None and size > _USUAL_BODY_MB * 2**20:
        asked = map(catalogue.reads_images, catalogue.backends)
        if True in await asyncio.gather(*asked, return_exceptions=True):
            megabytes = _BODY_MB_WITH_IMAGES
    return int((megabytes or _USUAL_BODY_MB) * 2**20)


def _wrapped(catalogue: Catalogue, settings: Settings) -> Catalogue:
    """Wrap each backend in the defaults and any tracing. Aliases still share one backend."""
    wrapped = {}
    for backend, name in catalogue.distinct().items():
        inner = backend
        if settings.tracer:
            from remask.gateway.tracing import Traced  # the SDK is slow to import

            inner = Traced(backend, name, settings.tracer)
        wrapped[backend] = WithDefaults(inner, settings.defaults)
    return Catalogue({name: wrapped[each] for name, each in catalogue.backends.items()})


def _add_listings(app: FastAPI, catalogue: Catalogue) -> None:
    async def list_models() -> Object:
        found = await catalogue.entries()
        page = {"has_more": False, "first_id": found[0]["id"], "last_id": found[-1]["id"]}
        return {"object": "list", "data": found, **page}

    for path in _MODEL_LISTS:
        app.get(path, summary="List the models")(list_models)

    @app.get("/v1/models/{model:path}", summary="Describe a model")
    async def describe_model(model: str) -> Object:
        return await catalogue.entry(model)

    @app.get("/ping", summary="/health, under SageMaker's name")
    @app.post("/ping", summary="/health, under SageMaker's name")
    @app.get("/health", summary="Whether a model's loop answers")
    async def health() -> Object:
        await list_models()
        return {"status": "ok"}

    @app.get("/health/live", summary="Whether the gateway itself runs")
    async def live() -> Object:
        return {"status": "ok"}


def _add_stored_responses(app: FastAPI, store: ResponseStore) -> None:
    @app.get("/v1/responses/{response_id}", summary="Give a stored response")
    async def retrieve(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise unsupported("stream", "a stored response can't be streamed again")
        return json_response(store.get(request.scope["api_key"], response_id)[0])

    @app.delete("/v1/responses/{response_id}", summary="Delete a stored response")
    async def delete(response_id: str, request: Request) -> Object:
        store.delete(request.scope["api_key"], response_id)
        return {"id": response_id, "object": "response", "deleted": True}


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = ApiError.of(error)
    if refusal.status in (404, 405):
        route = f"{request.method} {request.scope['path'][:100]}"
        advice = "It serves text generation: /openapi.json lists the routes"
        refusal = ApiError(refusal.status, f"Remask has no route {route}. {advice}", "unknown_url")
    response = refusal.response(request.scope)
    response.headers.update(getattr(error, "headers", None) or {})
    return response
