"""ONNX Runtime on a CPU, with the cache in NumPy memory that the graph updates in place."""

import numpy as np
import onnxruntime as ort

from remask.runtimes import host_sampling
from remask.runtimes.base import Batch, Extent
from remask_export import Bundle, ModelError
from remask_export.graph import GRAPH_FILE, cache_names


class OnnxCpuRuntime:
    name = "onnxruntime"
    predict = staticmethod(host_sampling.predict)

    def __init__(self, bundle: Bundle, extent: Extent, threads: int) -> None:
        a = bundle.architecture
        self.extent = extent
        self._vocab = a.vocab
        self._session = open_session(bundle, threads, ("CPUExecutionProvider", {}))
        self._cache_names = cache_names(a.layers)
        shape = (2 * a.layers, extent.rows, a.kv_heads, extent.capacity, a.head_dim)
        self._cache = np.zeros(shape, np.float32)
        declared = {value.name for value in self._session.get_inputs()}
        self._inputs = declared & Batch.__annotations__.keys()
        self._bindings: dict[tuple[int, int], ort.IOBinding] = {}

    def run(self, batch: Batch) -> np.ndarray:
        count, new = batch.input_ids.shape
        binding = self._binding(batch.first_row, count)
        for name in self._inputs:
            binding.bind_cpu_input(name, getattr(batch, name))
        window = np.arange(batch.write_index.max() + new, dtype=np.int64)
        binding.bind_cpu_input("window", window)
        logits = np.empty((len(batch.read), self._vocab), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(binding)
        return logits

    def save(self, row: int, length: int) -> np.ndarray:
        return self._cache[:, row, :, :length].copy()

    def restore(self, row: int, saved: np.ndarray, length: int) -> None:
        self._cache[:, row, :, :length] = saved[:, :, :length]

    def clear(self, row: int) -> None:
        self._cache[:, row] = 0

    def _binding(self, first_row: int, count: int) -> ort.IOBinding:
        if (first_row, count) not in self._bindings:
            binding = self._bindings[first_row, count] = self._session.io_binding()
            for (name, updated), cache in zip(self._cache_names, self._cache, strict=True):
                value = ort.OrtValue.ortvalue_from_numpy(cache[first_row : first_row + count])
                binding.bind_ortvalue_input(name, value)
                binding.bind_ortvalue_output(updated, value)
        return self._bindings[first_row, count]


def open_session(
    bundle: Bundle, threads: int, provider: tuple[str, dict[str, str]]
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning between operators is worth having. Between passes it would starve Triton.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A memory pattern is planned and kept for each input shape, and ours change every pass.
    options.enable_mem_pattern = False
    try:
        return ort.InferenceSession(bundle.path / GRAPH_FILE, options, [provider])
    except Exception as error:  # its errors share no narrower base
        raise ModelError(f"ONNX Runtime can't load {bundle.path}: {error}") from None
