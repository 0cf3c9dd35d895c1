"""Restarts Triton when a model dies or hangs, which Triton's own health check doesn't notice."""

import logging
import threading
import time
from collections.abc import Callable

from remask.serving.installation import ServerError
from remask.serving.launch import Launch
from remask.serving.server import TritonServer
from remask_client import Client, DeadlineExceeded, RemaskError

log = logging.getLogger(__name__)

_PROBE_EVERY_SECONDS = 1.0
_LEAST_HANG_SECONDS = 30.0
_MARGIN = 5  # times the slowest step that the engine expects
_TRIES = 3


class Supervisor:
    """Call it from the thread that owns the server."""

    def __init__(self, triton: TritonServer, launch: Launch, hang_timeout: float | None) -> None:
        self._triton, self._launch, self._hang_timeout = triton, launch, hang_timeout
        self._watch: _Watch | None = None

    def start(self, give_up: Callable[[], bool] = lambda: False) -> None:
        launch = self._launch
        self._triton.start(launch.config, launch.gpus, give_up, launch.seconds)
        self._watch = _Watch(self._triton.client(), self._hang_timeout)

    def check(self, give_up: Callable[[], bool]) -> None:
        """Restart Triton if it needs that. Killing it is what fails the requests in flight."""
        if not (fault := self._triton.fault() or (self._watch and self._watch.fault)):
            return
        for _ in range(_TRIES):
            self.stop_watching()
            self._triton.kill()
            if give_up():
                return
            log.error("Restarting Triton: %s", fault)
            try:
                self.start(give_up)
            except ServerError as error:
                fault = str(error)
                time.sleep(1)
            else:
                log.warning("Triton is back")
                return
        raise ServerError(f"Triton could not be restarted: {fault}")

    def stop_watching(self) -> None:
        if self._watch:
            self._watch.stopped.set()
        self._watch = None


class _Watch:
    """Probes the engine's loop every second, and sets `fault` if it hangs or has ended."""

    def __init__(self, client: Client, hang_timeout: float | None) -> None:
        self.fault: str | None = None
        self.stopped = threading.Event()
        threading.Thread(target=self._run, args=[client, hang_timeout], daemon=True).start()

    def _run(self, client: Client, hang_timeout: float | None) -> None:
        patience = hang_timeout or _LEAST_HANG_SECONDS
        with client:
            try:
                while not self.stopped.is_set():
                    slowest = client.describe(patience)["slowest_step"]
                    patience = hang_timeout or max(_LEAST_HANG_SECONDS, _MARGIN * slowest)
                    self.stopped.wait(_PROBE_EVERY_SECONDS)
            except DeadlineExceeded:
                self.fault = f"the loop gave no answer in {patience:.0f} s (see --hang-timeout)"
            except RemaskError as error:
                self.fault = f"the loop has ended ({error})"
