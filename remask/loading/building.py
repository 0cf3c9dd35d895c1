"""A TensorRT runtime, on engines that have been built, and checked and timed against `torch`."""

import json
import logging
import re
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from remask.engine.latency import time_pass
from remask.engine.limits import GPU, Limits
from remask.forward import MAX_DRAFT_WIDTH
from remask.loading.devices import open_device
from remask.loading.exercise import SEQUENCES, exercise
from remask.loading.parity import Recorder, judge
from remask.runtimes.buffered import BufferedRuntime
from remask.runtimes.device import Device
from remask.runtimes.gpus import Gpu
from remask.runtimes.pytorch import TorchRuntime
from remask.runtimes.tensorrt import TensorRTRuntime, profiles_for
from remask_build import ensure_engine
from remask_export import Bundle, ModelError
from remask_export.files import read_json

log = logging.getLogger(__name__)

_CHECK_CONTEXT = 512
_TIMED_STEPS = 7
_WORTH_SAYING = 1.05  # times the other runtime's speed


def open_tensorrt(
    trt: Any,
    bundle: Bundle,
    limits: Limits,
    gpu: Gpu,
    device: Device,
    rebuild: bool,
    taps: Sequence[int] = (),
) -> TensorRTRuntime:
    def accept(path: Path) -> None:
        # Two runtimes must fit at once, so each gets a small KV cache.
        small = replace(
            limits,
            max_context=min(_CHECK_CONTEXT, limits.max_context),
            max_batch=min(SEQUENCES, limits.max_batch),
            prefix_cache_mb=0,
            kv_cache_mb=None,
        )
        _check(trt, path, bundle, small, gpu)

    sizes = limits.for_runtime(bundle, GPU.token_budget)
    name = "{} (SM {}.{})".format(gpu.name, *gpu.capability)
    with device.active():  # TensorRT builds for the current device
        path = ensure_engine(trt, bundle, profiles_for(sizes), name, accept, rebuild)
    with suppress(ModelError):
        _advise(read_json(_timings_of(path)))
    device.free_memory()  # hands back what the check used
    return TensorRTRuntime(trt, path, bundle, sizes, device, taps)


def _check(trt: Any, path: Path, bundle: Bundle, limits: Limits, gpu: Gpu) -> None:
    sizes = limits.for_runtime(bundle, GPU.token_budget)
    device = open_device(gpu)  # its pool of graph memory ends with the last of these graphs
    reference = TorchRuntime(bundle, sizes, device)
    candidate = TensorRTRuntime(trt, path, bundle, sizes, device)
    timings = {each.name: _milliseconds(each) for each in (reference, candidate)}
    recorder: Any = Recorder(reference, bundle)
    exercise(bundle, limits, recorder)
    log.info("Accepted: %s", judge(recorder.compare(candidate), bundle.recipe.precision))
    _timings_of(path).write_text(json.dumps(timings), "utf-8")
    is_fp8 = bundle.recipe.precision == "fp8"
    if is_fp8 and not re.search("fp8|e4m3", candidate.layers(in_detail=True), re.IGNORECASE):
        log.warning("TensorRT lists no FP8 operand, so its products may run in 16 bits")


def _milliseconds(runtime: BufferedRuntime) -> float:
    """Of one stream's step, as a CUDA graph."""
    runtime.capture_graphs()
    return 1000 * statistics.median(
        time_pass(runtime, MAX_DRAFT_WIDTH) for _ in range(_TIMED_STEPS)
    )


def _advise(timings: dict[str, float]) -> None:
    if timings.keys() == {"tensorrt", "torch"}:
        message = "A step took %(tensorrt).2f ms on TensorRT and %(torch).2f ms on torch"
        if timings["tensorrt"] > _WORTH_SAYING * timings["torch"]:
            log.warning(f"{message}, so `--runtime torch` is faster here", timings)
        else:
            log.info(message, timings)


def _timings_of(engines: Path) -> Path:
    return engines.with_suffix(".json")
