"""Runs a generated program, with limits on time and memory. It does not confine the program."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

SECONDS = 10
MEMORY_BYTES = 1 << 30

# The program must run to its end: an early `exit(0)` leaves no mark.
_RUNNER = """
import resource, sys
seconds, memory, mark = int(sys.argv[1]), int(sys.argv[2]), sys.argv.pop()
for kind, most in (("CPU", seconds), ("AS", memory), ("FSIZE", 1 << 24), ("CORE", 0)):
    _, hard = resource.getrlimit(limit := getattr(resource, "RLIMIT_" + kind))
    if not 0 <= hard <= most and (kind, sys.platform) != ("AS", "darwin"):
        resource.setrlimit(limit, (most, most))
exec(compile(open("program.py", "rb").read(), "program.py", "exec"), {"__name__": "program"})
open(mark, "w").close()
"""


def passes(program: str, seconds: int = SECONDS) -> bool:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        mark = Path(folder, secrets.token_hex(8))
        Path(folder, "program.py").write_bytes(program.encode(errors="replace"))
        with subprocess.Popen(
            [sys.executable, "-Ic", _RUNNER, str(seconds), str(MEMORY_BYTES), mark],
            cwd=folder,
            env={"OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as process:
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # and whatever it has started
        return mark.exists()
