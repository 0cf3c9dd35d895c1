"""Does the slow and fallible part of loading before Triton starts, where the user can watch it."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from typing import NamedTuple

from remask.config import EngineConfig
from remask.loading.devices import gpus_for
from remask.loading.selection import set_up
from remask.logs import log_style, show_our_log
from remask.serving.installation import ServerError


class Launch(NamedTuple):
    description: str
    config: EngineConfig  # with every choice made, so that Triton's models repeat no search
    gpus: list[int]
    seconds: float  # that planning took, which on a GPU includes loading the model


def plan_launch(config: EngineConfig) -> Launch:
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
    gpus = gpus_for(config.device) if choice.gpu else []
    chosen = EngineConfig(
        bundle.path,
        runtime=choice.runtime,
        device="cuda" if gpus else "cpu",
        drafter=setup.drafter.path if setup.drafter else False,
        **asdict(setup.limits),
    )
    drafted = f", drafted by {setup.drafter.recipe.origin.model}" if setup.drafter else ""
    description = f"{bundle.recipe.origin.model}: {choice}{drafted}"
    return Launch(description, chosen, [gpu.number for gpu in gpus], time.monotonic() - began)
