"""ONNX Runtime on a CPU, with the KV cache in NumPy memory that the graph updates in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from remask.bundle.bundle import Bundle
from remask.bundle.precisions import PRECISIONS
from remask.errors import ModelError
from remask.forward import ForwardBatch
from remask.program.caches import PAGE_SIZE
from remask.program.ops import FEATURES, LOGITS, Program
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.hardware import lazy_zeros
from remask.runtimes.host_selection import HostSampler
from remask.runtimes.onnx.tiling import graph_inputs, split_batch
from remask_export.onnx.attention import cache_inputs
from remask_export.onnx.delta import state_inputs
from remask_export.onnx.graph import graph_of

CPU_PROVIDER: tuple[str, dict[str, str]] = "CPUExecutionProvider", {}


class OnnxCpuRuntime:
    name = kernels = "onnxruntime"
    is_asynchronous = runs_ahead = False

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, threads: int, taps: Sequence[int] = ()
    ) -> None:
        a, program, context = bundle.architecture, bundle.program(taps), bundle.context_program()
        self.limits, self.layout = limits, program.layout
        self._width = program.outputs[LOGITS].width
        self.sample = HostSampler(program, dict(bundle.tensors()))
        self.features = np.empty((0, len(taps) * a.hidden), np.float32)
        shape = (self.layout.lanes, limits.pages, PAGE_SIZE, self.layout.width)
        dtype = PRECISIONS[bundle.recipe.precision].cache_dtype.numpy()
        self._pool = lazy_zeros(shape, dtype)
        self._states: Sequence[np.ndarray] = ()
        if state := self.layout.state:  # the operator's matrices are transposed
            shapes = (state.heads, state.value_size, state.key_size), state.log
            lead = state.layers, limits.states
            self._states = [lazy_zeros((*lead, *each), np.float32) for each in shapes]
        self._pass = self._open(bundle, program, threads)
        self._context = self._open(bundle, context, threads) if context else None

    def run(self, batch: ForwardBatch) -> np.ndarray:
        logits = np.empty((len(batch.logit_indices), self._width), np.float32)
        self.features = np.empty((len(batch.input_ids), self.features.shape[1]), np.float32)
        end = 0
        for part, rows in split_batch(batch):
            own = slice(end, end := end + len(part.input_ids))
            outputs = {LOGITS: logits[rows], FEATURES: self.features[own]}
            self._pass.run(graph_inputs(part, self._pass.inputs, self.limits.states), outputs)
        return logits

    def write_context(self, batch: ForwardBatch, features: np.ndarray) -> None:
        """For a draft head, whose slots are those of its target's first group."""
        assert self._context
        inputs = graph_inputs(batch.of_first_group(), self._context.inputs, self.limits.states)
        self._context.run(inputs | {FEATURES: np.ascontiguousarray(features)}, {})

    def copy_page(self, source: int, target: int) -> None:
        self._pool[:, target] = self._pool[:, source]

    def clear_pages(self, pages: Sequence[int]) -> None:
        self._pool[:, list(pages)] = 0

    def _open(self, bundle: Bundle, program: Program, threads: int) -> "_Graph":
        session = open_session(bundle, program, threads, CPU_PROVIDER)
        binding = session.io_binding()
        lanes, states = cache_inputs(program.layout).items(), state_inputs(program.layout).items()
        pools = {name: self._pool[lane].reshape(-1, self.layout.width) for name, lane in lanes}
        pools |= {name: self._states[part][layer] for name, (part, layer) in states}
        outputs = {each.name for each in session.get_outputs()}
        for name, array in pools.items():
            value = ort.OrtValue.ortvalue_from_numpy(array)
            binding.bind_ortvalue_input(name, value)
            if f"{name}.updated" in outputs:  # an assistant only reads its KV cache
                binding.bind_ortvalue_output(f"{name}.updated", value)
        return _Graph(session, binding, {each.name: each.shape for each in session.get_inputs()})


class _Graph(NamedTuple):
    session: ort.InferenceSession
    binding: ort.IOBinding
    inputs: dict[str, Sequence[Any]]  # their shapes

    def run(self, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> None:
        for name, array in inputs.items():
            self.binding.bind_cpu_input(name, array)
        for name, array in outputs.items():
            if array.shape[1]:  # a graph without taps has no features
                self.binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
        self.session.run_with_iobinding(self.binding)


def open_session(
    bundle: Bundle, program: Program, threads: int, provider: tuple[str, dict[str, str]]
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning between operators is worth having. Between passes it would starve Triton.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # A memory pattern is planned and kept for each input shape, and ours change every pass.
    options.enable_mem_pattern = False
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(bundle.path)
    )
    graph = ir.to_proto(graph_of(bundle, program)).SerializeToString()
    try:
        return ort.InferenceSession(graph, options, [provider])
    except Exception as error:  # its errors share no narrower base
        raise ModelError(f"ONNX Runtime can't load {bundle.path}: {error}") from None
