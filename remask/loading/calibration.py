"""Measures how large each matrix's inputs are on the model's own text, for an int4 export."""

import logging

import numpy as np

from remask.bundle.bundle import Bundle
from remask.config import CPU
from remask.engine.limits import Limits
from remask.errors import ModelError
from remask.loading.warmup import TASKS, exercise
from remask.runtimes.hardware import usable_cores
from remask.runtimes.native.runtime import NativeRuntime

log = logging.getLogger(__name__)

_CONTEXT, _ANSWER = 512, 16


def measure_inputs(bundle: Bundle) -> dict[str, np.ndarray]:
    """Each input's sum of squares. Only their ratios within a matrix matter."""
    limits = Limits(min(_CONTEXT, bundle.architecture.max_positions), len(TASKS), 0, 0, 1)
    try:
        runtime = NativeRuntime(
            bundle, limits.for_runtime(bundle, CPU.token_budget), usable_cores()
        )
    except ModelError as error:
        log.warning("The int4 weights are not calibrated, which doubles their error: %s", error)
        return {}
    squares = runtime.lowered.record_inputs()
    exercise(bundle, limits, runtime, max_tokens=_ANSWER)
    return {name: each for name, each in squares.items() if np.isfinite(each).all()}
