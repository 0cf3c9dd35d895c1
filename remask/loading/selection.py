"""Tries runtimes and precisions from the fastest down, and says which works and why."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from remask.bundle.bundle import Bundle
from remask.engine.limits import CPU, GPU, MB, Limits
from remask.errors import ModelError
from remask.loading.devices import gpus_for, open_device, require
from remask.loading.drafters import prepare_drafter
from remask.loading.fp8.cache import gated_cache_scales
from remask.loading.fp8.gate import fp8_shortfall, prepare_calibrated
from remask.loading.models import mention_adapt
from remask.loading.runtime_classes import head_class, runtime_class
from remask.loading.warmup import warm_up
from remask.runtimes.base import Runtime, RuntimeLimits
from remask.runtimes.gpus import FP8_CAPABILITY, Gpu
from remask.runtimes.machine import usable_memory
from remask.runtimes.memory import weight_bytes
from remask.runtimes.native.library import load_library
from remask.runtimes.paired import HeadRuntime, PairedRuntime, TappedRuntime
from remask_client import RemaskError

if TYPE_CHECKING:
    from remask.runtimes.gpu.device import Device

log = logging.getLogger(__name__)

RUNTIMES = ("auto", "tensorrt", "torch", "onnxruntime-gpu", "native", "onnxruntime")

_CPU_RUNTIMES = ("native", "onnxruntime")
_GPU_PRECISIONS = ("fp8", "bf16", "fp16")
_CPU_PRECISIONS = ("int8", "int4")
_SERVER_BYTES = 1024 * MB  # for Triton's own process, which starts after the pool is sized


class _BadModel(ModelError):
    """No other choice would do better."""


class _Slower(Exception):
    """The next choice has measured faster."""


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
    cache_scales: np.ndarray | None = None  # of the target's FP8 cache
    # The final limits, given the memory that is free once all but the KV cache is loaded.
    replan: Callable[[int], Limits] | None = None

    @cached_property
    def runtime(self) -> Runtime:
        """With a draft head, each of its passes also writes the head's context."""
        return self._runtimes[0]

    @property
    def draft_runtime(self) -> Runtime:
        """Its pool has as many pages as the target's."""
        return self._runtimes[1]

    @cached_property
    def engines(self) -> Path:
        from remask.loading.tensorrt import checked_engines

        assert self.choice.gpu
        trt = require("tensorrt", "gpu")
        return checked_engines(trt, self.bundle, self.limits, self.choice.gpu, self.rebuild)

    @cached_property
    def _runtimes(self) -> list[Runtime]:
        """The target's and any drafter's. Both exist before either's graphs are captured."""
        sizes = self._sizes._replace(pages=1) if self.replan else self._sizes
        opened: list[Any] = [self._open_target(sizes)]
        if self.cache_scales is not None:
            opened[0].set_cache_scales(self.cache_scales)
        if self.drafter:
            opened.append(self._open_drafter(self.drafter, sizes))
        runtimes = self._connect(opened)
        if self.replan:  # capturing has shown what the graphs and TensorRT's contexts take
            self.limits = self.replan(self._device.free_memory())
            for runtime in opened:
                runtime.resize(self._sizes)
            runtimes = self._connect(opened)
        return runtimes

    def _open_target(self, sizes: RuntimeLimits) -> TappedRuntime:
        name, taps = self.choice.runtime, self.drafter.taps if self.drafter else ()
        if name == "tensorrt":
            from remask.runtimes.gpu.tensorrt import TensorRTRuntime

            trt = require(name, "gpu")
            return TensorRTRuntime(trt, self.engines, self.bundle, sizes, self._device, taps)
        return runtime_class(name)(self.bundle, sizes, self._place, taps)

    def _open_drafter(self, drafter: Bundle, sizes: RuntimeLimits) -> Runtime:
        """It is too small to be worth an engine."""
        name = "torch" if self.choice.runtime == "tensorrt" else self.choice.runtime
        kind = head_class(name) if drafter.taps else runtime_class(name)
        return kind(drafter, sizes, self._place)

    def _connect(self, opened: list[Any]) -> list[Runtime]:
        """Pair the target with its draft head, if it has one, and then capture the graphs."""
        runtimes = list(opened)
        if self.drafter and self.drafter.taps:
            runtimes[0] = PairedRuntime(opened[0], cast("HeadRuntime", opened[1]))
        if self.choice.gpu and not self.limits.enforce_eager:
            began = time.perf_counter()
            if count := sum(runtime.capture_graphs() for runtime in opened):
                log.info("Captured %d CUDA graphs in %.1f s", count, time.perf_counter() - began)
        return runtimes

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
    limits["gpu_memory_utilization"] = options.pop("gpu_memory_utilization", None)
    choices = _with_modes(choices_for(runtime or "auto", device, precision), limits)
    options["may_quantise"] = precision is None
    options["keeps_four_bits"] = precision is None and runtime != "tensorrt"
    level, has_torch = logging.INFO, any(each.runtime == "torch" for each in choices)
    for choice in choices:
        try:
            setup = _set_up(model, choice, options, limits, rebuild, drafter, precision, has_torch)
            break
        except _Slower:
            continue
        except (ModelError, RemaskError, RuntimeError) as error:  # CUDA's are RuntimeErrors
            if isinstance(error, _BadModel) or (choice is choices[-1] and not choice.gpu):
                raise ModelError(error) from None
            if choice is choices[-1]:
                raise ModelError(f"can't use {choice}: {_with_remedy(error)}") from None
            log.warning("Can't use %s: %s", choice, _with_remedy(error))
            level = logging.WARNING
    if choices[0].gpu:
        log.log(level, "Using %s", setup.choice)
    if not setup.drafter and drafter is not False:
        mention_adapt(setup.bundle)
    return setup


