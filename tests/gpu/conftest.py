"""A pretend H100, on which all of our own GPU code runs but for `CudaDevice`."""

import sys
from collections import Counter
from functools import partial

import pytest

from remask.engine.latency import time_pass
from remask.loading import devices, tensorrt
from remask.loading.fp8 import gate
from remask.loading.warmup import TASKS, exercise
from remask.runtimes.gpu import device
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.hardware import Gpu
from remask.runtimes.kernels import Kernels
from tests.gpu import fake_tensorrt, graphs

H100 = Gpu(0, "Pretend H100", (9, 0), 80 * 10**9, "13.4")


class PretendDevice(device.Device):
    has_graphs = has_fp8_products = True
    programs = 8
    warms_up = False  # running every bucket is slow on a CPU, so each is recorded at its first use

    def __init__(self, number):
        super().__init__()
        self.stream_handle, self.counts, self.on_wait = 7, Counter(), lambda: None
        self._kernels = super().kernels()

    def kernels(self):
        """They count what is launched outside a graph."""

        def counted(kernel, *args):
            if not graphs.is_capturing():
                self.counts["launches"] += 1
            return graphs.launch(kernel, *args)

        name, *kernels = self._kernels
        return Kernels(name, *(partial(counted, kernel) for kernel in kernels))

    def free_memory(self):
        return 3 * 10**9  # the default KV cache takes most of this, from the host's address space

    def pin(self, array):
        self.counts["uploads"] += 1
        return super().pin(array)

    def start_download(self, tensor):
        copy = super().start_download(tensor)

        def wait():
            self.counts["waits"] += 1
            self.on_wait()
            return copy()

        return wait

    def capture(self, launch):
        graph = graphs.Graph(launch) if self.warms_up else None

        def replay():
            nonlocal graph
            self.counts["replays"] += 1
            if graph:
                graph.replay()
            else:
                graph = graphs.Graph(launch)

        self.counts["captures"] += 1
        return replay


def timed_as(**milliseconds):
    """In place of `time_pass`, since the stand-ins' own times say nothing."""

    def scripted(runtime, width):
        time_pass(runtime, width)
        return milliseconds[runtime.name] / 1000

    return scripted


@pytest.fixture
def matrices(monkeypatch):
    """Each matrix that a runtime has loaded, by name."""
    loaded, load = {}, DeviceWeights.matrix

    def noting(self, name):
        loaded[name] = load(self, name)
        return loaded[name]

    monkeypatch.setattr(DeviceWeights, "matrix", noting)
    return loaded


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """The machine's GPUs, which a test may change. Engines go to a home of the test's own.

    A new engine is checked on a few tokens, since the GPU runtimes are slow on a CPU.
    """
    present = [H100]
    for module in (devices, gate):
        monkeypatch.setattr(module, "find_gpus", lambda: present)
    monkeypatch.setattr(device, "CudaDevice", PretendDevice)
    monkeypatch.setitem(sys.modules, "tensorrt", fake_tensorrt)
    monkeypatch.setattr(tensorrt, "exercise", partial(exercise, tasks=TASKS[:2], max_tokens=6))
    monkeypatch.setattr(tensorrt, "_TIMED_STEPS", 1)
    monkeypatch.setattr(tensorrt, "time_pass", timed_as(tensorrt=3, torch=4))
    monkeypatch.setattr(fake_tensorrt, "_faults", {})
    monkeypatch.setattr(fake_tensorrt, "_built", [])
    monkeypatch.setenv("REMASK_HOME", str(tmp_path / "home"))
    return present
