"""Does the slow and fallible part of loading before Triton starts, where the user can watch it."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from typing import Any, NamedTuple

from remask.loading.devices import gpus_for
from remask.loading.selection import choose
from remask.logs import log_style, show_our_log
from remask.serving.installation import ServerError


class Launch(NamedTuple):
    description: str
    settings: dict[str, Any]  # which lead `Engine.load` straight to the same result
    gpus: list[int]
    seconds: float  # that planning took, which on a GPU includes loading the model


def plan_launch(model: str | None, options: dict[str, Any]) -> Launch:
    if not gpus_for(options["device"]):
        return plan_here(model, options)
    # In a process of its own, since only its end gives all of the GPU's memory back.
    try:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, show_our_log, (log_style(),)) as pool:
            return pool.submit(plan_here, model, options).result()
    except BrokenProcessPool:
        raise ServerError("setting up the GPU crashed: try --runtime torch") from None


def plan_here(model: str | None, options: dict[str, Any]) -> Launch:
    began = time.monotonic()
    setup = choose(model, **options)
    bundle, choice = setup.bundle, setup.choice
    gpus = gpus_for(options["device"]) if choice.gpu else []
    settings = {"model": bundle.path, "runtime": choice.runtime, **asdict(setup.limits)}
    settings["drafter"] = setup.drafter.path if setup.drafter else False
    settings["device"] = "cuda" if gpus else "cpu"
    drafted = f", drafted by {setup.drafter.recipe.origin.model}" if setup.drafter else ""
    description = f"{bundle.recipe.origin.model}: {choice}{drafted}"
    return Launch(description, settings, [gpu.number for gpu in gpus], time.monotonic() - began)
