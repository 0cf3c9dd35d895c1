"""Compiles the kernels for this machine, keeps the result, and loads it."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from remask.bundle.files import checksum, home, is_intact, move_durably
from remask.errors import ModelError

_SOURCES = Path(__file__).parent
_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-pthread"]


@cache
def ffi() -> Any:
    """The types and functions that ops.h declares."""
    import cffi  # not at the top, since `make accept-gpu` imports this module without it

    declarations, lines = cffi.FFI(), (_SOURCES / "ops.h").read_text("utf-8").splitlines()
    declarations.cdef("\n".join(line for line in lines if not line.startswith("#")))
    return declarations


def address_of(buffer: object) -> Any:
    """A pointer to contiguous memory, which keeps that memory alive."""
    return ffi().from_buffer("void *", buffer)


def compiler() -> tuple[str, ...]:
    """`CC` names the compiler, and `REMASK_CFLAGS` replaces the flag for this processor."""
    own = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    flags = [*_FLAGS, *shlex.split(os.environ.get("REMASK_CFLAGS", own))]
    return *shlex.split(os.environ.get("CC") or "cc"), *flags


def load_library() -> Any:
    return _load(compiler())


@cache
def _load(command: tuple[str, ...]) -> Any:
    # The predefined macros give the compiler's version and the processor's features.
    digest = hashlib.sha256(_run(*command, "-dM", "-E", "-xc", os.devnull) + repr(command).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    folder, key = home() / "kernels", digest.hexdigest()[:16]
    for path in folder.glob(f"{key}-*.so"):  # a name ends in the file's checksum
        with suppress(OSError):
            if is_intact(path, path.stem.partition("-")[2]):
                return ffi().dlopen(str(path))
            path.unlink()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, f"{key}.so")
            _run(*command, "-shared", str(_SOURCES / "pass.c"), "-o", str(built), "-lm")
            move_durably(built, path := folder / f"{key}-{checksum(built)}.so")
        return ffi().dlopen(str(path))
    except OSError as error:
        raise ModelError(f"can't keep the compiled kernels in {folder}: {error}") from None


def _run(*command: str) -> bytes:
    try:
        result = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL)
    except OSError:
        raise ModelError(f"there is no C compiler ({command[0]}), such as gcc or clang") from None
    if result.returncode:
        raise ModelError(f"{command[0]} failed: {result.stderr.decode(errors='replace')[:300]}")
    return result.stdout
