"""The log line and the counter for each call, and the page at `/metrics`."""

import asyncio
import hmac
import logging
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from fastapi.security.utils import get_authorization_scheme_param
from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from remask.gateway.endpoints import ENDPOINTS
from remask.gateway.errors import ApiError
from remask.gateway.routing.models import Catalogue

log = logging.getLogger(__name__)

HUNG_UP = 499  # nginx's status for a client that has gone
REGISTRY = CollectorRegistry()

_RESPONSES = Counter(
    "remask_gateway_responses", "Calls, by route and status", ["route", "status"], registry=REGISTRY
)
for _route in ENDPOINTS:  # a series that starts at 1 would have no rate
    for _status in (200, 429, 500, 503):
        _RESPONSES.labels(_route, _status)


def record(id_: str, path: str, status: int, seconds: float) -> None:
    if path in ENDPOINTS:
        _RESPONSES.labels(path, status).inc()
        log.info("request=%s route=%s status=%d seconds=%.3f", id_, path, status, seconds)


def check_scraper(authorization: str, metrics_key: str, api_keys: Sequence[str]) -> None:
    """Check a scraper's key. Metrics cover all tenants, so an API key works only if it is alone."""
    if not (metrics_key or api_keys):
        return
    allowed = [metrics_key, *(api_keys if len(set(api_keys)) == 1 else ())]
    sent = get_authorization_scheme_param(authorization)[1].encode("latin-1")
    if not any(key and hmac.compare_digest(sent, key.encode()) for key in allowed):
        message = "send the server's --metrics-key, or its only API key: Authorization: Bearer KEY"
        raise ApiError(401, message, "invalid_api_key")


async def models_page(catalogue: Catalogue) -> bytes:
    """Merge the metrics of all replicas, and label each series with its `model` and `replica`."""
    backends, families = catalogue.distinct(), dict[str, Metric]()
    pages = await asyncio.gather(*(backend.metrics() for backend in backends))
    meaning = "Whether the replica answered this scrape"
    up = GaugeMetricFamily("remask_gateway_replica_up", meaning, labels=["model", "replica"])
    for model, by_replica in zip(backends.values(), pages, strict=True):
        for replica, page in by_replica.items():
            up.add_metric([model, replica], page is not None)
            for family in _labelled_families(page or "", {"model": model, "replica": replica}):
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
    merged: Any = SimpleNamespace(collect=lambda: [up, *families.values()])
    return generate_latest(merged)


def _labelled_families(page: str, labels: dict[str, str]) -> Iterable[Metric]:
    for family in text_string_to_metric_families(page):
        # Triton's own request counters are left out: they don't count a decoupled model's work.
        if family.name.startswith(("remask_", "nv_gpu_", "nv_cpu_")):
            family.samples = [each._replace(labels=labels | each.labels) for each in family.samples]
            yield family
