"""Chooses which matrices go to FP8, by running the model beside its bf16 self."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from remask.engine.limits import GPU, Limits
from remask.loading.devices import open_device
from remask.loading.exercise import TASKS, exercise
from remask.loading.models import prepare_bundle
from remask.runtimes.gpus import Gpu, find_gpus
from remask_export import Bundle
from remask_export.bundle import Fp8Plan

log = logging.getLogger(__name__)

LEAST_FP8_AGREEMENT = 0.95  # of bf16's top tokens
_AIM = 0.96  # higher, since the figure comes from a sample
_BF16_SHARES = (0.05, 0.15, 0.3)  # of the layers' weights. Beyond that FP8 gains too little
_CONTEXT, _ANSWER_TOKENS = 2048, 96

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
    precision: str | None,
    gpu: Gpu | None = None,
    output: Path | None = None,
    memory: int | None = None,
    **options: Any,
) -> Bundle:
    """`prepare_bundle`, for FP8 as well. That exports the bf16 bundle first, and runs it."""

    def calibrate() -> Fp8Plan:
        plain = prepare_bundle(model, precision="bf16", **options)
        return plan_fp8(plain, gpu or next(iter(find_gpus()), None))

    return prepare_bundle(
        model, precision=precision, output=output, memory=memory, calibrate=calibrate, **options
    )


def fp8_shortfall(bundle: Bundle) -> str | None:
    """Why an FP8 bundle failed its gate, if it did."""
    if bundle.fp8_agreement is None or bundle.fp8_agreement >= LEAST_FP8_AGREEMENT:
        return None
    return (
        f"FP8 keeps {bundle.fp8_agreement:.1%} of this model's top tokens in bf16, "
        f"and the gate is {LEAST_FP8_AGREEMENT:.0%}"
    )


def gate_limits(bundle: Bundle) -> Limits:
    return Limits(min(_CONTEXT, bundle.architecture.max_positions), len(HELD_OUT), 0, 0, 1, None)


def answer_for_comparison(bundle: Bundle, runtime: Any, tasks: Sequence[str]) -> None:
    """Rejected drafts never reach an answer, so a model that verifies drafts makes none here."""
    strategies: Sequence[str | None] = [None]
    if bundle.decoding.strategies[0] == "self_speculation":
        has_masks = bundle.masks or bundle.decoding.mask_id is not None
        strategies = ["autoregressive"] * 4 + ["threshold"] * bool(has_masks)
    exercise(bundle, gate_limits(bundle), runtime, tasks, _ANSWER_TOKENS, strategies)


def plan_fp8(bundle: Bundle, gpu: Gpu | None) -> Fp8Plan:
    """The most sensitive matrices return to bf16, until the top tokens agree well enough."""
    device = open_device(gpu)
    from remask.loading.parity import Recorder
    from remask.loading.sensitivity import measure_sensitivity
    from remask.runtimes.pytorch import TorchRuntime

    log.info("Comparing FP8 with bf16 on the model's own answers")
    limits = gate_limits(bundle)
    runtime = TorchRuntime(bundle, limits.for_runtime(bundle, GPU.token_budget), device)
    plain = {name: each for name, each in runtime.matrices.items() if name.startswith("layers.")}
    recorder = Recorder(runtime, bundle)
    answer_for_comparison(bundle, recorder, HELD_OUT)
    with device.active():
        quantised = {name: each.quantised(device.has_fp8_products) for name, each in plain.items()}
        runtime.experts.convert(lambda matrix: matrix.quantised(device.has_fp8_products))

    def choices() -> Iterator[list[str]]:
        yield []
        if bundle.architecture.experts:  # all other matrices together are a few percent
            yield list(plain)
            return
        if not bundle.architecture.has_llamas_arithmetic:  # which the gradients would need
            yield [name for name in plain if name.endswith((".qkv", ".out"))]
            return
        runtime.matrices |= plain
        harm = measure_sensitivity(
            bundle, runtime, quantised, exercise(bundle, limits, runtime, TASKS)
        )
        sizes = {name: each.weight.numel() for name, each in plain.items()}
        yield from (_most_sensitive(harm, sizes, share) for share in _BF16_SHARES)

    for kept in choices():
        runtime.matrices |= quantised | {name: plain[name] for name in kept}
        agreement = recorder.compare(runtime).same_tokens
        message = "With %d of %d matrices in bf16, FP8 keeps %.1f%% of the top tokens"
        log.info(message, len(kept), len(plain), 100 * agreement)
        if agreement >= _AIM:
            break
    return Fp8Plan(frozenset(kept), agreement)


def _most_sensitive(harm: dict[str, float], sizes: dict[str, int], share: float) -> list[str]:
    """Those that do the most harm for their size, up to `share` of all weights."""
    kept, room = [], share * sum(sizes.values())
    for name in sorted(harm, key=lambda name: -harm[name] / sizes[name]):
        if sizes[name] <= room:
            kept.append(name)
            room -= sizes[name]
    return kept
