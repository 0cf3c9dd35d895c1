"""TensorRT engines for the pieces of a pass, with our attention and expert kernels in between.

TensorRT never sees the KV cache. Its calls fail without raising, so each result is checked.
"""

import json
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu.buckets import DECODE_WIDTH, max_positions
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.expert_layers import ExpertLayers
from remask.runtimes.gpu.runtime import GpuRuntime
from remask.runtimes.kernels.arguments import Activations, StepInputs
from remask_build import Profiles
from remask_build.messages import logger_for
from remask_build.pieces import read_pieces


def profiles_for(limits: RuntimeLimits) -> Profiles:
    return Profiles(
        limits.sequences, limits.slots, DECODE_WIDTH, max_positions(limits), limits.token_budget
    )


class TensorRTRuntime(GpuRuntime):
    name = "tensorrt"

    def __init__(
        self,
        trt: Any,
        path: Path,
        bundle: Bundle,
        limits: RuntimeLimits,
        device: Device,
        taps: Sequence[int] = (),
    ) -> None:
        """`limits` may be smaller than those that the engines in `path` were built for."""
        self._trt, self._logger, self._profiles = trt, logger_for(trt), profiles_for(limits)
        with device.active():
            self._runtime = trt.Runtime(self._logger)  # it must outlive the engines
            self._engines = list(map(self._runtime.deserialize_cuda_engine, read_pieces(path)))
            if any(engine is None for engine in self._engines):
                cause = "; ".join(self._logger.errors)
                raise ModelError(
                    f"TensorRT can't load {path} ({cause}): run `remask build --rebuild`"
                )
            # Engines never run at the same time, so all contexts share this.
            scratch = max(engine.device_memory_size_v2 for engine in self._engines)
            self._scratch = device.zeros(max(scratch, 1))
        super().__init__(bundle, limits, device, taps)
        self._contexts: dict[tuple[int, int, int], Any] = {}
        self._buffers: dict[tuple[str, int, int], Tensor] = {}
        a, most = bundle.architecture, max_positions(limits)
        with device.active():
            self._attention = self._paged_attention()
            self._experts = ExpertLayers(a, self.weights, self._kernels, range(a.layers))
            # The engines take other types than the kernels, so these are copies.
            self._engine_inputs = {
                "input_ids": self._allocate((most,), torch.int64),
                "is_mask": self._allocate((most,), torch.bool),
                "gate": self._allocate((most,), torch.bool),
                "logit_indices": self._allocate((limits.token_budget,), torch.int64),
            }

    def __str__(self) -> str:
        return (
            f"{len(self._engines)} engines. The layers of the second:\n{self.layers()}\n"
            f"Scratch memory: {len(self._scratch) >> 20} MiB, for {len(self._contexts)} contexts"
        )

    def layers(self) -> str:
        """The kernels that TensorRT chose for the second piece, which the middle ones repeat."""
        return _inspect(self._engines[1], self._trt.LayerInformationFormat.ONELINE).strip()

    def fp8_products(self) -> int:
        """How many matrix products of a pass have FP8 operands, in the profile for decoding."""
        as_json = self._trt.LayerInformationFormat.JSON
        return sum(
            _is_fp8_product(layer) and "[profile" not in layer.get("Name", "")
            for engine in self._engines
            for layer in json.loads(_inspect(engine, as_json))["Layers"]
        )

    def _forward(self, inputs: StepInputs, logits: Tensor) -> None:
        layers, positions = self._architecture.layers, len(inputs.by_position.slots)
        given = inputs.by_position._asdict() | inputs.by_row._asdict()
        for name, buffer in self._engine_inputs.items():
            buffer[: len(given[name])].copy_(given[name])
        pieces = count()

        def rows(*kinds: str) -> list[Tensor]:
            return [self._buffer(f"{kind}.{layer}")[:positions] for kind in kinds]

        for layer in range(layers):
            self._execute(next(pieces), positions)
            residual, qkv, attended = rows("residual", "qkv", "attended")
            self._tap(layer - 1, residual)
            self._kernels.rope(qkv, self._attention.rope(layer, inputs))
            self._attention.attend(layer, qkv, inputs, Activations(attended))
            if self._architecture.is_sparse(layer):
                self._execute(next(pieces), positions)
                x, scores, routed = rows("expert_input", "router", "routed")
                self._experts(layer, x, scores, inputs, routed)
        self._execute(next(pieces), positions, len(logits))

    def _execute(self, piece: int, positions: int, logit_rows: int = 0) -> None:
        """Each shape has a context of its own, since a CUDA graph freezes a context's state."""
        if (key := (piece, positions, logit_rows)) not in self._contexts:
            self._contexts[key] = self._create_context(*key)
        self._check(self._contexts[key].execute_async_v3(self.device.stream_handle), "run a pass")

    def _create_context(self, piece: int, positions: int, logit_rows: int) -> Any:
        trt, engine, stream = self._trt, self._engines[piece], self.device.stream_handle
        context = engine.create_execution_context(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self._check(context is not None, "create a context")
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        profile = self._profiles.index_for(positions)
        self._check(context.set_optimization_profile_async(profile, stream), "choose a profile")
        buffers = {
            name: self._buffer(name)[: logit_rows if name.startswith("logit") else positions]
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        }
        for name, buffer in buffers.items():
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self._check(context.set_input_shape(name, tuple(buffer.shape)), f"shape {name}")
        self._check(not context.infer_shapes(), "infer the shapes")
        for name, buffer in buffers.items():
            self._check(context.set_tensor_address(name, buffer.data_ptr()), f"bind {name}")
        return context

    def _buffer(self, name: str) -> Tensor:
        """Layers share theirs. Each is made in a bucket's first run, before the capture."""
        (kind, _, number), a = name.partition("."), self._architecture
        if not number:
            return (
                self._engine_inputs | {"logits": self._logits, "conditioning": self._conditioning}
            )[name]
        shapes, dtype = a.matrices(layer := int(number)), self._dtype
        width = {"qkv": shapes["qkv"][0], "attended": shapes["out"][1]}.get(kind, a.hidden)
        if kind == "router" and a.experts:
            width, dtype = a.experts.count, torch.float32
        # A piece reads one residual stream and writes the next.
        if (key := (kind, width, layer % 2 if kind == "residual" else 0)) not in self._buffers:
            self._buffers[key] = self._allocate((max_positions(self.limits), width), dtype)
        return self._buffers[key]

    def _check(self, succeeded: bool, what: str) -> None:
        if not succeeded:
            raise RuntimeError(f"TensorRT failed to {what}: {'; '.join(self._logger.errors)}")


def _inspect(engine: Any, form: Any) -> str:
    return str(engine.create_engine_inspector().get_engine_information(form))


def _is_fp8_product(layer: dict[str, Any]) -> bool:
    """A layer that only widens FP8 weights reads FP8 as well, but is no product."""
    tactic = layer.get("TacticName", "")
    if not re.search("gemm|matrixmultiply", f"{layer.get('LayerType')} {tactic}", re.IGNORECASE):
        return False
    operands = layer.get("Inputs", [])[:2]  # weights that are constants may not be listed
    types = [each.get("Format/Datatype") or each.get("Datatype", "") for each in operands]
    return "e4m3" in tactic or (bool(types) and all("FP8" in each.upper() for each in types))
