"""Finds a `tritonserver`, and what it needs to run our models on this Python."""

import ctypes.util
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from remask_client import wire

_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


class ServerError(Exception):
    """Triton can't be started, or has ended by itself. The message names the cause."""


class TritonMissing(ServerError):
    """It is not installed, as it can't be on some systems."""


class Installation(NamedTuple):
    command: list[str]
    environment: dict[str, str]


def model_repository() -> Path:
    """Inside the package once installed from a wheel, and beside it in a clone."""
    package = Path(__file__).parents[1]
    inside = package / "model_repository"
    return inside if inside.is_dir() else package.parent / "model_repository"


def copy_models(source: Path, target: Path, gpus: Sequence[int]) -> None:
    """With an instance of the streaming model on each of `gpus`, if there are any."""
    shutil.copytree(source, target, copy_function=shutil.copyfile, dirs_exist_ok=True)
    if gpus:
        config = target / wire.STREAMING_MODEL / "config.pbtxt"
        placed = f"kind: KIND_GPU, gpus: {list(gpus)}"
        config.write_text(config.read_text("utf-8").replace("kind: KIND_CPU", placed), "utf-8")


def find_triton(scratch: Path) -> Installation:
    """The server in NVIDIA's wheel, or else one on PATH. `scratch` must outlive it."""
    wheel = importlib.util.find_spec("pytriton")
    on_path = shutil.which("tritonserver")
    if wheel and wheel.origin:
        found = _from_wheel(Path(wheel.origin).parent / "tritonserver", scratch)
    elif on_path:
        found = Installation([on_path], _prepend("PYTHONPATH", *filter(None, sys.path)))
    else:
        raise TritonMissing(
            "Triton is not installed. It comes with Remask's `triton` extra (Linux, glibc 2.35, "
            "Python 3.11 or 3.12), or can be a tritonserver on PATH"
        )
    if not np.__version__.startswith("1."):
        raise ServerError(
            f"Triton misreads its inputs under NumPy 2, which is in {Path(np.__file__).parent}: "
            "pip install 'numpy<2'"
        )
    # The backend takes its packages from the first `python3` on PATH.
    return Installation(
        found.command, found.environment | _prepend("PATH", str(Path(sys.executable).parent))
    )


def _from_wheel(root: Path, scratch: Path) -> Installation:
    """The wheel keeps a stub for each Python apart from the backend. Links bring them together."""
    backend = scratch / "backends" / "python"
    backend.mkdir(parents=True)
    stub = root / "python_backend_stubs" / _VERSION / "triton_python_backend_stub"
    for file in (stub, *(root / "backends" / "python").glob("*.*")):
        (backend / file.name).symlink_to(file)
    command = [str(root / "bin" / "tritonserver"), f"--backend-directory={backend.parent}"]
    return Installation(command, _libpython_path())


def _libpython_path() -> dict[str, str]:
    """Without this Python's shared library the server would hang, or load another Python's."""
    for folder in (sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")):
        if folder and Path(folder, f"libpython{_VERSION}.so.1.0").exists():
            return _prepend("LD_LIBRARY_PATH", str(folder))
    if sys.base_prefix == "/usr" and ctypes.util.find_library(f"python{_VERSION}"):
        return {}
    raise ServerError(
        f"Triton needs libpython{_VERSION}.so, which {sys.executable} lacks: install the "
        f"libpython{_VERSION} package, or use a Python that was built with --enable-shared"
    )


def _prepend(variable: str, *folders: str) -> dict[str, str]:
    return {variable: os.pathsep.join(filter(None, [*folders, os.environ.get(variable)]))}
