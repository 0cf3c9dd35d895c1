"""All that differs between a CUDA device and a CPU, for the runtimes that keep torch buffers."""

import gc
import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from remask.errors import ModelError
from remask.forward import MOST_REPEATS
from remask.runtimes.hardware import FP8_CAPABILITY, lazy_zeros, usable_memory
from remask.runtimes.kernels import Kernels, reference_kernels, triton_kernels

ALIGNMENT = 256  # TensorRT needs every address to be a multiple of this
_L2_BYTES = 128 << 20  # more than a GPU's L2 cache holds
_TIMED_RUNS = 5

Launch = Callable[[], object]


class Device:
    """A CPU: nothing is asynchronous, and nothing is captured."""

    has_graphs = has_fp8_products = False
    most_repeats = 1  # of a batch: they hide the host's work only if they overlap it
    programs = 0  # how many of a kernel's programs it runs at once

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self.stream_handle = 0

    def kernels(self) -> Kernels:
        """Triton's interpreter can run the GPU's kernels here, far slower than their references."""
        is_interpreted = os.environ.get("TRITON_INTERPRET", "0") not in ("", "0")
        return _require_triton() if is_interpreted else reference_kernels()

    def is_usable(self) -> bool:
        return True

    def of_rank(self, rank: int) -> Callable[[], "Device"]:
        """Opens, in another process, the device that comes `rank` places after this one."""
        return type(self)

    def active(self) -> AbstractContextManager[Any]:
        """All work is queued inside this, from whichever thread."""
        return nullcontext()

    def free_memory(self) -> int:
        return usable_memory()

    def zeros(self, size: int) -> Tensor:
        """Aligned bytes. On a CPU they take no memory until they are written."""
        return torch.from_numpy(lazy_zeros([size], np.uint8))

    def pin(self, array: np.ndarray) -> Tensor:
        """A host tensor that can be copied to the device without waiting."""
        return torch.from_numpy(array)

    def upload(self, array: np.ndarray) -> Tensor:
        return self.pin(array).to(self.torch, non_blocking=True)

    def start_download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Queue a copy to the host. The function that it returns waits for that copy."""
        return tensor.clone().numpy

    def capture(self, launch: Launch) -> Launch:
        """A quicker way to do what `launch` does. It may run `launch` first."""
        return launch

    def fastest(self, launches: Sequence[Launch]) -> int:
        """The index of the quickest launch. A CPU times nothing, and takes the first."""
        return 0


class CudaDevice(Device):
    has_graphs, most_repeats = True, MOST_REPEATS

    def __init__(self, index: int) -> None:
        if not torch.cuda.is_available():
            raise ModelError(f"PyTorch {torch.__version__} can't use the GPU: see `remask doctor`")
        self.torch = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self.torch)  # the default stream can't be captured
        self.stream_handle = self._stream.cuda_stream
        self._pool = torch.cuda.graph_pool_handle()  # graphs never overlap, so they share memory
        gpu = torch.cuda.get_device_properties(self.torch)
        self.has_fp8_products = (gpu.major, gpu.minor) >= FP8_CAPABILITY
        self.programs = 2 * gpu.multi_processor_count

    def kernels(self) -> Kernels:
        """Triton compiles a small C module to launch each kernel, so it needs a C compiler."""
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        if not compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
            raise ModelError("the GPU kernels need gcc and Python's headers: install both")
        return _require_triton()

    def is_usable(self) -> bool:
        try:
            self._stream.synchronize()
        except RuntimeError:
            return False
        return True

    def of_rank(self, rank: int) -> Callable[[], Device]:
        return partial(CudaDevice, self.torch.index + rank)

    def active(self) -> AbstractContextManager[Any]:
        torch.cuda.set_device(self.torch)
        return torch.cuda.stream(self._stream)

    def free_memory(self) -> int:
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch)[0]

    def zeros(self, size: int) -> Tensor:
        memory = torch.zeros(size + ALIGNMENT, dtype=torch.uint8, device=self.torch)
        skip = -memory.data_ptr() % ALIGNMENT
        return memory[skip : skip + size]

    def pin(self, array: np.ndarray) -> Tensor:
        """A new copy each time, since a reused buffer would race with the upload before."""
        return torch.from_numpy(array).pin_memory()

    def start_download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        pinned, copied = tensor.to("cpu", non_blocking=True), self._stream.record_event()

        def wait() -> np.ndarray:
            copied.synchronize()
            return pinned.numpy()

        return wait

    def capture(self, launch: Launch) -> Launch:
        launch()  # compiling a kernel and loading a library can't be captured
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        except RuntimeError as error:  # going on would be slow, and the allocator may be corrupt
            cause = error.__context__ or error  # `capture_end` fails too if a launch has failed
            raise RuntimeError(f"a step can't be captured as a CUDA graph: {cause}") from error
        return graph.replay

    def fastest(self, launches: Sequence[Launch]) -> int:
        times = [self._milliseconds(launch) for launch in launches]
        torch.cuda.empty_cache()  # the memory of their graphs
        return times.index(min(times))

    def _milliseconds(self, launch: Launch) -> float:
        """Time a launch as a step would run it: in a graph, and with a cold L2 cache."""
        launch()
        graph, times = torch.cuda.CUDAGraph(), []
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            launch()
        other_data = torch.empty(_L2_BYTES // 4, dtype=torch.float32, device=self.torch)
        for _ in range(_TIMED_RUNS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            other_data.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return min(times)


def _require_triton() -> Kernels:
    try:
        return triton_kernels()
    except ImportError as error:
        raise ModelError(f"can't import triton ({error}): install the `gpu` extra") from None
