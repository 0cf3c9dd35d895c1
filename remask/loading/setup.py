"""Opens the runtimes of a model and its drafter, once their bundles and limits are settled."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from remask.bundle.bundle import Bundle
from remask.config import CPU, GPU
from remask.engine.limits import Limits, takes_fp8_cache
from remask.loading.choices import Choice
from remask.loading.devices import open_device
from remask.runtimes.base import Runtime, RuntimeLimits
from remask.runtimes.paired import PairedRuntime
from remask.runtimes.registry import RUNTIMES

if TYPE_CHECKING:
    from remask.runtimes.gpu.device import Device

log = logging.getLogger(__name__)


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
