"""A TensorRT runtime, on engines that have been built and checked against PyTorch."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from remask.engine.limits import GPU, Limits
from remask.loading.devices import open_device
from remask.loading.exercise import SEQUENCES
from remask.loading.parity import compare, judge
from remask.runtimes.device import Device
from remask.runtimes.gpus import Gpu
from remask.runtimes.pytorch import TorchRuntime
from remask.runtimes.tensorrt import TensorRTRuntime, profiles_for
from remask_build import ensure_engine
from remask_export import Bundle

log = logging.getLogger(__name__)

_CHECK_CONTEXT = 512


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
            kv_cache_mb=None,
        )
        sizes = small.for_runtime(bundle, GPU.token_budget)
        own = open_device(gpu)  # its pool of graph memory ends with the last of these graphs
        candidate = TensorRTRuntime(trt, path, bundle, sizes, own)
        agreement = compare(bundle, small, TorchRuntime(bundle, sizes, own), candidate)
        log.info("Accepted: %s", judge(agreement, bundle.recipe.precision))

    sizes = limits.for_runtime(bundle, GPU.token_budget)
    name = "{} (SM {}.{})".format(gpu.name, *gpu.capability)
    with device.active():  # TensorRT builds for the current device
        path = ensure_engine(trt, bundle, profiles_for(sizes), name, accept, rebuild)
    device.free_memory()  # hands back what the check used
    return TensorRTRuntime(trt, path, bundle, sizes, device, taps)
