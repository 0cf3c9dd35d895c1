"""The collectives of tensor parallelism, on NCCL or gloo. On a GPU a CUDA graph captures them."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, distributed

from remask.runtimes.gpu.device import Device


class Group:
    """One rank's view of the ranks that hold a model. This class is a group of one."""

    fault: str | None = None  # why the group can't be used any more

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self._backend: Any = None

    def connect(self) -> None:
        """Wait until all ranks have loaded their weights."""

    def together(self, method: str, arguments: tuple[Any, ...]) -> AbstractContextManager[Any]:
        """Have the other ranks call a method of their runtimes, while this one does."""
        return nullcontext()

    def waiting(self) -> AbstractContextManager[Any]:
        """Goes around anything that waits for another rank."""
        return nullcontext()

    def least_free_memory(self, device: Device) -> int:
        return device.free_memory()

    def close(self) -> None:
        """End the other ranks' processes."""

    def broadcast(self, x: Tensor) -> None:
        """From rank 0, in place."""
        if self.size > 1:
            self._wait(self._backend.broadcast([x]))

    def gathered(self, x: Tensor) -> Tensor:
        """[ranks, ...]"""
        if self.size == 1:
            return x[None]
        every = x.new_empty(self.size, *x.shape)
        self._wait(self._backend.allgather([list(every)], [x.contiguous()]))
        return every

    def summed(self, x: Tensor, batch_invariant: bool) -> Tensor:
        """It may overwrite `x`. Beyond two ranks, an all-reduce's order depends on its size."""
        if batch_invariant and self.size > 2:
            first, *others = self.gathered(x)
            return sum(others, first.float()).to(x.dtype)
        self._wait(self._backend.allreduce([x := x.contiguous()]))
        return x

    def _wait(self, work: Any) -> None:
        """On a GPU only the stream waits."""
        with self.waiting():
            work.wait()

    def _open_backend(self, store_file: str, device: Device) -> None:
        """The ranks meet through a file, and listen on loopback only."""
        library: Any = distributed
        given = library.FileStore(store_file, self.size), self.rank, self.size
        if device.torch.type == "cuda":
            os.environ["NCCL_SOCKET_IFNAME"] = "=lo"
            with torch.cuda.device(device.torch):
                self._backend = library.ProcessGroupNCCL(*given, library.ProcessGroupNCCL.Options())
        else:
            options = library.ProcessGroupGloo._Options()
            with ThreadPoolExecutor(1) as pool:
                options._devices = [pool.submit(_open_gloo_device).result()]
            self._backend = library.ProcessGroupGloo(*given, options)


def _open_gloo_device() -> Any:
    """Its thread inherits this one's policy. Otherwise it preempts a thread whose lock it then
    spins on, and a collective takes three times as long."""
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    return distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")
