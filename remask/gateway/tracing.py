"""An OpenTelemetry span for each generation, with vLLM's names and none of its text."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from opentelemetry import context, propagate
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, Tracer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from remask.gateway.routing.backends import Backend, Wrapper
from remask.serving.installation import ServerError
from remask_client import Cancelled, RemaskError, Request, Update

_HTTP_PATH = "/v1/traces"


def open_tracer(endpoint: str) -> Tracer:
    """A tracer that exports spans in batches from a background thread, and at exit."""
    name = os.environ.get("OTEL_SERVICE_NAME") or "remask"
    provider = TracerProvider(resource=Resource.create({SERVICE_NAME: name}))
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    return provider.get_tracer("remask")


def _exporter(endpoint: str) -> SpanExporter:
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or ("http/protobuf" if endpoint.endswith(_HTTP_PATH) else "grpc")
    )
    if protocol == "grpc":
        return OverGrpc(endpoint, insecure=not endpoint.startswith("https://"))
    if protocol == "http/protobuf":
        return OverHttp(endpoint)
    raise ServerError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol}")


class JoinTraces:
    """Makes a request's spans children of the one that its `traceparent` header names."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = context.attach(propagate.extract(Headers(raw=scope.get("headers", []))))
        try:
            await self._app(scope, receive, send)
        finally:
            context.detach(token)


class Traced(Wrapper):
    def __init__(self, backend: Backend, model: str, tracer: Tracer) -> None:
        super().__init__(backend)
        self._model, self._tracer = model, tracer

    async def call(self, request: Request, stream: bool) -> AsyncGenerator[Update, None]:
        span = self._tracer.start_span("llm_request", kind=SpanKind.SERVER)
        began, first, last, code = time.monotonic(), None, Update(), None
        try:  # always as a stream, or the first token's time would be unknown
            async with aclosing(self._backend.call(request, True)) as updates:
                async for last in updates:
                    first = first or time.monotonic() - began
                    yield last
        except (asyncio.CancelledError, GeneratorExit):
            code = None if last.finish_reason else Cancelled.code
            raise
        except Exception as error:  # its message can quote the request
            code = error.code if isinstance(error, RemaskError) else RemaskError.code
            span.set_status(StatusCode.ERROR, code)
            raise
        finally:
            facts = {
                "gen_ai.request.id": request.request_id,
                "gen_ai.request.max_tokens": None if request.open_ended else request.max_tokens,
                "gen_ai.request.temperature": request.temperature,
                "gen_ai.request.top_p": request.top_p,
                "gen_ai.response.model": self._model,
                "gen_ai.usage.prompt_tokens": last.prompt_tokens,
                "gen_ai.usage.completion_tokens": last.completion_tokens,
                "gen_ai.latency.time_in_queue": last.queue_seconds,
                "gen_ai.latency.time_to_first_token": first,
                "gen_ai.latency.e2e": time.monotonic() - began,
                "error.type": code,
            }
            span.set_attributes({key: value for key, value in facts.items() if value is not None})
            span.end()
