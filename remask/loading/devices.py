"""The devices and optional libraries that a runtime needs, or why they can't be had."""

import importlib
import re
from typing import TYPE_CHECKING, Any

from remask.errors import ModelError
from remask.runtimes.gpus import Gpu, find_gpus

if TYPE_CHECKING:
    from remask.runtimes.gpu.device import Device


def gpus_for(device: str | None) -> list[Gpu]:
    """Those that `device` stands for: with None, any that there are."""
    if device == "cpu":
        return []
    if device is not None and not re.fullmatch(r"cuda(:\d+)?", device):
        raise ModelError(f"unknown device {device}: use cpu, cuda or cuda:N")
    gpus = [gpu for gpu in find_gpus() if device in (None, "cuda", f"cuda:{gpu.number}")]
    if device and not gpus:
        raise ModelError(f"{device} was asked for, but there is no such GPU: see `remask doctor`")
    return gpus


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise ModelError(f"can't import {module} ({error}): install the `{extra}` extra") from None


def open_device(gpu: Gpu | None) -> "Device":
    require("torch", "gpu" if gpu else "train")
    from remask.runtimes.gpu import device

    return device.CudaDevice(gpu.number) if gpu else device.Device()
