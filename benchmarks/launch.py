"""Runs `remask serve` on loopback for a benchmark."""

import os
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
TOOLS = Path(__file__).parents[1] / ".tools"


class Server(NamedTuple):
    addresses: Addresses
    launcher: psutil.Process
    log: Path
    url: str

    def memory_bytes(self) -> int:
        """Resident, mapped files included. Shared pages count for each process."""
        processes = [self.launcher, *self.launcher.children(recursive=True)]
        return sum(process.memory_info().rss for process in processes)


def _environment(checkout: Path) -> dict[str, str]:
    """The checkout has a home of its own, in which its bundles stay from run to run."""
    if not (checkout / "remask" / "__init__.py").exists():
        sys.exit(f"{checkout} is not a checkout of Remask")
    paths = os.pathsep.join(str(checkout / part) for part in (".", "export", "build", "client"))
    home = TOOLS.resolve() / "checkouts" / checkout.name
    return os.environ | {"PYTHONPATH": paths, "REMASK_HOME": str(home)}


@contextmanager
def serving(model: str | None, *flags: str, checkout: Path | None = None) -> Iterator[Server]:
    """Another `checkout` takes other ports, so that it can run beside this one."""
    shift, environment = (3, _environment(checkout.resolve())) if checkout else (0, None)
    addresses = Addresses("127.0.0.1", 18000 + shift, 18001 + shift, 18002 + shift)
    addresses.check_free()
    command = [str(Path(sys.executable).with_name("remask")), "serve", *([model] if model else [])]
    command += [f"--{protocol}-port={port}" for protocol, port in addresses.ports.items()]
    command += [f"--port={GATEWAY_PORT + shift}", *flags]
    began = time.perf_counter()
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
        ) as process,
    ):
        try:
            if not any(line.startswith("Ready") for line in process.stdout or ()):
                sys.exit(f"the server did not start:\n{Path(log.name).read_text()}")
            seconds = time.perf_counter() - began
            url = f"http://127.0.0.1:{GATEWAY_PORT + shift}"
            server = Server(addresses, psutil.Process(process.pid), Path(log.name), url)
            print(f"ready in {seconds:.1f} s, in {server.memory_bytes() / 1e9:.2f} GB")
            yield server
        finally:
            process.terminate()
