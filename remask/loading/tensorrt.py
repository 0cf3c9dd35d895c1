"""TensorRT engines that have been built, and checked and timed against `torch`."""

import json
import logging
import statistics
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from remask.bundle.bundle import Bundle
from remask.bundle.files import read_json
from remask.config import GPU
from remask.engine.latency import time_pass
from remask.engine.limits import Limits
from remask.errors import ModelError
from remask.forward import MAX_DRAFT_WIDTH
from remask.loading.devices import open_device
from remask.loading.parity import Recorder, judge
from remask.loading.warmup import SEQUENCES, exercise
from remask.runtimes.gpu.ops import TorchRuntime
from remask.runtimes.gpu.runtime import GpuRuntime
from remask.runtimes.gpu.tensorrt import TensorRTRuntime, profiles_for
from remask.runtimes.hardware import Gpu
from remask_build import ensure_engine

log = logging.getLogger(__name__)

_CHECK_CONTEXT = 512
_TIMED_STEPS = 7


def checked_engines(trt: Any, bundle: Bundle, limits: Limits, gpu: Gpu, rebuild: bool) -> Path:
    def accept(path: Path) -> None:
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
    device = open_device(gpu)
    device.free_memory()  # TensorRT can't use what PyTorch has cached
    with device.active():  # TensorRT builds for the current device
        path = ensure_engine(trt, bundle, profiles_for(sizes), name, accept, rebuild)
    device.free_memory()
    return path


def torch_is_faster(engines: Path) -> bool:
    """Whether `torch` beat these engines on one stream's step, when they were built."""
    with suppress(ModelError, KeyError):
        timings = read_json(_timings_of(engines))
        is_faster: bool = timings["torch"] < timings["tensorrt"]
        log.info("A step took %(tensorrt).2f ms on TensorRT and %(torch).2f ms on torch", timings)
        return is_faster
    return False


def _check(trt: Any, path: Path, bundle: Bundle, limits: Limits, gpu: Gpu) -> None:
    """The runtimes take turns, since the weights may fit only once.

    Each has a device of its own, whose pool of graph memory ends with its graphs.
    """
    sizes = limits.for_runtime(bundle, GPU.token_budget)
    recorder: Any = Recorder(TorchRuntime(bundle, sizes, open_device(gpu)), bundle)
    timings = {"torch": _milliseconds(recorder.reference)}
    exercise(bundle, limits, recorder)
    recorder.release()
    device = open_device(gpu)
    device.free_memory()
    candidate = TensorRTRuntime(trt, path, bundle, sizes, device)
    timings["tensorrt"] = _milliseconds(candidate)
    log.info("Accepted: %s", judge(recorder.compare(candidate), bundle.recipe.precision))
    _timings_of(path).write_text(json.dumps(timings), "utf-8")
    if bundle.recipe.precision == "fp8":
        names = [name for name, _ in bundle.tensors() if ".experts." not in name]
        wanted, found = sum(name.endswith(".codes") for name in names), candidate.fp8_products()
        if found < wanted:
            log.warning("TensorRT multiplies only %d of %d FP8 matrices in FP8", found, wanted)


def _milliseconds(runtime: GpuRuntime) -> float:
    """The time of one stream's step, as a CUDA graph."""
    runtime.capture_graphs()
    return 1000 * statistics.median(
        time_pass(runtime, MAX_DRAFT_WIDTH) for _ in range(_TIMED_STEPS)
    )


def _timings_of(engines: Path) -> Path:
    return engines.with_suffix(".json")
