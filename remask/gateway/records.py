"""What the gateway notes of each call of the API: a count, and a line with none of its text."""

import logging

from prometheus_client import CollectorRegistry, Counter

from remask.gateway.endpoints import ENDPOINTS

log = logging.getLogger(__name__)

HUNG_UP = 499  # as nginx has it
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
