"""Tries runtimes and precisions from the fastest down, and says which works and why."""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from remask.bundle.bundle import Bundle, Origin, Recipe
from remask.config import BUNDLE_SETTINGS, GPU, EngineConfig, SettingError, named_loras
from remask.engine.draft_model import DraftSetup
from remask.engine.limits import MB, Limits, model_bytes
from remask.errors import ModelError
from remask.loading.choices import Choice, choices_for
from remask.loading.devices import open_device
from remask.loading.drafters import prepare_drafter
from remask.loading.fp8.cache import gated_cache_scales
from remask.loading.fp8.gate import fp8_shortfall, prepare_calibrated
from remask.loading.loras import with_lora_folders, with_loras
from remask.loading.models import mention_adapt
from remask.loading.pairs import automatic_drafters
from remask.loading.setup import Setup
from remask.loading.warmup import gpu_latency, tokens_a_pass, warm_up
from remask.models.architecture import Architecture
from remask.runtimes.hardware import FP8_CAPABILITY, Gpu, usable_memory
from remask.runtimes.memory import share_of_a_rank
from remask.runtimes.registry import RUNTIMES, RuntimeSpec
from remask_client import RemaskError
from remask_export.checkpoint.detect import Recognised

log = logging.getLogger(__name__)

_SERVER_BYTES = 1024 * MB  # for Triton's own process, which starts after the pool is sized
# An automatic drafter must leave this many tokens of the context, and this share of it.
_LEAST_CONTEXT, _LEAST_CONTEXT_SHARE = 8192, 0.25
_MEASURING_CONTEXT, _MEASURING_BATCH = 384, 8


class _LacksOperator(ModelError):
    """The runtime can't run this model, but the next one may."""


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
    if not setup.drafter and config.drafter is not False:
        mention_adapt(setup.bundle)
    return setup


def _features(config: EngineConfig) -> EngineConfig:
    size, loras = config.tensor_parallel_size, config.lora_modules
    return EngineConfig(tensor_parallel_size=size, lora_modules=loras)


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
