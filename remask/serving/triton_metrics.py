"""Keeps our metrics on Triton's metrics port. Works only inside Triton."""

from collections.abc import Mapping
from typing import Any

import triton_python_backend_utils as pb_utils


class TritonRegistry:
    def __init__(self) -> None:
        self._families: dict[str, Any] = {}

    def add(
        self, name: str, kind: str, meaning: str, labels: Mapping[str, str], **options: Any
    ) -> Any:
        if name not in self._families:
            self._families[name] = pb_utils.MetricFamily(
                name=name, description=meaning, kind=getattr(pb_utils.MetricFamily, kind)
            )
        return self._families[name].Metric(labels=labels, **options)

    def close(self) -> None:
        self._families.clear()
