"""What TensorRT says while it works: its log and its progress."""

import logging
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

log = logging.getLogger(__name__)


@cache
def logger_for(trt: Any) -> Any:
    """TensorRT keeps the first logger of a process, and ignores later ones."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.lines: deque[str] = deque(maxlen=1000)
            self.errors: deque[str] = deque(maxlen=3)

        def log(self, severity: Any, message: str) -> None:
            kinds = trt.ILogger.Severity
            if severity != kinds.VERBOSE:
                self.lines.append(message)
                log.debug("TensorRT: %s", message)
            if severity in (kinds.ERROR, kinds.INTERNAL_ERROR):
                self.errors.append(message)

    return Logger()


def progress_monitor(trt: Any, show: Callable[[str], None]) -> Any:
    """Reports the steps of the two outermost levels of a build's phases."""

    class Monitor(trt.IProgressMonitor):
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self._open: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self._open[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in list(self._open)[:2]:
                show(f"{phase_name}: {step + 1} of {self._open[phase_name]}")
            return True

        def phase_finish(self, phase_name: str) -> None:
            self._open.pop(phase_name, None)

    return Monitor()
