"""What the model's instances, one on each GPU, tell each other and the supervisor, through files.

Triton gives a request to any instance whose `execute` has returned, whatever that one has queued.
So an instance stays in `execute` while another has fewer requests in flight.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

_FAULT, _LOADS = "fault", "load-*"
_POLL_SECONDS = 0.002
_WIDTH = 10  # digits, so that a count is replaced by one write


class Instance:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._path = folder, folder / _LOADS.replace("*", name)
        self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._others: list[Path] | None = None
        self.show_load(0)

    def show_load(self, requests: int) -> None:
        os.pwrite(self._file, b"%0*d" % (_WIDTH, requests), 0)

    def wait_while_busier(self, own_load: Callable[[], int]) -> None:
        if self._others is None:  # all have started by the first request
            self._others = [path for path in self._folder.glob(_LOADS) if path != self._path]
        while any(int(path.read_bytes()) < own_load() for path in self._others):
            time.sleep(_POLL_SECONDS)

    def report_fault(self, fault: str) -> None:
        """A health probe reaches only one instance, which need not be this one."""
        (self._folder / _FAULT).write_text(fault, "utf-8")


def reported_fault(folder: Path) -> str | None:
    path = folder / _FAULT
    return path.read_text("utf-8") if path.exists() else None
