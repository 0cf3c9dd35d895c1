"""Runs the real `remask serve` for tests."""

import itertools
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import urllib3

from remask.serving.addresses import Addresses

REMASK = str(Path(sys.executable).with_name("remask"))


@dataclass(frozen=True)
class AllAddresses(Addresses):
    gateway: int = 8080


def _free_ports():
    """Below those that outgoing connections take, and apart from other workers'."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    for port in itertools.cycle(range(20000 + 1000 * worker, 21000 + 1000 * worker)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


_PORTS = _free_ports()


def free_addresses():
    return AllAddresses("127.0.0.1", *itertools.islice(_PORTS, 4))


def port_flags(addresses):
    triton = [f"--{protocol}-port={port}" for protocol, port in addresses.ports.items()]
    return [f"--port={addresses.gateway}", *triton]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def scrape(url):
    """Each sample's value, by its name and labels."""
    lines = urllib3.request("GET", f"{url}/metrics").data.decode().splitlines()
    pairs = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {name: float(value) for name, _, value in pairs}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, process, addresses, output):
        self.process, self.addresses, self._output = process, addresses, output
        self.url, self.in_flight = addresses.url, addresses.in_flight
        self.gateway = f"http://127.0.0.1:{addresses.gateway}"

    def output(self):
        return self._output.read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def serving(folder, *arguments, command=(REMASK,), seconds=240, verb="serve", **popen):
    addresses, output = free_addresses(), folder / f"{verb}.log"
    flags = port_flags(addresses)[:1]
    if verb == "serve":  # with more threads, servers that share the cores only spin
        flags = [*port_flags(addresses), "--threads=1"]
    with output.open("w") as log:
        process = subprocess.Popen(
            [*command, verb, *map(str, arguments), *flags],
            stdout=log,
            stderr=subprocess.STDOUT,
            **popen,
        )
    server = Server(process, addresses, output)
    try:
        wait_until(lambda: "Ready" in server.output() or process.poll() is not None, seconds)
        assert process.poll() is None, server.output()
        yield server
    finally:
        process.terminate()
        try:
            process.wait(90)
        finally:
            process.kill()


@contextmanager
def running(command, folder):
    """Any other program, until the block ends."""
    with (
        (folder / f"{Path(command[0]).name}.log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.kill()
