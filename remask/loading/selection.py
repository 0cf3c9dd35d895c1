"""Tries runtimes and precisions from the fastest down, and says which works and why."""

import gc
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from remask.bundle.bundle import Bundle, Origin, Recipe
from remask.config import BUNDLE_SETTINGS, CPU, GPU, EngineConfig, SettingError, named_loras
from remask.engine.draft_model import DraftSetup
from remask.engine.limits import MB, Limits, model_bytes, takes_fp8_cache
from remask.errors import ModelError
from remask.loading.devices import first_of_each_group, open_device
from remask.loading.drafters import prepare_drafter
from remask.loading.fp8.cache import gated_cache_scales
from remask.loading.fp8.gate import fp8_shortfall, prepare_calibrated
from remask.loading.loras import with_lora_folders, with_loras
from remask.loading.models import mention_adapt
from remask.loading.pairs import automatic_drafters
from remask.loading.warmup import gpu_latency, tokens_a_pass, warm_up
from remask.models.architecture import Architecture
from remask.runtimes.base import Runtime, RuntimeLimits
from remask.runtimes.hardware import FP8_CAPABILITY, Gpu, usable_memory
from remask.runtimes.memory import share_of_a_rank
from remask.runtimes.paired import PairedRuntime
from remask.runtimes.registry import RUNTIMES, RuntimeSpec
from remask_client import RemaskError
from remask_export.checkpoint.detect import Recognised

if TYPE_CHECKING:
    from remask.runtimes.gpu.device import Device

log = logging.getLogger(__name__)

_SERVER_BYTES = 1024 * MB  # for Triton's own process, which starts after the pool is sized
# An automatic drafter must leave this many tokens of the context, and this share of it.
_LEAST_CONTEXT, _LEAST_CONTEXT_SHARE = 8192, 0.25
_MEASURING_CONTEXT, _MEASURING_BATCH = 384, 8


class _LacksOperator(ModelError):
    """The runtime can't run this model, but the next one may."""


class Choice(NamedTuple):
    runtime: str
    precision: str
    gpu: Gpu | None

    def __str__(self) -> str:
        return f"{self.runtime} in {self.precision} on {self.gpu.name if self.gpu else 'the CPU'}"

    @property
    def spec(self) -> RuntimeSpec:
        return RUNTIMES[self.runtime]

    @property
    def smaller_precisions(self) -> list[str]:
        """Those that this runtime and device offer a model that doesn't fit, the best first."""
        offered = ["int8", "int4"]
        if self.gpu:
            offered = [self.gpu.best_plain_precision]
            offered += ["fp8"] if self.gpu.capability >= FP8_CAPABILITY else []
        return [each for each in offered if each in self.spec.precisions]

    def load_libraries(self) -> None:
        """Raise if the runtime's library, PyTorch or the GPU kernels can't be loaded."""
        self.spec.load_library()
        if self.spec.for_gpu:
            open_device(self.gpu).kernels()


