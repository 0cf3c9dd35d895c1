"""Asks NVIDIA's driver what GPUs there are, without importing PyTorch or taking their memory."""

import ctypes
import sys
from typing import NamedTuple

FP8_CAPABILITY = (8, 9)  # Ada, the first with FP8 products

_MAJOR, _MINOR = 75, 76  # the attributes that make up the compute capability


class Gpu(NamedTuple):
    number: int
    name: str
    capability: tuple[int, int]
    memory: int
    cuda: str  # the newest version that the driver runs

    @property
    def best_precision(self) -> str:
        """FP8 from Hopper on, and bf16 from Ampere."""
        return "fp8" if self.capability >= (9, 0) else self.best_plain_precision

    @property
    def best_plain_precision(self) -> str:
        return "bf16" if self.capability >= (8, 0) else "fp16"


def find_gpus() -> list[Gpu]:
    """Those that `CUDA_VISIBLE_DEVICES` leaves."""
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
