"""Finds the GPUs that the `device` setting names, and opens one for PyTorch."""

from typing import TYPE_CHECKING

from remask.errors import ModelError
from remask.runtimes.hardware import Gpu, find_gpus
from remask.runtimes.registry import require

if TYPE_CHECKING:
    from remask.runtimes.gpu.device import Device


def gpus_for(device: str | None) -> list[Gpu]:
    """The GPUs that `device` names. None names all that there are, which may be none."""
    if device == "cpu":
        return []
    gpus = [gpu for gpu in find_gpus() if device in (None, "cuda", f"cuda:{gpu.number}")]
    if device and not gpus:
        raise ModelError(f"{device} was asked for, but there is no such GPU: see `remask doctor`")
    return gpus


def open_device(gpu: Gpu | None) -> "Device":
    require("torch", "gpu" if gpu else "train")
    from remask.runtimes.gpu import device

    return device.CudaDevice(gpu.number) if gpu else device.Device()
