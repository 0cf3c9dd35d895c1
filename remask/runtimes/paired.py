"""A target's runtime that also writes a head's context, to the same slots of the head's pool."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast, runtime_checkable

from remask.forward import ForwardBatch
from remask.runtimes.base import AheadRuntime, Runtime
from remask.sampling import SamplingRequest, SamplingResult

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 60


class TappedRuntime(Runtime, Protocol):
    # For the last batch, the residual stream after each tapped layer: [positions, taps * hidden].
    features: Any


class HeadRuntime(Runtime, Protocol):
    def write_context(self, batch: ForwardBatch, features: Any) -> None:
        """Write each layer's keys and values for the positions that the target has just run."""


@runtime_checkable
class InStepHead(Protocol):
    def join_steps_of(self, target: Any) -> None:
        """From now on the target's own steps write the context, inside their CUDA graphs."""


class PairedRuntime:
    """Whatever happens to a page happens in both pools, so they share one set of block tables."""

    def __init__(self, target: TappedRuntime, head: HeadRuntime) -> None:
        self.target, self.head, self._logged = target, head, -float("inf")
        self.name, self.limits, self.layout = target.name, target.limits, target.layout
        self.runs_ahead = target.runs_ahead
        self.is_asynchronous, self.kernels = target.is_asynchronous, target.kernels
        self._is_in_step = isinstance(head, InStepHead)
        if isinstance(head, InStepHead):
            head.join_steps_of(target)

    def __str__(self) -> str:
        return str(self.target)

    def run(self, batch: ForwardBatch) -> Any:
        logits = self.target.run(batch)
        try:
            if not self._is_in_step:
                self.head.write_context(batch, self.target.features)
        except Exception:
            self._log_failure()
        return logits

    def sample(self, logits: Any, requests: Sequence[SamplingRequest]) -> list[SamplingResult]:
        return self.target.sample(logits, requests)

    def sample_later(
        self, requests: Sequence[SamplingRequest]
    ) -> Callable[[], list[SamplingResult]]:
        return cast("AheadRuntime", self.target).sample_later(requests)

    def copy_page(self, source: int, target: int) -> None:
        self.target.copy_page(source, target)
        try:
            self.head.copy_page(source, target)
        except Exception:
            self._log_failure()

    def clear_pages(self, pages: Sequence[int]) -> None:
        self.target.clear_pages(pages)
        try:
            self.head.clear_pages(pages)
        except Exception:
            self._log_failure()

    def _log_failure(self) -> None:
        if time.monotonic() > self._logged + _LOG_EVERY_SECONDS:
            self._logged = time.monotonic()
            log.exception("The draft head's context wasn't written, so its drafts will be worse")
