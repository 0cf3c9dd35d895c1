"""Runs Triton as a child process: start, wait until ready, drain, and leave nothing behind."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from remask.serving import settings
from remask.serving.addresses import Addresses
from remask.serving.installation import ServerError, copy_models, find_triton, model_repository

_START_SECONDS = 600
_EXIT_SECONDS = 3  # Triton would wait 30 for idle connections, and for ever for idle streams
_PR_SET_PDEATHSIG = 1


class TritonServer:
    """Use it in a `with`, from a thread that lives as long as the server should."""

    def __init__(self, addresses: Addresses, repository: Path | None = None) -> None:
        self.addresses, self._repository = addresses, repository or model_repository()
        self._scratch = Path(tempfile.mkdtemp(prefix="remask-"))
        self._process: subprocess.Popen[str] | None = None
        self._log: deque[str] = deque(maxlen=20)
        self._echoes = False
        try:
            self._triton = find_triton(self._scratch)
            addresses.check_free()
        except ServerError:
            self.close()
            raise

    def start(self, engine_settings: Mapping[str, Any], gpus: Sequence[int] = ()) -> None:
        """Returns once both models are ready. Each of `gpus` gets an engine of its own."""
        copy_models(self._repository, self._scratch / "models", gpus)
        environment = {
            **os.environ,
            **self._triton.environment,
            **settings.to_environment(engine_settings),
            settings.DRAIN_FILE: str(self._scratch / "drain"),
        }
        prctl = ctypes.CDLL(None).prctl
        self._process = subprocess.Popen(
            [*self._triton.command, *self._flags()],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C must reach us alone, so that we can drain first
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        threading.Thread(target=self._read_log, args=[self._process.stdout], daemon=True).start()
        deadline = time.monotonic() + _START_SECONDS
        while not self.addresses.is_ready():
            self.check_alive()
            if time.monotonic() > deadline or "error while loading shared" in "".join(self._log):
                raise ServerError(f"Triton did not become ready{self._cause()}")
            time.sleep(0.1)
        self._echoes = True

    def check_alive(self) -> None:
        if self._process and (status := self._process.poll()) is not None:
            raise ServerError(f"Triton ended with status {status}{self._cause()}")

    def refuse_new_requests(self) -> None:
        (self._scratch / "drain").touch()

    def finish(self, give_up: Callable[[], bool]) -> None:
        """Wait for the requests in flight, and only then ask Triton to end.

        Told to end first, Triton would give them only its exit timeout.
        """
        while self.addresses.in_flight() and not give_up():
            time.sleep(0.1)
        self._echoes = False
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS + 1)

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for region in Path("/dev/shm").glob(f"{self._scratch.name}*"):
            region.unlink(missing_ok=True)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _flags(self) -> list[str]:
        flags = [
            f"--model-repository={self._scratch / 'models'}",
            "--disable-auto-complete-config",
            "--log-info=false",
            f"--exit-timeout-secs={_EXIT_SECONDS}",
            f"--backend-config=python,shm-region-prefix-name={self._scratch.name}",
        ]
        for protocol, port in self.addresses.ports.items():
            flags += [f"--{protocol}-address={self.addresses.host}", f"--{protocol}-port={port}"]
        return flags

    def _cause(self) -> str:
        """Why the start failed: our own error if the log has it, or else the log's end."""
        log = "" if self._echoes else "".join(self._log)
        if match := re.search(r"Failed to create instance: (.*?)(\\n\\nAt:|$)", log, re.MULTILINE):
            return f": {match[1]}"
        return log and f". Its log:\n{log}"

    def _read_log(self, output: IO[str]) -> None:
        """What Triton says while starting is kept back, unless the start fails."""
        with output:
            for line in output:
                self._log.append(line)
                if self._echoes:
                    sys.stderr.write(line)
