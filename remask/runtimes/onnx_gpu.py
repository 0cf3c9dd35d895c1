"""ONNX Runtime's CUDA provider, on the buffers and the stream that the other GPU runtimes use."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor

from remask.forward import ForwardBatch
from remask.runtimes import buckets
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.buffered import BufferedRuntime
from remask.runtimes.device import Device
from remask.runtimes.kernels.arguments import StepInputs
from remask.runtimes.onnx_cpu import open_session
from remask.runtimes.tiling import add_spare_groups, graph_inputs, split_batch, tile
from remask_export import Bundle, ModelError
from remask_export.attention import cache_names
from remask_export.dflash.graphs import FEATURES, with_taps

_CUDA = "CUDAExecutionProvider"
_ONNX_TYPES = {
    torch.float32: 1,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.bfloat16: 16,
}


class OnnxGpuRuntime(BufferedRuntime):
    name = "onnxruntime-gpu"
    runs_ahead = False  # the graph's inputs are made on the host

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, device: Device, taps: Sequence[int] = ()
    ) -> None:
        self._session = open_on(device, bundle, with_taps(bundle.graph(), taps))
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        super().__init__(bundle, limits, device, taps)
        self.kernels = "onnxruntime"

    def capture_graphs(self) -> int:
        """ONNX Runtime computes shapes on the host, in the middle of a pass."""
        return 0

    def run(self, batch: ForwardBatch) -> Tensor:
        buckets.check(batch, self.limits)
        self._batch = batch
        return super().run(batch)

    def _forward(self, inputs: StepInputs, logits: Tensor) -> None:
        """The graph has an attention of its own, whose inputs are made from the batch."""
        first = 0
        for part, rows in split_batch(self._batch):
            arrays = graph_inputs(part, tile(part))
            # The graph takes no empty input, so there is always one more row.
            arrays["logit_indices"] = np.append(part.logit_indices, 0)
            add_spare_groups(arrays)
            tensors = {n: self.device.upload(np.ascontiguousarray(x)) for n, x in arrays.items()}
            tensors["logits"] = logits.new_empty(len(part.logit_indices) + 1, logits.shape[1])
            own = slice(first, first := first + len(part.input_ids))
            tensors |= {FEATURES: self._features[own], "conditioning": self._conditioning[own]}
            self._execute(self._session, tensors)
            logits[rows] = tensors["logits"][:-1]

    def _execute(self, session: ort.InferenceSession, tensors: dict[str, Tensor]) -> None:
        """Bind `tensors` and the pool by name, and queue the graph."""
        names = cache_names(self._architecture.layers)
        for (name, updated), cache in zip(names, self._pool, strict=True):
            tensors[name] = tensors[updated] = cache
        binding = session.io_binding()
        place = self.device.torch.type, self.device.torch.index or 0
        for bind, values in (
            (binding.bind_input, session.get_inputs()),
            (binding.bind_output, session.get_outputs()),
        ):
            for value in values:
                t = tensors[value.name]
                bind(value.name, *place, _ONNX_TYPES[t.dtype], tuple(t.shape), t.data_ptr())
        session.run_with_iobinding(binding, self._options)


def open_on(device: Device, bundle: Bundle, model: ir.Model) -> ort.InferenceSession:
    provider, settings = "CPUExecutionProvider", {}
    if device.torch.type == "cuda":
        provider = _CUDA
        settings = {
            "device_id": device.torch.index,
            "user_compute_stream": device.stream_handle,
        }
    if provider not in ort.get_available_providers():
        raise ModelError("onnxruntime-gpu is not installed in place of onnxruntime")
    session = open_session(bundle, model, 1, (provider, {k: str(v) for k, v in settings.items()}))
    if provider not in session.get_providers():  # it falls back with only a warning
        raise ModelError("ONNX Runtime can't load its CUDA libraries")
    return session
