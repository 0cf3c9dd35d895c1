"""The memory bandwidth that a device reaches, which is less than its data sheet's."""

import time

from remask.loading.devices import gpus_for, open_device

_COPIES = 20
_SHARE_OF_MEMORY = 1 / 64  # over 1 GB on an H100, where the L2 cache has 50 MB


def measure_bandwidth(device_name: str) -> float:
    """GB/s of a copy within the device, counting the bytes read and the bytes written."""
    device = open_device(next(iter(gpus_for(device_name)), None))
    size, times = int(device.free_memory() * _SHARE_OF_MEMORY), []
    with device.active():
        source, target = device.zeros(size).fill_(1), device.zeros(size)
        for _ in range(2):  # the first round also raises the clocks
            began = time.perf_counter()
            for _ in range(_COPIES):
                target.copy_(source)
            device.start_download(target[:1])()
            times.append(time.perf_counter() - began)
    return 2 * size * _COPIES / min(times) / 1e9
