"""Chooses which matrices go to FP8, by comparing the model in FP8 with its bf16 self."""

import logging
import shutil
from collections.abc import Sequence
from functools import partial
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remask.bundle.bundle import Bundle
from remask.config import GPU
from remask.engine.cache.manager import pages_for
from remask.engine.limits import MB, Limits, page_bytes
from remask.loading.devices import open_device
from remask.loading.models import prepare_bundle
from remask.loading.warmup import TASKS, exercise
from remask.runtimes.hardware import Gpu, find_gpus
from remask_export.exporter import bundles_home
from remask_export.writer import Fp8Plan

if TYPE_CHECKING:
    from remask.runtimes.gpu.device import Device

log = logging.getLogger(__name__)

LEAST_FP8_AGREEMENT = 0.95  # the share of bf16's top tokens that FP8 must keep
_AIM = 0.96  # the gate aims higher than it requires, since its figure comes from a sample
_BF16_SHARES = (0.05, 0.15, 0.3)  # shares of the layers' weights. With more, FP8 gains too little
_CONTEXT, _ANSWER_TOKENS = 2048, 96
_POOL_TOKENS = 6144  # for all tasks at once. A context for each would take 11 GB for a 70B model
_WEIGHTS_SHARE = 0.9  # the share of free memory that a fallback's weights may take

# The gate's tasks. The matrices are ranked on other ones.
HELD_OUT = (
    "How does a refrigerator keep food cold?",
    "Write a JavaScript function that groups a list of objects by one key.",
    "A train covers 312 km in 2 h 36 min. What is its average speed? Show the steps.",
    "Write a friendly reminder to a customer whose invoice is two weeks overdue.",
    "What is the difference between a process and a thread?",
    "Schreibe drei Sätze über das Wetter im Herbst.",
    "Write an SQL query for each customer's most recent order, and explain it.",
    "Tell a short story about a lighthouse keeper who loses her glasses.",
    "Prove that the sum of two odd numbers is even.",
    "List the steps for changing a bicycle's flat tyre.",
    "Write a Python function that checks whether the brackets in a string are balanced.",
    "Why did printing spread so quickly through Europe?",
    "Give a YAML configuration for a web service with two replicas and a health check.",
    "Plan three dinners for a family that eats no meat.",
    "What does the regular expression ^(\\d{3})-(\\w+)$ match? Give examples.",
    "Describe the trends in this log, and name the worst hours.\n"
    + "".join(f"{n % 24:02}:00 node {n % 7} served {n * 37 % 900} calls\n" for n in range(72)),
)


def prepare_calibrated(
    model: str | Path | None,
    precision: str | None = None,
    gpu: Gpu | None = None,
    ranks: int = 1,
    **options: Any,
) -> Bundle:
    """`prepare_bundle`, for FP8 as well. That exports the bf16 bundle first, and runs it."""

    def calibrate() -> Fp8Plan:
        cached = set(bundles_home().glob("*"))
        cached_only: dict[str, Any] = {"output": None, "memory": None, "with_engines": False}
        plain = prepare_bundle(model, precision="bf16", **options | cached_only)
        plan = plan_fp8(plain, gpu or next(iter(find_gpus()), None), ranks)
        if plain.path not in cached and (plan.agreement or 0) >= LEAST_FP8_AGREEMENT:
            shutil.rmtree(plain.path)  # only the gate needed it
        return plan

    return prepare_bundle(model, precision=precision, calibrate=calibrate, **options)


def fp8_shortfall(bundle: Bundle) -> str | None:
    """Why an FP8 bundle failed its gate, if it did."""
    if bundle.fp8_agreement is None or bundle.fp8_agreement >= LEAST_FP8_AGREEMENT:
        return None
    return (
        f"FP8 keeps {bundle.fp8_agreement:.1%} of this model's top tokens in bf16, "
        f"and the gate is {LEAST_FP8_AGREEMENT:.0%}"
    )


def gate_limits(bundle: Bundle) -> Limits:
    a = bundle.architecture
    pages = pages_for(_POOL_TOKENS) * len(a.program.layout.windows)
    pool_mb = pages * page_bytes(a, bundle.recipe.precision) / MB
    return Limits(min(_CONTEXT, a.max_positions), len(HELD_OUT), 0, 0, 1, pool_mb)


