"""Runs Triton as a child process: start, wait until ready, drain, and leave nothing behind."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO

import psutil

from remask.config import EngineConfig
from remask.logs import LogStyle, as_logged, log_style
from remask.serving import settings
from remask.serving.addresses import Addresses
from remask.serving.installation import ServerError, copy_models, find_triton, model_repository
from remask.serving.instances import reported_fault
from remask_client import Client, wire

_START_SECONDS = 600
_EXIT_SECONDS = 3  # Triton would wait 30 for idle connections, and for ever for idle streams
_ABORT_SECONDS = 1
_ADMINISTRATION = "model-repository,shared-memory,trace,logging"
_PROXY_HEADER = "remask-proxy"
# Sets PR_SET_PDEATHSIG to SIGKILL. A `preexec_fn` could deadlock among gRPC's threads.
_END_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
)


class TritonServer(AbstractContextManager["TritonServer"]):
    """Use it in a `with`, from a thread that lives as long as the server should.

    The models ask for one of `keys`, if there are any. The HTTP port is for the proxy alone: its
    inference routes ask for the headers in `unlock`, which no web page can know.
    """

    def __init__(
        self, addresses: Addresses, repository: Path | None = None, keys: Sequence[str] = ()
    ) -> None:
        self.addresses, self._repository = addresses, repository or model_repository()
        self.keys, self.unlock = keys, {_PROXY_HEADER: secrets.token_hex(16)}
        self._scratch = Path(tempfile.mkdtemp(prefix="remask-"))
        self._instances = self._scratch
        self._process: subprocess.Popen[str] | None = None
        self._backends: list[psutil.Process] = []
        self._log: deque[str] = deque(maxlen=20)
        self._echoes = False
        try:
            self._triton = find_triton(self._scratch)
            addresses.check_free()
        except ServerError:
            self.close()
            raise

    def start(
        self,
        config: EngineConfig,
        gpus: Sequence[int] = (),
        give_up: Callable[[], bool] = lambda: False,
        load_seconds: float = 0,
    ) -> None:
        """Returns once both models are ready. Each of `gpus` gets an engine of its own.

        `load_seconds` is the time that one engine is known to take, which is allowed twice over.
        """
        copy_models(self._repository, self._scratch / "models", gpus)
        self._instances = Path(tempfile.mkdtemp(dir=self._scratch))
        # In a folder that only this user can read, unlike a command line.
        (keys_file := self._scratch / "keys.json").write_text(json.dumps(self.keys), "utf-8")
        environment = {
            **os.environ,
            **self._triton.environment,
            **config.to_environment(),
            **(log_style() or LogStyle()).to_environment(),
            "TMPDIR": str(self._scratch),  # so that a model that is killed leaves no files
            settings.DRAIN_FILE: str(self._scratch / "drain"),
            settings.SERVER_KEYS_FILE: str(keys_file),
            settings.INSTANCES_FOLDER: str(self._instances),
        }
        self._log.clear()
        self._process = subprocess.Popen(
            [sys.executable, "-ISc", _END_WITH_PARENT, *self._triton.command, *self._flags()],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C must reach us alone, so that we can drain first
        )
        threading.Thread(target=self._read_log, args=[self._process.stdout], daemon=True).start()
        deadline = time.monotonic() + _START_SECONDS + 2 * load_seconds * max(len(gpus), 1)
        while not self.addresses.is_ready():
            if fault := self.fault():
                raise ServerError(f"{fault}{self._cause()}")
            is_stuck = "error while loading shared" in "".join(self._log)
            if time.monotonic() > deadline or is_stuck or give_up():
                raise ServerError(f"Triton did not become ready{self._cause()}")
            time.sleep(0.1)
        self._backends = psutil.Process(self._process.pid).children()
        self._backends += [c for each in self._backends for c in each.children() if _is_rank(c)]
        self._echoes = True

    def client(self) -> Client:
        """For our own calls, over gRPC."""
        return Client(self.addresses.url("grpc"), api_key=self.keys[0] if self.keys else "")

    def fault(self) -> str | None:
        """Which process has ended, or whose GPU has failed, if any."""
        if self._process and (status := self._process.poll()) is not None:
            return f"Triton ended with status {status}"
        if not all(map(_is_alive, self._backends)):
            return "a model's process ended"
        return reported_fault(self._instances)

    def refuse_new_requests(self) -> None:
        (self._scratch / "drain").touch()

    def abort_requests(self) -> None:
        """End those in flight with an error that their clients can read."""
        (self._scratch / "drain").write_text("abort")
        deadline = time.monotonic() + _ABORT_SECONDS
        while time.monotonic() < deadline and self.addresses.in_flight():
            time.sleep(0.05)

    def finish(self, give_up: Callable[[], bool]) -> None:
        """Wait for the requests in flight, and only then ask Triton to end.

        Told to end first, Triton would give them only its exit timeout.
        """
        while self.addresses.in_flight() and not give_up():
            time.sleep(0.1)
        self.abort_requests()
        self._echoes = False
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS + 1)

    def kill(self) -> None:
        """End Triton and its models' processes at once. `start` can be called again."""
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for backend in self._backends:  # as a container's first process, we inherit them
            with suppress(ChildProcessError):
                os.waitpid(backend.pid, 0)
        self._process, self._backends, self._echoes = None, [], False
        for region in Path("/dev/shm").glob(f"{self._scratch.name}*"):
            region.unlink(missing_ok=True)

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def __exit__(self, *_: object) -> None:
        self.close()

    def _flags(self) -> list[str]:
        lock = f"{_ADMINISTRATION}:admin-key={secrets.token_hex(16)}"  # no caller knows this key
        flags = [
            f"--model-repository={self._scratch / 'models'}",
            "--disable-auto-complete-config",
            "--log-info=false",
            f"--http-restricted-api={lock}",
            f"--http-restricted-api=inference:{_PROXY_HEADER}={self.unlock[_PROXY_HEADER]}",
            f"--grpc-restricted-protocol={lock}",
            f"--http-header-forward-pattern=^{wire.KEY_HEADER}$",
            f"--grpc-header-forward-pattern=^{wire.KEY_HEADER}$",
            f"--exit-timeout-secs={_EXIT_SECONDS}",
            f"--backend-config=python,shm-region-prefix-name={self._scratch.name}",
        ]
        for protocol, port in self.addresses.ports.items():
            host = self.addresses.host_of(protocol)
            flags += [f"--{protocol}-address={host}", f"--{protocol}-port={port}"]
        return flags

    def _cause(self) -> str:
        """Why the start failed: our own error if the log has it, or else the log's end."""
        log = "".join(self._log)
        if match := re.search(r"Failed to create instance: (.*?)(\\n\\nAt:|$)", log, re.MULTILINE):
            return f": {match[1]}"
        return log and f". Its log:\n{log}"

    def _read_log(self, output: IO[str]) -> None:
        """What Triton says while starting is kept back, unless the start fails."""
        with output:
            for line in output:
                self._log.append(line)
                if self._echoes:
                    level = "ERROR" if re.match(r"E\d{4} ", line) else "WARNING"
                    sys.stderr.write(as_logged(line.rstrip("\n"), "triton", level) + "\n")


def _is_rank(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "remask.runtimes.gpu.ranks" in process.cmdline()
    return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
