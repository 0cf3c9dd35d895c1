"""Runs an int8 or int4 bundle during its export, to measure what its rounding should depend on."""

import logging

import numpy as np

from remask.bundle.bundle import Bundle
from remask.bundle.precisions import takes_int8_cache
from remask.config import CPU
from remask.engine.latency import dummy_batch, dummy_pass
from remask.engine.limits import Limits
from remask.errors import ModelError
from remask.loading.warmup import TASKS, exercise
from remask.runtimes.hardware import usable_cores
from remask.runtimes.host_sampling import softmax
from remask.runtimes.native.library import load_library
from remask.runtimes.native.runtime import NativeRuntime
from remask.text.tokenizer import Tokenizer
from remask_client import Request

log = logging.getLogger(__name__)

_CONTEXT, _ANSWER = 512, 16
# An int8 cache may add this share to the divergence that rounding the activations causes anyway.
_MOST_ADDED = 1.0


def input_squares(bundle: Bundle) -> dict[str, np.ndarray]:
    """On the model's own answers. Only the ratios within a matrix matter.

    The answers run one at a time. In a batch, their drafts would depend on when each arrived, and
    two replicas would export different weights.
    """
    if not _can_run():
        return {}
    limits, runtime = _open(bundle, "auto")
    squares = runtime.lowered.record_inputs()
    exercise(bundle, limits, runtime, max_tokens=_ANSWER)
    return {name: each for name, each in squares.items() if np.isfinite(each).all()}


def passes_int8_cache(bundle: Bundle) -> bool:
    """Some models have keys so large that 8 bits move their scores by whole logits.

    Any small change rounds all activations anew. To see how much of a divergence is only that, the
    text also runs at later positions, which rope can't tell from the first.
    """
    a = bundle.architecture
    if not (takes_int8_cache(a.program) and _can_run()):
        return False
    ids = Tokenizer(bundle.vocabulary()).encode_literal("\n".join(TASKS))
    step = dummy_pass(0, min(len(ids), CPU.token_budget, a.max_positions), Request(prompt=[0]))
    step.ids = ids[: len(step.ids)]

    def distributions(cache_dtype: str, shift: int = 0) -> np.ndarray:
        batch = dummy_batch(runtime := _open(bundle, cache_dtype)[1], step)
        batch.positions[:] += shift
        return np.stack([softmax(row) for row in runtime.run(batch)])

    usual = distributions("auto")
    floor, found = (
        float((usual * np.log(usual / distributions(*other))).sum(1).mean())
        for other in (("auto", 7), ("int8",))
    )
    log.info("With an int8 KV cache the KL divergence is %.5f, against %.5f", found, floor)
    return found <= (1 + _MOST_ADDED) * floor


def _can_run() -> bool:
    try:
        load_library()
    except ModelError as error:
        log.warning("The bundle is not calibrated: %s", error)
        return False
    return True


def _open(bundle: Bundle, cache_dtype: str) -> tuple[Limits, NativeRuntime]:
    context = min(_CONTEXT, bundle.architecture.max_positions)
    limits = Limits(context, 1, 0, 0, usable_cores(), kv_cache_dtype=cache_dtype)
    return limits, NativeRuntime(
        bundle, limits.for_runtime(bundle, CPU.token_budget), limits.threads
    )
