"""FP8's activation scales, from the largest inputs that the model meets in its own text."""

import logging
from pathlib import Path
from typing import Any

from remask.engine.limits import GPU, Limits
from remask.loading.devices import open_device
from remask.loading.exercise import SEQUENCES, exercise
from remask.loading.models import prepare_bundle
from remask.runtimes.gpus import Gpu, find_gpus
from remask_export import Bundle

log = logging.getLogger(__name__)

# A float keeps its precision under a larger scale, so room for larger inputs costs nearly nothing.
_HEADROOM = 2.0
_CONTEXT = 512


def prepare_calibrated(
    model: str | Path | None,
    precision: str | None,
    gpu: Gpu | None = None,
    output: Path | None = None,
    memory: int | None = None,
    **options: Any,
) -> Bundle:
    """`prepare_bundle`, for FP8 as well. That exports the bf16 bundle first, and runs it."""

    def calibrate() -> dict[str, float]:
        plain = prepare_bundle(model, precision="bf16", **options)
        return find_peaks(plain, gpu or next(iter(find_gpus()), None))

    return prepare_bundle(
        model, precision=precision, output=output, memory=memory, calibrate=calibrate, **options
    )


def find_peaks(bundle: Bundle, gpu: Gpu | None) -> dict[str, float]:
    device = open_device(gpu)
    from remask.runtimes.pytorch import TorchRuntime

    log.info("Calibrating FP8 on the model's own answers")
    limits = Limits(min(_CONTEXT, bundle.architecture.max_positions), SEQUENCES, 0, 0, 1)
    runtime = TorchRuntime(bundle, limits.for_runtime(bundle, GPU.token_budget), device)
    peaks: dict[str, Any] = {}

    def observe(name: str, x: Any) -> None:
        peak = x.abs().amax()
        peaks[name] = peak.maximum(peaks.get(name, peak))

    runtime.captures, runtime.network.observe = False, observe  # a replay would call no hook
    exercise(bundle, limits, runtime)
    return {name: _HEADROOM * float(peak) for name, peak in peaks.items()}
