"""The cores, memory and GPUs that this process may use, which a container can limit."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

FP8_CAPABILITY = (8, 9)  # Ada, the first with FP8 products

_MAJOR, _MINOR = 75, 76  # the attributes that make up the compute capability
_CGROUP = Path("/sys/fs/cgroup")


class Gpu(NamedTuple):
    number: int
    name: str
    capability: tuple[int, int]
    memory: int
    cuda: str  # the newest CUDA version that the driver supports

    @property
    def best_precision(self) -> str:
        """FP8 from Hopper on, and bf16 from Ampere."""
        return "fp8" if self.capability >= (9, 0) else self.best_plain_precision

    @property
    def best_plain_precision(self) -> str:
        return "bf16" if self.capability >= (8, 0) else "fp16"


def find_gpus() -> list[Gpu]:
    """Ask NVIDIA's driver for the visible GPUs, without importing PyTorch or taking memory."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return []

    def ask(function: str, *arguments: int, kind: type = ctypes.c_int) -> int:
        answer = kind()
        return 0 if getattr(driver, function)(ctypes.byref(answer), *arguments) else answer.value

    if driver.cuInit(0):
        return []
    version, gpus = ask("cuDriverGetVersion"), []
    for number in range(ask("cuDeviceGetCount")):
        handle, name = ask("cuDeviceGet", number), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), handle)
        major, minor = (ask("cuDeviceGetAttribute", key, handle) for key in (_MAJOR, _MINOR))
        memory = ask("cuDeviceTotalMem_v2", handle, kind=ctypes.c_size_t)
        cuda = f"{version // 1000}.{version % 1000 // 10}"
        gpus.append(Gpu(number, name.value.decode(), (major, minor), memory, cuda))
    return gpus


def usable_cores() -> int:
    import psutil  # imported lazily, so that a GPU benchmark runs without it

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return max(1, min(cores, quota[0] // quota[1])) if quota else cores


def usable_memory() -> int:
    import psutil

    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limit])


def _numbers(*names: str) -> list[int]:
    """The numbers in these control files, or none if one is absent or says "no limit"."""
    try:
        words = [w for name in names for w in (_CGROUP / name).read_text("ascii").split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def lazy_zeros(shape: Sequence[int], dtype: DTypeLike, huge_pages: bool = False) -> np.ndarray:
    """Aligned to a page. The system commits memory only as it is written."""
    memory = mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY)
    if huge_pages:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)
