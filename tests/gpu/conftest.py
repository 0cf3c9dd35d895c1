"""A pretend H100, on which all of our own GPU code runs but for `CudaDevice`."""

import sys

import pytest

from remask.loading import calibration, devices
from remask.runtimes import device
from remask.runtimes.gpus import Gpu
from tests.gpu import fake_tensorrt

H100 = Gpu(0, "Pretend H100", (9, 0), 80 * 10**9, "13.4")


class PretendDevice(device.Device):
    def __init__(self, number):
        super().__init__()
        self.stream_handle = 7
        self.downloads = self.replays = 0

    def free_memory(self):
        return 3 * 10**9  # the default KV cache takes most of this, from the host's address space

    def download(self, tensor):
        self.downloads += 1
        return super().download(tensor)

    def capture(self, launch):
        def replay():
            self.replays += 1
            launch()

        return replay


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """The machine's GPUs, which a test may change. Engines go to a home of the test's own."""
    present = [H100]
    for module in (devices, calibration):
        monkeypatch.setattr(module, "find_gpus", lambda: present)
    monkeypatch.setattr(device, "CudaDevice", PretendDevice)
    monkeypatch.setitem(sys.modules, "tensorrt", fake_tensorrt)
    monkeypatch.setattr(fake_tensorrt, "_faults", {})
    monkeypatch.setattr(fake_tensorrt, "_built", [])
    monkeypatch.setenv("REMASK_HOME", str(tmp_path / "home"))
    return present
