"""The processes of tensor parallelism. Rank 0 is the engine's own, and starts and watches the rest.

Each other rank has a runtime too, and calls the methods that rank 0 names over a socket pair.
"""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch

from remask.errors import ModelError
from remask.runtimes.gpu.collectives import Group
from remask.runtimes.gpu.device import Device
from remask.runtimes.hardware import usable_cores

HANG_SECONDS = 20.0  # that rank 0 waits for a collective, or on a GPU for a step

_POLL_SECONDS = 0.1
_FREE_MEMORY = "free memory"  # in place of a method's name


class Leader(Group):
    def __init__(self, size: int, device: Device, open_runtime: Callable[..., Any]) -> None:
        """Each other rank unpickles `open_runtime`, and calls it with a `device` and a `group`."""
        super().__init__(0, size)
        self._device, self._folder = device, tempfile.mkdtemp(prefix="remask-ranks-")
        self._deadline, self._is_in_call = float("inf"), False
        self._closing = threading.Lock()
        self._pipes, self._processes = list[Connection](), list[subprocess.Popen[bytes]]()
        threads = max(min(torch.get_num_threads(), usable_cores() // size), 1)
        torch.set_num_threads(threads)
        for _ in range(1, size):
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-Pm", __name__, str(theirs.fileno())],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            self._pipes.append(ours)
            self._processes.append(process)
        orders = [
            pickle.dumps((rank, size, threads, device.of_rank(rank), open_runtime))
            for rank in range(1, size)
        ]
        threading.Thread(target=self._send_orders, args=[orders], daemon=True).start()

    def connect(self) -> None:
        for rank, pipe in enumerate(self._pipes, 1):
            try:
                error = pipe.recv()
            except (EOFError, OSError):
                error = f"it ended with status {self._processes[rank - 1].wait()}"
            if error:
                self.close()
                raise ModelError(f"rank {rank} can't load the model: {error}")
        threading.Thread(target=self._watch, name="remask-ranks", daemon=True).start()
        self._send(store_file := f"{self._folder}/store")
        self._open_backend(store_file, self._device)

    @contextmanager
    def together(self, method: str, arguments: tuple[Any, ...]) -> Iterator[None]:
        """After any error the ranks are out of step, so that ends the group."""
        if self._is_in_call:  # the others make this inner call by themselves
            yield
            return
        self._is_in_call = True
        try:
            self._send((method, arguments))
            yield
        except Exception as error:
            time.sleep(_POLL_SECONDS)  # a rank's sockets close a moment before it has ended
            cause = str(error).partition("\n")[0]
            self.close(self._ended_rank() or f"a step failed across the ranks ({cause})")
            raise
        finally:
            self._is_in_call = False

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._deadline = time.monotonic() + HANG_SECONDS
        try:
            yield
        finally:
            self._deadline = float("inf")

    def least_free_memory(self, device: Device) -> int:
        with self.together(_FREE_MEMORY, ()):
            return min(device.free_memory(), *(pipe.recv() for pipe in self._pipes))

    def close(self, fault: str = "the ranks have been closed") -> None:
        """That also ends whatever rank 0 is waiting for."""
        with self._closing:
            if self.fault:
                return
            self.fault = fault
            for process in self._processes:
                process.kill()
            if self._backend and self._device.torch.type == "cuda":
                self._backend.abort()
            for process in self._processes:
                process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _send_orders(self, orders: list[bytes]) -> None:
        """A rank reads its own only once it has imported PyTorch, and rank 0 loads meanwhile."""
        for pipe, order in zip(self._pipes, orders, strict=True):
            with suppress(OSError):
                pipe.send_bytes(order)

    def _send(self, message: object) -> None:
        with self.waiting():
            for pipe in self._pipes:
                pipe.send(message)

    def _ended_rank(self) -> str | None:
        for rank, process in enumerate(self._processes, 1):
            if (status := process.poll()) is not None:
                return f"rank {rank} ended with status {status}"
        return None

    def _watch(self) -> None:
        while not self.fault:
            if ended := self._ended_rank():
                self.close(ended)
            elif time.monotonic() > self._deadline:
                self.close(f"a rank gave no answer in {HANG_SECONDS:g} s")
            time.sleep(_POLL_SECONDS)


class _Follower(Group):
    def __init__(self, rank: int, size: int, pipe: Connection, device: Device) -> None:
        super().__init__(rank, size)
        self._pipe, self._device = pipe, device

    def connect(self) -> None:
        self._pipe.send(None)
        self._open_backend(self._pipe.recv(), self._device)


def _follow(pipe: Connection) -> None:
    try:
        rank, size, threads, open_device, open_runtime = pipe.recv()
        torch.set_num_threads(threads)
        device = open_device()
        runtime = open_runtime(device=device, group=_Follower(rank, size, pipe, device))
    except Exception as error:
        pipe.send(str(error) or repr(error))
        return
    with torch.inference_mode(), device.active():
        while True:
            method, arguments = pipe.recv()
            if method == _FREE_MEMORY:
                pipe.send(device.free_memory())
            else:
                getattr(runtime, method)(*arguments)


def _end_with(parent: int) -> None:
    """A rank that waits in a collective would not notice."""
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is rank 0's to handle
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        _follow(Connection(int(sys.argv[1])))
    os._exit(0)
