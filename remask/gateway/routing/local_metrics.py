"""Keeps an engine's metrics in this process, where there is no Triton to keep them."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

_KINDS = {"COUNTER": Counter, "GAUGE": Gauge, "HISTOGRAM": Histogram}


class LocalRegistry:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._families: dict[str, Any] = {}

    def add(
        self, name: str, kind: str, meaning: str, labels: Mapping[str, str], **options: Any
    ) -> Any:
        if name not in self._families:
            make = _KINDS[kind]
            self._families[name] = make(name, meaning, labels, registry=self._registry, **options)
        metric = self._families[name].labels(**labels) if labels else self._families[name]
        if kind == "HISTOGRAM":
            return metric
        return SimpleNamespace(increment=metric.inc, set=getattr(metric, "set", None))

    def page(self) -> str:
        return generate_latest(self._registry).decode()

    def close(self) -> None:
        self._families.clear()