@dataclass
class Setup:
    """A model's bundles and limits. Its runtimes are opened on first use."""

    choice: Choice
    bundle: Bundle
    limits: Limits
    rebuild: bool = False
    drafter: Bundle | None = None
    cache_scales: np.ndarray | None = None  # of the target's FP8 cache
    # The final limits, given the memory that is free once all but the KV cache is loaded.
    replan: Callable[[int], Limits] | None = None
    lora_folders: Mapping[str, str] | None = None

    @cached_property
    def runtime(self) -> Runtime:
        """The target's runtime. With a draft head, each pass also writes the head's context."""
        return self._runtimes[0]

    @property
    def draft_runtime(self) -> Runtime:
        """The drafter's runtime, whose pool has as many pages as the target's."""
        return self._runtimes[1]

    @cached_property
    def engines(self) -> Path:
        from remask.loading.tensorrt import checked_engines

        assert self.choice.gpu
        trt = self.choice.spec.load_library()
        return checked_engines(trt, self.bundle, self.limits, self.choice.gpu, self.rebuild)

    @cached_property
    def _runtimes(self) -> list[Runtime]:
        """Open the target and any drafter, and only then capture their CUDA graphs."""
        sizes = self._sizes._replace(pages=1) if self.replan else self._sizes
        opened: list[Any] = [self._open_target(sizes)]
        if self.cache_scales is not None:
            opened[0].set_cache_scales(self.cache_scales)
        if self.drafter:
            opened.append(self._open_drafter(self.drafter, sizes))
        runtimes = self._connect(opened)
        if self.replan:  # capturing has shown what the graphs and TensorRT's contexts take
            self.limits = self.replan(opened[0].group.least_free_memory(self._device))
            for runtime in opened:
                runtime.resize(self._sizes._replace(ranks=runtime.limits.ranks))
            runtimes = self._connect(opened)
        return runtimes

    def _open_target(self, sizes: RuntimeLimits) -> Any:
        spec, taps = self.choice.spec, self.drafter.taps if self.drafter else ()
        if spec.name == "tensorrt":
            trt = spec.load_library()
            return spec.open(trt, self.engines, self.bundle, sizes, self._device, taps)
        return spec.open(self.bundle, sizes, self._place, taps)

    def _open_drafter(self, drafter: Bundle, sizes: RuntimeLimits) -> Any:
        """A drafter is too small to be worth a TensorRT engine, or several ranks."""
        name = "torch" if self.choice.runtime == "tensorrt" else self.choice.runtime
        sizes = sizes._replace(
            fp8_cache=sizes.fp8_cache and takes_fp8_cache(drafter), int8_cache=False, ranks=1
        )
        return RUNTIMES[name].open(drafter, sizes, self._place)

    def _connect(self, opened: list[Any]) -> list[Runtime]:
        """Pair the target with its draft head, if it has one, and then capture the graphs."""
        runtimes = list(opened)
        if self.drafter and self.drafter.taps:
            runtimes[0] = PairedRuntime(opened[0], opened[1])
        if self.choice.gpu and not self.limits.enforce_eager:
            began = time.perf_counter()
            if count := sum(runtime.capture_graphs() for runtime in opened):
                log.info("Captured %d CUDA graphs in %.1f s", count, time.perf_counter() - began)
        return runtimes

    @property
    def _sizes(self) -> RuntimeLimits:
        usual = GPU if self.choice.spec.for_gpu else CPU
        return self.limits.for_runtime(self.bundle, usual.token_budget)

    @property
    def _place(self) -> "int | Device":
        return self._device if self.choice.spec.for_gpu else self.limits.threads

    @cached_property
    def _device(self) -> "Device":
        """One for both models: a head reads the target's features, so they must share a stream."""
        return open_device(self.choice.gpu)


_Plan = Callable[[Bundle | None], Setup]  # sizes the KV cache beside a drafter, or beside none


def choose(model: str | Path | None = None, *, rebuild: bool = False, **keywords: Any) -> Setup:
    """`set_up`, with the keywords of `Engine.load`."""
    return set_up(EngineConfig(model, **keywords), rebuild)


def set_up(config: EngineConfig, rebuild: bool = False) -> Setup:
    """Take the first choice that works. On a GPU only a warm-up shows that, so it has had one."""
    if config.precision is None and config.model and Bundle.is_at(config.model):
        config = replace(config, precision=Bundle.open(config.model).recipe.precision)
    choices, level = choices_for(config), logging.INFO
    config = with_lora_folders(config)
    for choice in choices:
        try:
            plan = _planner(config, choice, rebuild)
            if setup := _with_drafter(config.drafter, plan, choices):
                break
        except SettingError:
            raise
        except (ModelError, RemaskError, RuntimeError) as error:  # CUDA's are RuntimeErrors
            if choice is choices[-1]:
                cause = f"can't use {choice}: {_with_remedy(error)}" if choice.gpu else error
                raise ModelError(cause) from None
            log.warning("Can't use %s: %s", choice, _with_remedy(error))
            level = logging.WARNING
    assert setup
    if choices[0].gpu:
        log.log(level, "Using %s", setup.choice)
        if config.runtime in (None, "auto") and (
            why := RUNTIMES["tensorrt"].why_not(None, _features(config))
        ):
            log.info("TensorRT is left out: %s", why)
    bundle = setup.bundle
    had_choices = automatic_drafters(bundle.recipe.origin.model, bundle.architecture)
    if not (setup.drafter or had_choices) and config.drafter is not False:
        mention_adapt(bundle)
    return setup


