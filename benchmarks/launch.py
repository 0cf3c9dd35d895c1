"""Runs `remask serve` on loopback for a benchmark."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from remask.serving.addresses import Addresses

GATEWAY_PORT = 18080
GATEWAY = f"http://127.0.0.1:{GATEWAY_PORT}"


class Server(NamedTuple):
    addresses: Addresses
    launcher: psutil.Process
    log: Path

    def memory_bytes(self) -> int:
        """Resident, mapped files included. Shared pages count for each process."""
        processes = [self.launcher, *self.launcher.children(recursive=True)]
        return sum(process.memory_info().rss for process in processes)


@contextmanager
def serving(model: str | None, *flags: str) -> Iterator[Server]:
    addresses = Addresses("127.0.0.1", 18000, 18001, 18002)
    addresses.check_free()
    command = [str(Path(sys.executable).with_name("remask")), "serve", *([model] if model else [])]
    command += [f"--{protocol}-port={port}" for protocol, port in addresses.ports.items()]
    command += [f"--port={GATEWAY_PORT}", *flags]
    began = time.perf_counter()
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            if not any(line.startswith("Ready") for line in process.stdout or ()):
                sys.exit(f"the server did not start:\n{Path(log.name).read_text()}")
            seconds = time.perf_counter() - began
            server = Server(addresses, psutil.Process(process.pid), Path(log.name))
            print(f"ready in {seconds:.1f} s, in {server.memory_bytes() / 1e9:.2f} GB")
            yield server
        finally:
            process.terminate()
