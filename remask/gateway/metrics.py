"""The page at `/metrics`: the gateway's own series, and those of every replica of every model."""

import asyncio
import hmac
from collections.abc import Iterable, Sequence

from fastapi.security.utils import get_authorization_scheme_param
from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from remask.gateway.errors import ApiError
from remask.gateway.routing.models import Catalogue


def check_scraper(authorization: str, metrics_key: str, api_keys: Sequence[str]) -> None:
    """The totals show what every key does, so an API key reads them only if it is the only one."""
    if not (metrics_key or api_keys):
        return
    allowed = [metrics_key, *(api_keys if len(set(api_keys)) == 1 else ())]
    sent = get_authorization_scheme_param(authorization)[1].encode("latin-1")
    if not any(key and hmac.compare_digest(sent, key.encode()) for key in allowed):
        message = "send the server's --metrics-key, or its only API key: Authorization: Bearer KEY"
        raise ApiError(401, message, "invalid_api_key")


async def models_page(catalogue: Catalogue) -> bytes:
    """Each series gets the labels `model` and `replica`, unless it has them."""
    backends, merged = catalogue.distinct(), _Merged()
    pages = await asyncio.gather(*(backend.metrics() for backend in backends.values()))
    for model, by_replica in zip(backends, pages, strict=True):
        for replica, page in by_replica.items():
            merged.add(page, {"model": model, "replica": replica})
    return generate_latest(merged)


class _Merged(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}
        self._up = GaugeMetricFamily(
            "remask_gateway_replica_up",
            "Whether the replica answered this scrape",
            labels=["model", "replica"],
        )

    def add(self, page: str | None, labels: dict[str, str]) -> None:
        self._up.add_metric(list(labels.values()), page is not None)
        for family in text_string_to_metric_families(page or ""):
            # Triton's own request counters don't see what a decoupled model does.
            if family.name.startswith(("remask_", "nv_gpu_", "nv_cpu_")):
                samples = [each._replace(labels=labels | each.labels) for each in family.samples]
                family.samples = []
                self._families.setdefault(family.name, family).samples += samples

    def collect(self) -> Iterable[Metric]:
        return [self._up, *self._families.values()]