def _features(config: EngineConfig) -> EngineConfig:
    size, loras = config.tensor_parallel_size, config.lora_modules
    return EngineConfig(tensor_parallel_size=size, lora_modules=loras)


def choices_for(config: EngineConfig) -> list[Choice]:
    """What to try, the fastest first. A named runtime, precision or device is never replaced."""
    named = None if config.runtime == "auto" else config.runtime
    if named and named not in RUNTIMES:
        raise SettingError(f"unknown runtime {named}: use auto, {', '.join(RUNTIMES)}")
    ranks, choices = config.tensor_parallel_size or 1, []
    gpu = next(iter(first_of_each_group(config.device, ranks)), None)
    if ranks > 1 and not (named or gpu):
        named = "torch"
    may_use_cpu = config.device in (None, "cpu") and (
        named or not gpu or config.precision != "bf16"
    )
    for spec in [RUNTIMES[named]] if named else RUNTIMES.values():
        if spec.for_gpu and gpu:
            usual = config.precision or spec.default_precision
            for best in (gpu.best_precision, gpu.best_plain_precision):
                choices.append(Choice(spec.name, usual or best, gpu))
        elif may_use_cpu and (named == "torch" or not spec.for_gpu):  # PyTorch also runs on a CPU
            choices.append(Choice(spec.name, config.precision or "fp32", None))
    if not choices:
        needs = "runs only on a CPU" if gpu else "needs a GPU, and none is in use"
        raise SettingError(f"{named} {needs}: see `remask doctor`")
    reasons = {choice: choice.spec.why_not(None, config) for choice in choices}
    if not (choices := [choice for choice, reason in reasons.items() if not reason]):
        raise SettingError("; ".join(sorted(set(map(str, reasons.values())))))
    if config.batch_invariant is None:  # it is the default, unless another runtime was named
        choices = [choice for choice in choices if choice.spec.batch_invariant] or choices
    return sorted(choices, key=lambda choice: choice.precision != "fp8")


def _with_drafter(
    named: str | Path | bool | None, plan: _Plan, choices: list[Choice]
) -> Setup | None:
    """With the named drafter, or the first automatic one that works. None if `torch` is faster."""
    alone, measure = plan(None), partial(_measure_head, plan)
    target, context = alone.bundle, alone.limits.max_context
    on_cpu = not alone.choice.spec.for_gpu
    if named and named is not True:
        try:
            drafter = prepare_drafter(named, target, on_cpu, measure)
        except ModelError as error:  # the drafter is at fault, whatever the runtime
            raise SettingError(error) from None
        return _tried(plan(drafter), choices)

    def with_automatic(name: str) -> Setup | None:
        setup = plan(prepare_drafter(name, target, on_cpu, measure, is_automatic=True))
        least = min(context, max(_LEAST_CONTEXT, _LEAST_CONTEXT_SHARE * context))
        if (left := setup.limits.max_context) < least:
            raise ModelError(f"not enough memory: it leaves {left} of {context} tokens of context")
        return _tried(setup, choices)

    names, failures = automatic_drafters(target.recipe.origin.model, target.architecture), []
    for name in () if named is False else names:
        try:
            setup = with_automatic(name)
            break
        except Exception as error:  # the model can be served without it, whatever went wrong
            failures.append(f"{name} ({error})")
        gc.collect()  # its runtimes may hold the GPU's memory
    else:
        setup = _tried(alone, choices)
    if setup and failures:
        instead = setup.drafter.recipe.origin.model if setup.drafter else "copying from the context"
        log.warning("Drafting by %s, since we can't use %s", instead, " or ".join(failures))
    return setup