def answer_for_comparison(bundle: Bundle, runtime: Any, tasks: Sequence[str]) -> None:
    """Rejected drafts never reach an answer, so a model that verifies drafts makes none here."""
    strategies: Sequence[str | None] = [None]
    if bundle.decoding.strategies[0] == "self_speculation":
        has_masks = bundle.masks or bundle.decoding.mask_id is not None
        strategies = ["autoregressive"] * 4 + ["threshold"] * bool(has_masks)
    exercise(bundle, gate_limits(bundle), runtime, tasks, _ANSWER_TOKENS, strategies)


def plan_fp8(bundle: Bundle, gpu: Gpu | None, ranks: int = 1) -> Fp8Plan:
    """The most sensitive matrices return to bf16, until the top tokens agree well enough.

    The model may fit only in FP8. So FP8 writes the answers, and bf16 then repeats those passes a
    layer at a time. Each runtime is gone before the next is loaded.
    """
    device = open_device(gpu)
    from remask.loading.fp8.runtimes import LayerwiseRuntime, RoundedWeights
    from remask.loading.parity import Recorder
    from remask.runtimes.autograd import Operators
    from remask.runtimes.gpu.ops import TorchRuntime

    log.info("Comparing FP8 with bf16 on the model's own answers")
    a, limits, free = bundle.architecture, gate_limits(bundle), device.free_memory()
    sizes = limits.for_runtime(bundle, GPU.token_budget)

    def in_fp8(but: Sequence[str]) -> TorchRuntime:
        device.free_memory()
        rounded = partial(RoundedWeights, in_bf16=but)
        return TorchRuntime(bundle, sizes._replace(ranks=ranks), device, weights=rounded)

    def judged(kept: Sequence[str], agreement: float) -> Fp8Plan:
        message = "With %d of %d matrices in bf16, FP8 keeps %.1f%% of the top tokens"
        log.info(message, len(kept), len(a.layer_matrices), 100 * agreement)
        return Fp8Plan(frozenset(kept), agreement)

    runtime = in_fp8([])
    recorder = Recorder(runtime, bundle)
    answer_for_comparison(bundle, recorder, HELD_OUT)
    can_rank = not a.program.lacking(Operators)  # ranking needs gradients
    texts = exercise(bundle, limits, runtime, TASKS) if can_rank else []
    del runtime
    recorder.release()
    device.free_memory()
    exact = LayerwiseRuntime(bundle, sizes, device).replay(recorder.batches)
    plan = judged([], recorder.replace_reference(exact, device).same_tokens)
    if (plan.agreement or 0) >= _AIM:
        return plan
    for kept in _fallbacks(bundle, device, texts):
        rounded = sum(prod(shape) for name, shape in a.layer_matrices.items() if name not in kept)
        if 2 * a.parameters - rounded > _WEIGHTS_SHARE * free * ranks:
            log.info("There is no memory for %d matrices in bf16", len(kept))
            break
        plan = judged(kept, recorder.compare(in_fp8(kept)).same_tokens)
        if (plan.agreement or 0) >= _AIM:
            break
    return plan


def _fallbacks(bundle: Bundle, device: "Device", texts: list[list[int]]) -> list[list[str]]:
    """Ever larger sets of matrices to keep in bf16, ranked on `texts` if there are any."""
    from remask.loading.fp8.sensitivity import measure_sensitivity

    matrices = bundle.architecture.layer_matrices
    if bundle.architecture.experts:  # all other matrices together are a few percent
        return [[name for name in matrices if ".experts." not in name]]
    if not texts:
        return [[name for name in matrices if name.endswith((".qkv", ".out"))]]
    device.free_memory()
    harm = measure_sensitivity(bundle, device, texts)
    sizes = {name: prod(shape) for name, shape in matrices.items()}
    return [_most_sensitive(harm, sizes, share) for share in _BF16_SHARES]


def _most_sensitive(harm: dict[str, float], sizes: dict[str, int], share: float) -> list[str]:
    """Those that do the most harm for their size, up to `share` of all weights."""
    kept, room = [], share * sum(sizes.values())
    for name in sorted(harm, key=lambda name: -harm[name] / sizes[name]):
        if sizes[name] <= room:
            kept.append(name)
            room -= sizes[name]
    return kept
