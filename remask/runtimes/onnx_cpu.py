"""ONNX Runtime on a CPU, with the KV cache in NumPy memory that the graph updates in place."""

from collections.abc import Sequence
from math import prod

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from remask.forward import ForwardBatch
from remask.runtimes import host_sampling
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.host_memory import lazy_zeros
from remask.runtimes.tiling import add_spare_groups, graph_inputs, split_batch, tile
from remask.sampling import SamplingRequest, SamplingResult
from remask_export import PRECISIONS, Bundle, ModelError
from remask_export.attention import PAGE_SIZE, cache_names
from remask_export.dflash.graphs import FEATURES, with_taps

CPU_PROVIDER: tuple[str, dict[str, str]] = "CPUExecutionProvider", {}


class OnnxCpuRuntime:
    name = kernels = "onnxruntime"
    is_asynchronous = runs_ahead = False

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, threads: int, taps: Sequence[int] = ()
    ) -> None:
        a = bundle.architecture
        self.limits, self._vocab, self._hidden = limits, a.vocab, a.hidden
        self._embedding = (
            dict(bundle.tensors())["embedding.weight"] if a.self_conditioning else None
        )
        self._session = open_session(bundle, with_taps(bundle.graph(), taps), threads, CPU_PROVIDER)
        self.features = np.empty((0, len(taps) * a.hidden), np.float32)
        self._declared = {value.name for value in self._session.get_inputs()}
        shape = (2 * a.layers, limits.pages, PAGE_SIZE, a.cache_width)
        dtype = PRECISIONS[bundle.recipe.precision].cache_dtype.numpy()
        self._pool = lazy_zeros(dtype.itemsize * prod(shape)).view(dtype).reshape(shape)
        self._binding = self._bind_pool(self._session)

    def run(self, batch: ForwardBatch) -> np.ndarray:
        logits = np.empty((len(batch.logit_indices), self._vocab), np.float32)
        self.features = np.empty((len(batch.input_ids), self.features.shape[1]), np.float32)
        end = 0
        for part, rows in split_batch(batch):
            own = slice(end, end := end + len(part.input_ids))
            self._forward(part, {"logits": logits[rows], FEATURES: self.features[own]})
        return logits

    def sample(
        self, logits: np.ndarray, requests: Sequence[SamplingRequest]
    ) -> list[SamplingResult]:
        return host_sampling.sample(logits, requests, self._embedding)

    def copy_page(self, source: int, target: int) -> None:
        self._pool[:, target] = self._pool[:, source]

    def clear_pages(self, pages: Sequence[int]) -> None:
        self._pool[:, list(pages)] = 0

    def _bind_pool(self, session: ort.InferenceSession) -> ort.IOBinding:
        binding = session.io_binding()
        for (name, updated), cache in zip(
            cache_names(len(self._pool) // 2), self._pool, strict=True
        ):
            value = ort.OrtValue.ortvalue_from_numpy(cache.reshape(-1, cache.shape[-1]))
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(updated, value)
        return binding

    def _forward(self, batch: ForwardBatch, outputs: dict[str, np.ndarray]) -> None:
        binding, inputs = self._binding, graph_inputs(batch, tile(batch))
        add_spare_groups(inputs)
        if "conditioning" in self._declared:
            inputs["conditioning"] = batch.conditioning_or_zeros(self._hidden)
        for name in self._declared & inputs.keys():
            inputs[name] = np.ascontiguousarray(inputs[name])  # the binding only points to it
            binding.bind_cpu_input(name, inputs[name])
        for name, array in outputs.items():
            if array.shape[1]:  # a graph without taps has no features
                binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
        self._session.run_with_iobinding(binding)


def open_session(
    bundle: Bundle, model: ir.Model, threads: int, provider: tuple[str, dict[str, str]]
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning between operators is worth having. Between passes it would starve Triton.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A memory pattern is planned and kept for each input shape, and ours change every pass.
    options.enable_mem_pattern = False
    # The graph comes from memory, since an older bundle's is migrated there.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(bundle.path)
    )
    graph = ir.to_proto(model).SerializeToString()
    try:
        return ort.InferenceSession(graph, options, [provider])
    except Exception as error:  # its errors share no narrower base
        raise ModelError(f"ONNX Runtime can't load {bundle.path}: {error}") from None