def _tried(setup: Setup, choices: list[Choice]) -> Setup | None:
    if _is_slower_than_torch(setup, choices):
        return None
    if setup.choice.gpu:
        warm_up(setup.runtime)
    return setup


def _measure_head(plan: _Plan, head: Bundle) -> float:
    """Its tokens a pass, on runtimes with small pools, which are freed afterwards."""
    full = plan(head)
    limits = replace(
        full.limits,
        max_context=min(full.limits.max_context, _MEASURING_CONTEXT),
        max_batch=min(full.limits.max_batch, _MEASURING_BATCH),
        kv_cache_mb=None,
        prefix_cache_mb=0,
        snapshots=0,
        enforce_eager=True,
    )
    choice = full.choice._replace(runtime=full.choice.runtime.replace("tensorrt", "torch"))
    small = replace(full, choice=choice, limits=limits, replan=None)
    drafter = DraftSetup(head, small.draft_runtime, gpu_latency())
    tokens = tokens_a_pass(small.bundle, limits, small.runtime, drafter)
    del small, drafter
    gc.collect()
    return tokens


def _planner(config: EngineConfig, choice: Choice, rebuild: bool) -> _Plan:
    """Check the libraries, and then export the target."""
    spec, gpu = choice.spec, choice.gpu
    if gpu:
        _check_fp8_support(gpu, choice.precision, config.kv_cache_dtype)
    choice.load_libraries()
    budget = free = open_device(gpu).free_memory() if gpu else None
    if gpu and free and config.gpu_memory_utilization:
        budget = min(free, int(config.gpu_memory_utilization * gpu.memory))
    if gpu and config.batch_invariant is None:
        config = replace(config, batch_invariant=spec.batch_invariant)
    if spec.for_gpu and (config.max_num_batched_tokens or 0) > (most := GPU.token_budget):
        log.warning("--max-num-batched-tokens is lowered to %d, the most for %s", most, spec.name)
        config = replace(config, max_num_batched_tokens=most)

    bundle, ranks = _prepare_target(config, choice, budget), config.tensor_parallel_size or 1
    in_engines = (name for name in bundle.index if ".experts." not in name)
    if spec.name == "tensorrt" and any(name.endswith(".packed") for name in in_engines):
        raise ModelError("TensorRT can't take a checkpoint's own quantisation: use torch, or fp8")
    if shortfall := fp8_shortfall(bundle):
        if not config.precision:
            raise ModelError(shortfall)
        log.warning("%s. Without --precision it would run in bf16", shortfall)
    choice, scales = choice._replace(precision=bundle.recipe.precision), None
    if (
        config.kv_cache_dtype == "fp8"
        and (scales := gated_cache_scales(bundle, gpu, ranks)) is None
    ):
        config = replace(config, kv_cache_dtype="auto")
    folders = named_loras(config.lora_modules or ())
    bundle = with_loras(bundle, folders)

    def with_drafter(drafter: Bundle | None) -> Setup:
        if drafter:
            _check_operators(spec, config, drafter.architecture)
        plan = partial(Limits.plan, bundle, budget, config, runtime=spec.name, drafter=drafter)
        # Without CUDA graphs, a pass takes its memory as it runs, so that must be estimated.
        if free is None or spec.name == "onnxruntime-gpu" or config.enforce_eager:
            return Setup(choice, bundle, plan(), rebuild, drafter, scales, lora_folders=folders)
        weights = model_bytes(bundle, drafter, spec.name, True, ranks)
        setup = Setup(
            choice, bundle, plan(taken=weights), rebuild, drafter, scales, lora_folders=folders
        )
        if config.kv_cache_mb is None:
            others = free - setup.limits.state_bytes  # the states are allocated again as well
            setup.replan = lambda left: plan(taken=max(others - left, weights) + _SERVER_BYTES)
        return setup

    return with_drafter


