"""Tries runtimes and precisions from the fastest down, and says which works and why."""

import logging
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from remask.engine.limits import CPU, GPU, Limits
from remask.loading.calibration import prepare_calibrated
from remask.loading.devices import gpus_for, open_device, require
from remask.loading.exercise import warm_up
from remask.loading.models import mention_adapt
from remask.runtimes.base import Runtime
from remask.runtimes.gpus import Gpu
from remask.runtimes.machine import usable_memory
from remask.runtimes.native.library import load_library
from remask_client import RemaskError
from remask_export import Bundle, ModelError

log = logging.getLogger(__name__)

RUNTIMES = ("auto", "tensorrt", "torch", "onnxruntime-gpu", "native", "onnxruntime")

_CPU_RUNTIMES = ("native", "onnxruntime")
_GPU_PRECISIONS = ("fp8", "bf16", "fp16")


class _BadModel(ModelError):
    """No other choice would do better."""


class Choice(NamedTuple):
    runtime: str
    precision: str
    gpu: Gpu | None

    def __str__(self) -> str:
        return f"{self.runtime} in {self.precision} on {self.gpu.name if self.gpu else 'the CPU'}"


@dataclass
class Setup:
    choice: Choice
    bundle: Bundle
    limits: Limits
    rebuild: bool = False

    @cached_property
    def runtime(self) -> Runtime:
        """Each is imported on use, since a machine seldom has the libraries of all."""
        (name, _, gpu), bundle, limits = self.choice, self.bundle, self.limits
        if name == "native":
            from remask.runtimes.native.runtime import NativeRuntime

            return NativeRuntime(
                bundle, limits.for_runtime(bundle, CPU.token_budget), limits.threads
            )
        if name == "onnxruntime":
            from remask.runtimes.onnx_cpu import OnnxCpuRuntime

            return OnnxCpuRuntime(
                bundle, limits.for_runtime(bundle, CPU.token_budget), limits.threads
            )
        device, sizes = open_device(gpu), limits.for_runtime(bundle, GPU.token_budget)
        if name == "tensorrt" and gpu:
            from remask.loading.building import open_tensorrt

            return open_tensorrt(require(name, "gpu"), bundle, limits, gpu, device, self.rebuild)
        if name == "onnxruntime-gpu":
            from remask.runtimes.onnx_gpu import OnnxGpuRuntime

            return OnnxGpuRuntime(bundle, sizes, device)
        from remask.runtimes.pytorch import TorchRuntime

        return TorchRuntime(bundle, sizes, device)


def choose(
    model: str | Path | None,
    *,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    rebuild: bool = False,
    **options: Any,
) -> Setup:
    """A GPU's runtime has been opened and warmed up, since only that shows that it works."""
    if precision is None and model and Bundle.is_at(model):
        precision = Bundle.open(model).recipe.precision
    limits = {field.name: options.pop(field.name, None) for field in fields(Limits)}
    choices = _choices(runtime or "auto", device, precision)
    for choice in choices:
        try:
            setup = _set_up(model, choice, options, limits, rebuild)
            break
        except (ModelError, RemaskError, RuntimeError) as error:  # CUDA's are RuntimeErrors
            if isinstance(error, _BadModel) or (choice is choices[-1] and not choice.gpu):
                raise ModelError(error) from None
            if choice is choices[-1]:
                raise ModelError(f"can't use {choice}: {error}") from None
            log.warning("Can't use %s: %s", choice, error)
    if choices[0].gpu:
        log.log(logging.INFO if choice is choices[0] else logging.WARNING, "Using %s", choice)
    mention_adapt(setup.bundle)
    return setup


def _choices(runtime: str, device: str | None, precision: str | None) -> list[Choice]:
    """A runtime, a precision or a device that was named is never traded for another."""
    if runtime not in RUNTIMES:
        raise ModelError(f"unknown runtime {runtime}: use {', '.join(RUNTIMES)}")
    choices = []
    gpus = gpus_for(device)
    if gpus and precision != "int8":
        gpu = gpus[0]
        plain = precision or gpu.best_plain_precision
        choices += [
            Choice("tensorrt", precision or gpu.best_precision, gpu),
            Choice("tensorrt", plain, gpu),
            Choice("torch", plain, gpu),
            Choice("onnxruntime-gpu", precision or "fp16", gpu),
        ]
    if device in (None, "cpu"):
        if precision not in _GPU_PRECISIONS:
            choices += [Choice(name, precision or "fp32", None) for name in _CPU_RUNTIMES]
        if runtime == "torch" and not gpus:
            choices.append(Choice("torch", precision or "fp32", None))
    named = [choice for choice in dict.fromkeys(choices) if runtime in ("auto", choice.runtime)]
    if named:
        return named
    if gpus:
        raise ModelError(
            f"the runtime {runtime} can't run {precision or 'the model'} on this device"
        )
    needy = precision if runtime in ("auto", *_CPU_RUNTIMES) else runtime
    raise ModelError(f"{needy} needs a GPU, and none is in use: see `remask doctor`")


def _set_up(
    model: str | Path | None,
    choice: Choice,
    options: dict[str, Any],
    limits: dict[str, Any],
    rebuild: bool,
) -> Setup:
    """What is missing shows before anything is downloaded or exported."""
    runtime, precision, gpu = choice
    if runtime == "tensorrt":
        require(runtime, "gpu")
    elif runtime == "native":
        load_library()
    free = open_device(gpu).free_memory() if gpu else None
    try:
        bundle = prepare_calibrated(
            model, precision, gpu, memory=free or usable_memory(), **options
        )
    except ModelError as error:
        raise _BadModel(error) from None
    setup = Setup(choice, bundle, Limits.plan(bundle, free, runtime=runtime, **limits), rebuild)
    if gpu:
        warm_up(setup.runtime)
    return setup
