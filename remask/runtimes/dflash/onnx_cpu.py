"""A DFlash head on ONNX Runtime's CPU provider."""

import numpy as np

from remask.forward import ForwardBatch
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.onnx_cpu import CPU_PROVIDER, OnnxCpuRuntime, open_session
from remask_export import Bundle
from remask_export.dflash.graphs import FEATURES


class OnnxCpuHead(OnnxCpuRuntime):
    def __init__(self, bundle: Bundle, limits: RuntimeLimits, threads: int) -> None:
        super().__init__(bundle, limits, threads)
        self._context = open_session(bundle, bundle.context_graph(), threads, CPU_PROVIDER)
        self._context_binding = self._bind_pool(self._context)

    def write_context(self, batch: ForwardBatch, features: np.ndarray) -> None:
        given = {FEATURES: features, "positions": batch.positions, "slots": batch.slots}
        inputs = {name: np.ascontiguousarray(array) for name, array in given.items()}
        for name, array in inputs.items():
            self._context_binding.bind_cpu_input(name, array)
        self._context.run_with_iobinding(self._context_binding)
