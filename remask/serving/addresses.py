"""Where the servers listen, with which certificate, and what the launcher asks Triton there."""

import argparse
import os
import re
import socket
import ssl
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from remask.serving.installation import ServerError
from remask.serving.settings import IN_FLIGHT_METRIC
from remask_client import wire


class Certificate:
    """Both files are PEM. Without `keyfile`, the key is in `certfile`."""

    def __init__(self, certfile: Path, keyfile: Path | None = None) -> None:
        self.certfile, self.keyfile = certfile, keyfile or certfile
        self.chain, self.key = self.certfile.read_bytes(), self.keyfile.read_bytes()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            self.context.load_cert_chain(self.certfile, self.keyfile, password="")
        except ssl.SSLError as error:
            raise ServerError(
                "--ssl-certfile and --ssl-keyfile must hold a PEM certificate and its key, "
                f"with no passphrase: {error}"
            ) from None


def local_host(host: str) -> str:
    """Where this machine reaches what listens on `host`."""
    return "127.0.0.1" if host == "0.0.0.0" else host


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise ServerError(
            f"can't listen on {host}:{port} ({cause}): choose another {flag} or --host"
        ) from None
    # Connections inherit it. Otherwise a small write waits 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@dataclass(frozen=True)
class Addresses:
    host: str = "127.0.0.1"
    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002
    metrics_host: str | None = field(default=None, kw_only=True)  # if it is not `host`

    @classmethod
    def of_parent(cls) -> "Addresses":
        """For a model's process: read from the command line of `tritonserver`, its parent."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--grpc-address", default=cls.host)
        parser.add_argument("--metrics-address", default=cls.host)
        for protocol, port in cls().ports.items():
            parser.add_argument(f"--{protocol}-port", type=int, default=port)
        flags, _ = parser.parse_known_args(psutil.Process(os.getppid()).cmdline()[1:])
        ports = flags.http_port, flags.grpc_port, flags.metrics_port
        return cls(flags.grpc_address, *ports, metrics_host=flags.metrics_address)

    @property
    def ports(self) -> dict[str, int]:
        return {"http": self.http, "grpc": self.grpc, "metrics": self.metrics}

    def host_of(self, protocol: str) -> str:
        return self.metrics_host if protocol == "metrics" and self.metrics_host else self.host

    def url(self, protocol: str, is_secure: bool = False) -> str:
        scheme = ("grpc" if protocol == "grpc" else "http") + "s" * is_secure
        return f"{scheme}://{local_host(self.host_of(protocol))}:{self.ports[protocol]}"

    def check_free(self) -> None:
        if len(set(self.ports.values())) < len(self.ports):
            raise ServerError("--http-port, --grpc-port and --metrics-port must differ")
        for protocol, port in self.ports.items():
            listen(self.host_of(protocol), port, f"--{protocol}-port").close()

    def is_ready(self) -> bool:
        models = (wire.STREAMING_MODEL, wire.UNARY_MODEL)
        return all(self._get("http", f"/v2/models/{name}/ready") is not None for name in models)

    def scrape(self) -> str | None:
        return self._get("metrics", "/metrics")

    def in_flight(self) -> int:
        metrics = self.scrape() or ""
        match = re.search(rf"^{IN_FLIGHT_METRIC}\S* (\d+)", metrics, re.MULTILINE)
        return int(match[1]) if match else 0

    def _get(self, protocol: str, path: str) -> str | None:
        host, port = local_host(self.host_of(protocol)), self.ports[protocol]
        try:
            with closing(HTTPConnection(host, port, timeout=10)) as connection:
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read().decode() if response.status == 200 else None
        except (OSError, HTTPException):
            return None
