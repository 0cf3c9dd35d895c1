"""Finds the GPUs that the `device` setting names, and opens one for PyTorch."""

from typing import TYPE_CHECKING

from remask.config import SettingError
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


def first_of_each_group(device: str | None, size: int) -> list[Gpu]:
    """A copy of the model takes `size` GPUs in a row. `cuda:N` names one group, by its first."""
    if not (named := gpus_for(device)):
        return []
    there = [gpu for gpu in find_gpus() if gpu.number >= named[0].number]
    if len(there) < size:
        found = f"{len(there)} from cuda:{named[0].number} on" if named[0].number else len(there)
        raise SettingError(f"tensor_parallel_size is {size}, but the number of GPUs is {found}")
    return named[: len(there) - size + 1 : size]


def open_device(gpu: Gpu | None) -> "Device":
    require("torch", "gpu" if gpu else "train")
    from remask.runtimes.gpu import device

    return device.CudaDevice(gpu.number) if gpu else device.Device()
