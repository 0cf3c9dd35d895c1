"""Report this machine's driver, libraries and memory, and whether a model would run on it."""

import argparse
import platform
import tempfile
from importlib import metadata
from pathlib import Path

from remask.bundle.files import home
from remask.cli import flags
from remask.errors import ModelError
from remask.loading.devices import open_device
from remask.loading.preflight import verdict_on
from remask.runtimes.hardware import Gpu, find_gpus, usable_cores, usable_memory
from remask.runtimes.native.library import load_library
from remask.runtimes.registry import require
from remask.serving.installation import ServerError, find_triton

_LIBRARIES = (
    "remask",
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "torch",
    "triton",
    "tensorrt-cu13",
)
_DRIVER_VERSION = Path("/sys/module/nvidia/version")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="none of its weights is downloaded"
    )
    flags.add_setting(parser, "revision")
    flags.add_setting(parser, "family")


def run(arguments: argparse.Namespace) -> None:
    gpus = find_gpus()
    facts = {
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "CPU": f"{usable_cores()} cores and {usable_memory() / 1e9:.1f} GB of memory to use",
        "REMASK_HOME": str(home()),
        **{name: _version(name) for name in _LIBRARIES},
        "Triton server": _triton(),
        "NVIDIA driver": _driver(gpus),
        **{f"GPU {gpu.number}": _describe(gpu) for gpu in gpus},
    }
    if not gpus:
        facts["First choice"] = _cpu_choice()
    _show(facts)
    if arguments.model:
        _show({"Model": arguments.model})
        _show(verdict_on(arguments.model, arguments.revision, arguments.family))


def _show(facts: dict[str, str]) -> None:
    for name, fact in facts.items():
        print(f"{name:<16} {fact}", flush=True)


def _cpu_choice() -> str:
    try:
        load_library()
    except ModelError as error:
        return f"onnxruntime in fp32 on the CPU. Our own kernels would be faster, but {error}"
    return "native in fp32 on the CPU"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _triton() -> str:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return find_triton(Path(scratch)).command[0]
        except ServerError as error:
            return str(error)


def _driver(gpus: list[Gpu]) -> str:
    if not gpus:
        return "none that shows a GPU"
    version = _DRIVER_VERSION.read_text("ascii").strip() if _DRIVER_VERSION.exists() else "present"
    return f"{version}, for CUDA up to {gpus[0].cuda}"


def _describe(gpu: Gpu) -> str:
    about = "{}, SM {}.{}, {:.0f} GB".format(gpu.name, *gpu.capability, gpu.memory / 1e9)
    try:
        device = open_device(gpu)
        about += f", {device.free_memory() / 1e9:.0f} GB free"
        device.kernels()
    except (ModelError, RuntimeError) as error:
        return f"{about}. Unusable: {error}"
    about += f". First choice: torch in {gpu.best_precision}"
    try:
        version = require("tensorrt", "gpu").__version__
    except ModelError as error:
        return f"{about}. No TensorRT, since we {error}"
    return f"{about}, or with --no-batch-invariant TensorRT {version} if it is faster"
