"""A target's runtime that also writes a head's context, to the same slots of the head's pool."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from remask.forward import ForwardBatch
from remask.logs import throttled
from remask.runtimes.base import Runtime

log = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 60


class HeadRuntime(Runtime, Protocol):
    def write_context(self, batch: ForwardBatch, features: Any) -> None:
        """Write each layer's keys and values for the positions that the target has just run."""


@runtime_checkable
class InStepHead(Protocol):
    def join_steps_of(self, target: Any) -> None:
        """From now on the target's own steps write the context, inside their CUDA graphs."""


class PairedRuntime:
    """Whatever happens to a page happens in both pools, so they share one set of block tables."""

    def __init__(self, target: Runtime, head: HeadRuntime) -> None:
        self.target, self.head = target, head
        self._log_failure = throttled(log.exception, _LOG_EVERY_SECONDS)
        self._is_in_step = isinstance(head, InStepHead)
        if isinstance(head, InStepHead):
            head.join_steps_of(target)

    def __str__(self) -> str:
        return str(self.target)

    def __getattr__(self, name: str) -> Any:
        """Its limits, its layout and its sampling are the target's."""
        return getattr(self.target, name)

    def run(self, batch: ForwardBatch) -> Any:
        logits = self.target.run(batch)
        if not self._is_in_step:
            self._try(lambda: self.head.write_context(batch, self.target.features))
        return logits

    def copy_page(self, source: int, target: int) -> None:
        self.target.copy_page(source, target)
        self._try(lambda: self.head.copy_page(source, target))

    def clear_pages(self, pages: Sequence[int]) -> None:
        self.target.clear_pages(pages)
        self._try(lambda: self.head.clear_pages(pages))

    def _try(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception:
            self._log_failure("The draft head's context wasn't written, so it will draft worse")
