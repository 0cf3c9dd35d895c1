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

_PACKAGES = "remask", "export/remask_export", "build/remask_build", "client/remask_client"


class Server(NamedTuple):
    addresses: Addresses
    launcher: psutil.Process
    log: Path
    url: str

    def memory_bytes(self) -> int:
        """Resident, mapped files included. Shared pages count for each process."""
        processes = [self.launcher, *self.launcher.children(recursive=True)]
        return sum(process.memory_info().rss for process in processes)


def _home_of(checkout: Path) -> Path:
    """A home for another checkout, which keeps its bundles and has links to its packages.

    Triton's Python ignores `PYTHONPATH`, but it searches the working directory first. A server that
    started anywhere else would run the installed engine.
    """
    home = TOOLS.resolve() / "checkouts" / checkout.name
    for package in map(checkout.joinpath, _PACKAGES):
        if not package.is_dir():
            sys.exit(f"{checkout} is not a checkout of Remask")
        home.mkdir(parents=True, exist_ok=True)
        (home / package.name).unlink(missing_ok=True)
        (home / package.name).symlink_to(package)
    return home


@contextmanager
def serving(model: str | None, *flags: str, checkout: Path | None = None) -> Iterator[Server]:
    """Another `checkout` takes other ports, so that it can run beside this one."""
    shift, home, environment = 0, None, dict(os.environ)
    if checkout:
        shift, home = 3, _home_of(checkout := checkout.resolve())
        paths = os.pathsep.join(str((checkout / package).parent) for package in _PACKAGES)
        environment |= {"PYTHONPATH": paths, "REMASK_HOME": str(home)}
        model = str(Path(model).resolve()) if model and Path(model).exists() else model
    addresses = Addresses("127.0.0.1", 18000 + shift, 18001 + shift, 18002 + shift)
    addresses.check_free()
    command = [str(Path(sys.executable).with_name("remask")), "serve", *([model] if model else [])]
    command += [f"--{protocol}-port={port}" for protocol, port in addresses.ports.items()]
    command += [f"--port={GATEWAY_PORT + shift}", *flags]
    began = time.perf_counter()
    with (
        tempfile.NamedTemporaryFile("w") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment, cwd=home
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
