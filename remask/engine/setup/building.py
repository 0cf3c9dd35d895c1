"""A TensorRT runtime, on an engine that has been built and checked against PyTorch."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from remask.engine.limits import GPU, Limits
from remask.engine.setup.devices import open_device
from remask.engine.setup.exercise import ROWS
from remask.engine.setup.parity import compare, judge
from remask.runtimes.device import Device
from remask.runtimes.gpus import Gpu
from remask.runtimes.pytorch import TorchRuntime
from remask.runtimes.tensorrt import TensorRTRuntime, profiles_for
from remask_build import ensure_engine
from remask_export import Bundle

log = logging.getLogger(__name__)


def open_tensorrt(
    trt: Any, bundle: Bundle, limits: Limits, gpu: Gpu, device: Device, rebuild: bool
) -> TensorRTRuntime:
    def accept(path: Path) -> None:
        few = replace(limits, max_batch=min(ROWS, limits.max_batch))  # both must fit at once
        extent = few.extent(bundle, GPU.positions)
        own = open_device(gpu)  # its pool of graph memory ends with the last of these graphs
        candidate = TensorRTRuntime(trt, path, bundle, extent, own)
        agreement = compare(bundle, few, TorchRuntime(bundle, extent, own), candidate)
        log.info("Accepted: %s", judge(agreement, bundle.recipe.precision))

    extent = limits.extent(bundle, GPU.positions)
    name = "{} (SM {}.{})".format(gpu.name, *gpu.capability)
    with device.active():  # TensorRT builds for the current device
        path = ensure_engine(trt, bundle, profiles_for(extent), name, accept, rebuild)
    device.free_memory()  # hands back what the check used
    return TensorRTRuntime(trt, path, bundle, extent, device)
