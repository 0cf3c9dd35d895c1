"""Runs a generated program in a process that can reach neither the user's files nor the network."""

import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

SECONDS = 10
MEMORY_BYTES = 1 << 30

_SCRIPT = Path(__file__).with_name("confinement.py")


def passes(program: str, seconds: int = SECONDS) -> bool:
    """Whether the program runs to its end. If it can't be confined, it doesn't start."""
    return _fault(program, seconds, subprocess.DEVNULL) is None


def why_unavailable() -> str | None:
    return _fault("", SECONDS, subprocess.PIPE)


def _fault(program: str, seconds: int, stderr: int) -> str | None:
    """Why the program did not run to its end, or None if it did."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        mark = Path(folder, secrets.token_hex(8))
        Path(folder, "program.py").write_bytes(program.encode(errors="replace"))
        try:
            said = subprocess.run(
                [sys.executable, "-IB", _SCRIPT, str(seconds), str(MEMORY_BYTES), mark],
                cwd=folder,
                env={"OMP_NUM_THREADS": "1", "TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                start_new_session=True,
                timeout=seconds,
            ).stderr
        except subprocess.TimeoutExpired:
            said = b"it ran out of time"
        last_line = (said or b"it failed").decode(errors="replace").strip().rpartition("\n")[2]
        return None if mark.exists() else last_line
