"""ONNX Runtime's CUDA provider, on the buffers and the stream that the other GPU runtimes use."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.forward import ForwardBatch
from remask.program.ops import CONDITIONING, FEATURES, LOGITS, Program
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.runtime import GpuRuntime
from remask.runtimes.kernels.arguments import StepInputs
from remask.runtimes.onnx.cpu import open_session
from remask.runtimes.onnx.tiling import graph_inputs, split_batch
from remask_export.onnx.attention import cache_inputs
from remask_export.onnx.delta import state_inputs

_CUDA = "CUDAExecutionProvider"


class OnnxGpuRuntime(GpuRuntime):
    name = "onnxruntime-gpu"
    runs_ahead = False  # the graph's inputs are made on the host

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, device: Device, taps: Sequence[int] = ()
    ) -> None:
        super().__init__(bundle, limits, device, taps)
        self._session, context = open_on(device, bundle, self.program), bundle.context_program()
        self._context = open_on(device, bundle, context) if context else None
        inputs = self._session.get_inputs()
        self._declared = {each.name: each.shape for each in inputs if each.name != CONDITIONING}
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._lanes, self.kernels = cache_inputs(self.layout), "onnxruntime"

    def capture_graphs(self) -> int:
        """ONNX Runtime computes shapes on the host, in the middle of a pass."""
        return 0

    def run(self, batch: ForwardBatch) -> Tensor:
        self._batch = batch
        return super().run(batch)

    @torch.inference_mode()
    def write_context(self, batch: ForwardBatch, features: Tensor) -> None:
        """For a draft head, whose slots are those of its target's first group."""
        assert self._context
        declared = {each.name: each.shape for each in self._context.get_inputs()}
        arrays = graph_inputs(batch.of_first_group(), declared, self.limits.states)
        with self.device.active():
            tensors = {name: self.device.upload(x) for name, x in arrays.items()}
            self._execute(self._context, tensors | {FEATURES: features})

    def _forward(self, inputs: StepInputs) -> None:
        """The graph has an attention of its own, whose inputs are made from the batch."""
        first, logits = 0, self._logits
        for part, rows in split_batch(self._batch):
            arrays = graph_inputs(part, self._declared, self.limits.states)
            # The graph takes no empty input, so there is always one more row.
            arrays["logit_indices"] = np.append(part.logit_indices, 0)
            tensors = {n: self.device.upload(x) for n, x in arrays.items()}
            tensors[LOGITS] = logits.new_empty(len(part.logit_indices) + 1, logits.shape[1])
            own = slice(first, first := first + len(part.input_ids))
            tensors |= {FEATURES: self._features[own], CONDITIONING: self._conditioning[own]}
            self._execute(self._session, tensors)
            logits[rows] = tensors[LOGITS][:-1]

    def _execute(self, session: ort.InferenceSession, tensors: dict[str, Tensor]) -> None:
        """Bind `tensors` and the pool by name, and queue the graph."""
        for name, lane in self._lanes.items():
            tensors[name] = tensors[f"{name}.updated"] = self._pages[lane].flatten(0, 1)
        for name, (part, layer) in state_inputs(self.layout).items():
            own = self.states[part][layer]
            own = own if part else own.view(own.mT.shape)  # the operator's matrices are transposed
            tensors[name] = tensors[f"{name}.updated"] = own
        binding = session.io_binding()
        place = self.device.torch.type, self.device.torch.index or 0
        for bind, values in (
            (binding.bind_input, session.get_inputs()),
            (binding.bind_output, session.get_outputs()),
        ):
            for value in values:
                dtype = int(from_torch_dtype((t := tensors[value.name]).dtype))
                bind(value.name, *place, dtype, tuple(t.shape), t.data_ptr())
        session.run_with_iobinding(binding, self._options)


def open_on(device: Device, bundle: Bundle, program: Program) -> ort.InferenceSession:
    provider, settings = "CPUExecutionProvider", {}
    if device.torch.type == "cuda":
        provider = _CUDA
        settings = {"device_id": device.torch.index, "user_compute_stream": device.stream_handle}
    if provider not in ort.get_available_providers():
        raise ModelError("onnxruntime-gpu is not installed in place of onnxruntime")
    session = open_session(bundle, program, 1, (provider, {k: str(v) for k, v in settings.items()}))
    if provider not in session.get_providers():  # it falls back with only a warning
        raise ModelError("ONNX Runtime can't load its CUDA libraries")
    return session
