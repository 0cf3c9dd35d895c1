"""All that differs between a CUDA device and a CPU, for the runtimes that keep torch buffers."""

import gc
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from remask.runtimes.host_memory import lazy_zeros
from remask.runtimes.machine import usable_memory
from remask_export import ModelError

log = logging.getLogger(__name__)

ALIGNMENT = 256  # TensorRT's, for every address

Launch = Callable[[], object]


class Device:
    """A CPU: nothing is asynchronous, and nothing is captured."""

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self.stream_handle = 0

    def active(self) -> AbstractContextManager[Any]:
        """All work is queued inside this, from whichever thread."""
        return nullcontext()

    def free_memory(self) -> int:
        return usable_memory()

    def zeros(self, size: int) -> Tensor:
        """Aligned bytes. On a CPU they take no memory until they are written."""
        return torch.from_numpy(lazy_zeros(size))

    def pin(self, array: np.ndarray) -> Tensor:
        """A host tensor that can be copied to the device without waiting."""
        return torch.from_numpy(array)

    def upload(self, array: np.ndarray) -> Tensor:
        return self.pin(array).to(self.torch, non_blocking=True)

    def download(self, tensor: Tensor) -> np.ndarray:
        """Waits for all that is queued."""
        return tensor.numpy()

    def capture(self, launch: Launch) -> Launch:
        """A quicker way to do what `launch` does, which must have run once."""
        return launch


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        if not torch.cuda.is_available():
            raise ModelError(f"PyTorch {torch.__version__} can't use the GPU: see `remask doctor`")
        self.torch = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self.torch)  # the default stream can't be captured
        self.stream_handle = self._stream.cuda_stream
        self._pool = torch.cuda.graph_pool_handle()  # graphs never overlap, so they share memory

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

    def download(self, tensor: Tensor) -> np.ndarray:
        pinned = tensor.to("cpu", non_blocking=True)
        self._stream.synchronize()
        return pinned.numpy()

    def capture(self, launch: Launch) -> Launch:
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        except RuntimeError as error:
            log.warning("A pass can't be a CUDA graph, and will be slower: %s", error)
            return launch
        return graph.replay