def choices_for(runtime: str, device: str | None, precision: str | None) -> list[Choice]:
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
            Choice("torch", precision or gpu.best_precision, gpu),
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


def _with_modes(choices: list[Choice], limits: dict[str, Any]) -> list[Choice]:
    """Those that can keep an FP8 cache, or be batch-invariant, if that was asked for."""
    if limits["kv_cache_dtype"] == "fp8":
        choices = [each for each in choices if each.runtime in ("tensorrt", "torch")]
        if not choices:
            raise ModelError("an fp8 KV cache needs the tensorrt or torch runtime: use auto")
    if limits["batch_invariant"]:
        choices = batch_invariant(choices)
        if not choices:
            raise ModelError("on a GPU, only the torch runtime can be batch-invariant: use that")
    elif limits["batch_invariant"] is None:  # the default, unless another runtime was named
        choices = batch_invariant(choices) or choices
    return choices


def batch_invariant(choices: list[Choice]) -> list[Choice]:
    return [each for each in choices if each.runtime == "torch" or not each.gpu]


def _with_remedy(error: Exception) -> str:
    if "out of memory" not in str(error):
        return str(error)
    return (
        "the GPU ran out of memory. Lower --kv-cache-mb or --max-context, "
        "or see in nvidia-smi what else is using it"
    )


def _set_up(
    model: str | Path | None,
    choice: Choice,
    options: dict[str, Any],
    limits: dict[str, Any],
    rebuild: bool,
    drafter: str | Path | bool | None,
    named_precision: str | None,
    may_use_torch: bool,
) -> Setup:
    """What is missing shows before anything is downloaded or exported."""
    runtime, precision, gpu = choice
    if runtime == "tensorrt":
        require(runtime, "gpu")
    elif runtime == "native":
        load_library()
    free = _free_memory(gpu, precision, limits["kv_cache_dtype"]) if gpu else None
    limits, budget = limits.copy(), free
    if gpu and limits["batch_invariant"] is None:
        limits["batch_invariant"] = runtime == "torch"
    if (share := limits.pop("gpu_memory_utilization")) and gpu and free:
        budget = min(free, int(share * gpu.memory))
    if runtime not in _CPU_RUNTIMES:
        options = options | {"may_quantise": False}
        if (limits["max_num_batched_tokens"] or 0) > (most := GPU.token_budget):
            log.warning("--max-num-batched-tokens is lowered to %d, the most for %s", most, runtime)
            limits["max_num_batched_tokens"] = most
    try:
        memory, with_engines = budget or usable_memory(), runtime == "tensorrt"
        bundle = prepare_calibrated(
            model, precision, gpu, memory=memory, with_engines=with_engines, **options
        )
        draft_bundle = prepare_drafter(drafter, bundle, runtime in _CPU_RUNTIMES)
    except ModelError as error:
        raise _BadModel(error) from None
    if runtime == "tensorrt" and any(name.endswith(".packed") for name, _ in bundle.tensors()):
        raise ModelError("TensorRT can't take a checkpoint's own quantisation: use torch, or fp8")
    if shortfall := fp8_shortfall(bundle):
        if not named_precision:
            raise ModelError(shortfall)
        log.warning("%s. Without --precision it would run in bf16", shortfall)
    choice, scales = choice._replace(precision=bundle.recipe.precision), None
    if limits["kv_cache_dtype"] == "fp8" and (scales := gated_cache_scales(bundle, gpu)) is None:
        limits["kv_cache_dtype"] = "auto"
    plan = partial(Limits.plan, bundle, budget, runtime=runtime, drafter=draft_bundle, **limits)
    # Without graphs, a pass takes its memory as it runs, so that must be estimated.
    if free is None or runtime == "onnxruntime-gpu" or limits["enforce_eager"]:
        setup = Setup(choice, bundle, plan(), rebuild, draft_bundle, scales)
    else:
        weights = sum(weight_bytes(each, runtime) for each in (bundle, draft_bundle) if each)
        setup = Setup(choice, bundle, plan(taken=weights), rebuild, draft_bundle, scales)
        if limits["kv_cache_mb"] is None:
            setup.replan = lambda left: plan(taken=max(free - left, weights) + _SERVER_BYTES)
    if runtime == "tensorrt":
        from remask.loading.tensorrt import torch_is_faster

        if torch_is_faster(setup.engines) and may_use_torch:
            raise _Slower
    if gpu:
        warm_up(setup.runtime)
    return setup


def _free_memory(gpu: Gpu, precision: str, kv_cache_dtype: str | None) -> int:
    """Of a GPU that has what the kernels need."""
    if "fp8" in (precision, kv_cache_dtype) and gpu.capability < FP8_CAPABILITY:
        plain = gpu.best_plain_precision
        remedy = f"--precision {plain}" if precision == "fp8" else "--kv-cache-dtype auto"
        raise ModelError(f"{gpu.name} has no FP8, which needs Ada, Hopper or later: use {remedy}")
    device = open_device(gpu)
    device.kernels()
    return device.free_memory()
