"""Tries runtimes and precisions from the fastest down, and says which works and why."""

import logging
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from remask.engine.limits import CPU, GPU, Limits
from remask.loading.calibration import prepare_calibrated
from remask.loading.devices import gpus_for, open_device, require
from remask.loading.drafters import prepare_drafter
from remask.loading.exercise import warm_up
from remask.loading.models import mention_adapt
from remask.loading.runtime_classes import head_class, runtime_class
from remask.runtimes.base import Runtime, RuntimeLimits
from remask.runtimes.dflash.paired import HeadRuntime, PairedRuntime, TappedRuntime
from remask.runtimes.gpus import Gpu
from remask.runtimes.machine import usable_memory
from remask.runtimes.native.library import load_library
from remask_client import RemaskError
from remask_export import Bundle, ModelError

if TYPE_CHECKING:
    from remask.runtimes.device import Device

log = logging.getLogger(__name__)

RUNTIMES = ("auto", "tensorrt", "torch", "onnxruntime-gpu", "native", "onnxruntime")

_CPU_RUNTIMES = ("native", "onnxruntime")
_GPU_PRECISIONS = ("fp8", "bf16", "fp16")
_CPU_PRECISIONS = ("int8", "int4")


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
    drafter: Bundle | None = None

    @cached_property
    def runtime(self) -> Runtime:
        """With a draft head, each of its passes also writes the head's context."""
        name, _, gpu = self.choice
        taps = self.drafter.taps if self.drafter else ()
        target: TappedRuntime
        if name == "tensorrt" and gpu:
            from remask.loading.building import open_tensorrt

            trt, device = require(name, "gpu"), self._device
            target = open_tensorrt(trt, self.bundle, self.limits, gpu, device, self.rebuild, taps)
        else:
            target = runtime_class(name)(self.bundle, self._sizes, self._place, taps)
        return PairedRuntime(target, cast("HeadRuntime", self.draft_runtime)) if taps else target

    @cached_property
    def draft_runtime(self) -> Runtime:
        """Its pool has as many pages as the target's. It is too small to be worth an engine."""
        assert self.drafter
        name = "torch" if self.choice.runtime == "tensorrt" else self.choice.runtime
        kind = head_class(name) if self.drafter.taps else runtime_class(name)
        return kind(self.drafter, self._sizes, self._place)

    @property
    def _sizes(self) -> RuntimeLimits:
        usual = CPU if self.choice.runtime in _CPU_RUNTIMES else GPU
        return self.limits.for_runtime(self.bundle, usual.token_budget)

    @property
    def _place(self) -> "int | Device":
        return self.limits.threads if self.choice.runtime in _CPU_RUNTIMES else self._device

    @cached_property
    def _device(self) -> "Device":
        """One for both models: a head reads the target's features, so they must share a stream."""
        return open_device(self.choice.gpu)


def choose(
    model: str | Path | None,
    *,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    rebuild: bool = False,
    drafter: str | Path | bool | None = True,
    **options: Any,
) -> Setup:
    """A GPU's runtime has been opened and warmed up, since only that shows that it works."""
    if precision is None and model and Bundle.is_at(model):
        precision = Bundle.open(model).recipe.precision
    limits = {field.name: options.pop(field.name, None) for field in fields(Limits)}
    choices = _choices(runtime or "auto", device, precision)
    options["may_quantise"] = precision is None
    for choice in choices:
        try:
            setup = _set_up(model, choice, options, limits, rebuild, drafter)
            break
        except (ModelError, RemaskError, RuntimeError) as error:  # CUDA's are RuntimeErrors
            if isinstance(error, _BadModel) or (choice is choices[-1] and not choice.gpu):
                raise ModelError(error) from None
            if choice is choices[-1]:
                raise ModelError(f"can't use {choice}: {error}") from None
            log.warning("Can't use %s: %s", choice, error)
    if choices[0].gpu:
        log.log(logging.INFO if choice is choices[0] else logging.WARNING, "Using %s", choice)
    if not setup.drafter and drafter is not False:
        mention_adapt(setup.bundle)
    return setup


def _choices(runtime: str, device: str | None, precision: str | None) -> list[Choice]:
    """A runtime, a precision or a device that was named is never traded for another."""
    if runtime not in RUNTIMES:
        raise ModelError(f"unknown runtime {runtime}: use {', '.join(RUNTIMES)}")
    choices = []
    gpus = gpus_for(device)
    if gpus and precision not in _CPU_PRECISIONS:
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
        elif precision == "bf16" and not gpus:
            choices.append(Choice("native", precision, None))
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
    drafter: str | Path | bool | None,
) -> Setup:
    """What is missing shows before anything is downloaded or exported."""
    runtime, precision, gpu = choice
    if runtime == "tensorrt":
        require(runtime, "gpu")
    elif runtime == "native":
        load_library()
    free = open_device(gpu).free_memory() if gpu else None
    if runtime not in _CPU_RUNTIMES:
        options = options | {"may_quantise": False}
    try:
        bundle = prepare_calibrated(
            model, precision, gpu, memory=free or usable_memory(), **options
        )
        draft_bundle = prepare_drafter(drafter, bundle, runtime in _CPU_RUNTIMES)
    except ModelError as error:
        raise _BadModel(error) from None
    plan = Limits.plan(bundle, free, runtime=runtime, drafter=draft_bundle, **limits)
    setup = Setup(
        choice._replace(precision=bundle.recipe.precision), bundle, plan, rebuild, draft_bundle
    )
    if gpu:
        warm_up(setup.runtime)
    return setup
