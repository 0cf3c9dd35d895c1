"""The scales of an FP8 KV cache, and the gate that compares it with a 16-bit cache."""

import hashlib
import json
import logging
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from remask.bundle.bundle import MANIFEST_FILE, Bundle
from remask.bundle.files import home, read_json
from remask.bundle.precisions import FP8_MAX
from remask.config import GPU
from remask.errors import ModelError
from remask.loading.devices import open_device
from remask.loading.fp8 import gate
from remask.loading.warmup import exercise
from remask.runtimes.hardware import Gpu

log = logging.getLogger(__name__)

_HEADROOM = 4  # over the largest value in the sample. E4M3 keeps its precision over 14 octaves


class CachePlan(NamedTuple):
    scales: list[Any]  # [layers, heads, 2]: of each KV head's keys and values
    agreement: float  # the share of the 16-bit cache's top tokens that FP8 keeps


def gated_cache_scales(bundle: Bundle, gpu: Gpu | None, ranks: int = 1) -> np.ndarray | None:
    """None if an FP8 cache fails the gate. The result is kept for later starts."""
    key = hashlib.sha256((bundle.path / MANIFEST_FILE).read_bytes()).hexdigest()[:16]
    path, plan = home() / "cache-scales" / f"{key}.json", None
    with suppress(ModelError, TypeError):  # it is missing or damaged
        plan = CachePlan(**read_json(path))
    if plan is None:
        plan = plan_fp8_cache(bundle, gpu, ranks)
        with suppress(OSError):  # a read-only home only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(plan._asdict()), "utf-8")
    if plan.agreement >= gate.LEAST_FP8_AGREEMENT:
        return np.array(plan.scales, np.float32)
    log.warning(
        "An FP8 KV cache keeps %.1f%% of this model's top tokens, and the gate is %.0f%%: "
        "using a 16-bit cache",
        100 * plan.agreement,
        100 * gate.LEAST_FP8_AGREEMENT,
    )
    return None


def plan_fp8_cache(bundle: Bundle, gpu: Gpu | None, ranks: int = 1) -> CachePlan:
    """The scales come from other tasks than the gate's. One runtime is loaded at a time."""
    from remask.loading.fp8.runtimes import PeakRuntime
    from remask.loading.parity import Recorder
    from remask.runtimes.gpu.ops import TorchRuntime
    from remask.runtimes.gpu.runtime import check_fp8_cache

    check_fp8_cache(bundle)
    log.info("Comparing an FP8 KV cache with a 16-bit one on the model's own answers")
    device, limits = open_device(gpu), gate.gate_limits(bundle)
    sizes = limits.for_runtime(bundle, GPU.token_budget)._replace(ranks=ranks)
    runtime = PeakRuntime(bundle, sizes, device)
    exercise(bundle, limits, runtime, gate.TASKS)
    with device.active():
        scales = scales_for(device.start_download(runtime.peaks)())
    recorder = Recorder(runtime, bundle)
    gate.answer_for_comparison(bundle, recorder, gate.HELD_OUT)
    del runtime
    recorder.release()
    device.free_memory()
    in_fp8 = TorchRuntime(bundle, sizes._replace(fp8_cache=True), device)
    in_fp8.set_cache_scales(scales)
    return CachePlan(scales.tolist(), recorder.compare(in_fp8).same_tokens)


def scales_for(peaks: np.ndarray) -> np.ndarray:
    """Powers of two, so that scaling rounds nothing."""
    usable = np.where(np.isfinite(peaks) & (peaks > 0), peaks, 1)
    return np.exp2(np.ceil(np.log2(usable * _HEADROOM / FP8_MAX))).astype(np.float32)