def _prepare_target(config: EngineConfig, choice: Choice, gpu_memory: int | None) -> Bundle:
    """Find or export its bundle. Settings are checked before any download."""
    spec, ranks = choice.spec, config.tensor_parallel_size or 1

    def vet(recognised: Recognised, precision: str) -> None:
        _check_operators(spec, config, a := recognised.architecture)
        _check_ranks(a, ranks)
        # A lower bound: the FP8 gate also exports bf16, and `native` only maps the embedding.
        weights = min(map(recognised.bytes_in, (precision, choice.precision)))
        weights = max(weights - 4 * a.vocab * a.hidden - 2 * a.per_layer_parameters, 0)
        weights *= share_of_a_rank(a, ranks)
        Limits.plan(
            _unwritten_bundle(recognised, precision), gpu_memory, config, taken=int(weights)
        )

    options = {name: getattr(config, name) for name in BUNDLE_SETTINGS}
    options["precision"] = choice.precision
    try:
        bundle = prepare_calibrated(
            config.model,
            gpu=choice.gpu,
            ranks=ranks,
            memory=ranks * gpu_memory if gpu_memory else usable_memory(),
            smaller_precisions=choice.smaller_precisions,
            may_quantise=not config.precision and not spec.for_gpu,
            keeps_four_bits=not config.precision and config.runtime != "tensorrt",
            with_engines=spec.name == "tensorrt",
            vet=vet,
            **options,
        )
    except _LacksOperator:
        raise
    except ModelError as error:  # the model is at fault, whatever the runtime
        raise SettingError(error) from None
    _check_operators(spec, config, bundle.architecture)
    _check_ranks(bundle.architecture, ranks)
    return bundle


def _check_operators(spec: RuntimeSpec, config: EngineConfig, a: Architecture) -> None:
    if reason := spec.why_not(a.program, config):
        raise _LacksOperator(reason)


def _check_ranks(a: Architecture, ranks: int) -> None:
    try:
        a.on_a_rank(ranks)
    except ModelError as error:
        usable = ", ".join(map(str, a.tensor_parallel_sizes()))
        raise SettingError(f"{error}. These sizes do: {usable}") from None


def _unwritten_bundle(recognised: Recognised, precision: str) -> Bundle:
    """A bundle with no files yet, which is enough to plan its limits."""
    family, recipe = recognised.family, Recipe(Origin("", "", ""), precision, None, None, False)
    a, decoding = recognised.architecture, family.decoding
    return Bundle(Path(), recipe, family.name, a, decoding, 0, [], {}, 0, 0, None, None)


def _check_fp8_support(gpu: Gpu, precision: str, kv_cache_dtype: str | None) -> None:
    if "fp8" in (precision, kv_cache_dtype) and gpu.capability < FP8_CAPABILITY:
        plain = gpu.best_plain_precision
        remedy = f"--precision {plain}" if precision == "fp8" else "--kv-cache-dtype auto"
        raise SettingError(f"{gpu.name} has no FP8, which needs Ada, Hopper or later: use {remedy}")


def _is_slower_than_torch(setup: Setup, choices: list[Choice]) -> bool:
    """For TensorRT, build the engines, and compare their timings if `torch` is a choice too."""
    if setup.choice.runtime != "tensorrt":
        return False
    from remask.loading.tensorrt import torch_is_faster

    return torch_is_faster(setup.engines) and any(each.runtime == "torch" for each in choices)


def _with_remedy(error: Exception) -> str:
    if "out of memory" not in str(error):
        return str(error)
    return (
        "the GPU ran out of memory. Lower --kv-cache-mb or --max-context, "
        "or see in nvidia-smi what else is using it"
    )
