"""A DFlash head on our own CPU kernels."""

import ctypes

import numpy as np

from remask.bundle.bundle import Bundle
from remask.forward import ForwardBatch
from remask.models.transitional import CONTEXT_KV, CONTEXT_NORM, FC
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.native import layout
from remask.runtimes.native.runtime import NativeRuntime


class NativeHead(NativeRuntime):
    def __init__(self, bundle: Bundle, limits: RuntimeLimits, threads: int) -> None:
        super().__init__(bundle, limits, threads)
        matrices, vectors = self._weights.matrices, self._weights.vectors
        self._projections = (layout.Projection * 2)(
            layout.Projection(weights=matrices[FC]),
            layout.Projection(weights=matrices[CONTEXT_KV], norm=vectors[CONTEXT_NORM]),
        )

    def write_context(self, batch: ForwardBatch, features: np.ndarray) -> None:
        self._check(batch)
        if features.shape != (len(batch.input_ids), self._projections[0].weights.inputs):
            raise ValueError(f"features of the shape {features.shape} don't fit the batch")
        self._call(self._library.write_context, batch, features, ctypes.byref(self._projections))
