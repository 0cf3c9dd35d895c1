"""Plans Triton's launch, starts it, and restarts it when a model dies or hangs.

Triton's own health check notices neither.
"""

import logging
import multiprocessing
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NamedTuple

from remask.config import EngineConfig
from remask.loading.devices import first_of_each_group, gpus_for
from remask.loading.selection import set_up
from remask.logs import log_style, show_our_log
from remask.serving.installation import ServerError
from remask.serving.server import TritonServer
from remask_client import Client, DeadlineExceeded, RemaskError

log = logging.getLogger(__name__)

_PROBE_EVERY_SECONDS = 1.0
_LEAST_HANG_SECONDS = 30.0
_MARGIN = 5  # times the slowest step that the engine expects
_TRIES = 3


class Launch(NamedTuple):
    description: str
    config: EngineConfig  # with every choice made, so that Triton's models repeat no search
    gpus: list[int]  # the first of each copy of the model
    seconds: float  # that planning took, which on a GPU includes loading the model


def plan_launch(config: EngineConfig) -> Launch:
    """Do the slow and fallible part of loading before Triton starts, where the user sees it."""
    if not gpus_for(config.device):
        return plan_here(config)
    # Plan in a child process: a process frees all of its GPU memory only when it exits.
    try:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, show_our_log, (log_style(),)) as pool:
            return pool.submit(plan_here, config).result()
    except BrokenProcessPool:
        raise ServerError("setting up the GPU crashed: try --runtime torch") from None


def plan_here(config: EngineConfig) -> Launch:
    began = time.monotonic()
    setup = set_up(config)
    bundle, choice = setup.bundle, setup.choice
    ranks = setup.limits.tensor_parallel_size
    gpus = first_of_each_group(config.device, ranks) if choice.gpu else []
    chosen = EngineConfig(
        bundle.path,
        runtime=choice.runtime,
        device="cuda" if gpus else "cpu",
        drafter=setup.drafter.path if setup.drafter else False,
        lora_modules=setup.lora_folders,
        **setup.limits.settings,
    )
    drafted = f", drafted by {setup.drafter.recipe.origin.model}" if setup.drafter else ""
    split = f", split over {ranks} ranks" if ranks > 1 else ""
    loras = f", with the LoRAs {', '.join(bundle.loras)}" if bundle.loras else ""
    description = f"{bundle.recipe.origin.model}: {choice}{split}{drafted}{loras}"
    return Launch(description, chosen, [gpu.number for gpu in gpus], time.monotonic() - began)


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
