"""The `torch` runtime's steps, with a TensorRT engine for each run of stateless operators.

TensorRT never sees the KV cache. Its calls fail without raising, so each result is checked.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from weakref import proxy

import torch
from torch import Tensor

from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.program.ops import Program
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu.buckets import DECODE_WIDTH, max_positions
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.ops import Binder, Pass, Step, TorchRuntime
from remask.runtimes.kernels.arguments import StepInputs
from remask_build.compiler import Profiles, logger_for
from remask_build.pieces import Piece, cut, read_pieces


def profiles_for(limits: RuntimeLimits) -> Profiles:
    return Profiles(
        limits.sequences, limits.slots, DECODE_WIDTH, max_positions(limits), limits.token_budget
    )


class TensorRTRuntime(TorchRuntime):
    name = "tensorrt"
    has_fp32_logits = True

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
        most = max_positions(limits)
        with device.active():
            # The engines take other types than the kernels, so these are copies.
            self._engine_inputs = {
                "input_ids": self._allocate((most,), torch.int64),
                "is_mask": self._allocate((most,), torch.bool),
                "gate": self._allocate((most,), torch.bool),
                "logit_indices": self._allocate((limits.token_budget,), torch.int64),
            }

    def __str__(self) -> str:
        """With the kernels that TensorRT chose for the second piece, which later ones repeat."""
        layers = _inspect(self._engines[1], self._trt.LayerInformationFormat.ONELINE).strip()
        return (
            f"{len(self._engines)} engines. The layers of the second:\n{layers}\n"
            f"Scratch memory: {len(self._scratch) >> 20} MiB, for {len(self._contexts)} contexts"
        )

    def fp8_products(self) -> int:
        """How many matrix products of a pass have FP8 operands, in the profile for decoding."""
        as_json = self._trt.LayerInformationFormat.JSON
        return sum(
            _is_fp8_product(layer) and "[profile" not in layer.get("Name", "")
            for engine in self._engines
            for layer in json.loads(_inspect(engine, as_json))["Layers"]
        )

    def _bind(self, program: Program) -> list[Step]:
        binder, pieces, engines, steps = Binder(self, program), cut(program), count(), list[Step]()
        self._assign_buffers(program, pieces)
        for piece, is_engine in pieces:
            if is_engine:
                steps.append(partial(TensorRTRuntime._execute, proxy(self), next(engines), piece))
            else:
                steps += map(binder.bind, piece.ops)
        return steps

    def _assign_buffers(self, program: Program, pieces: list[Piece]) -> None:
        """Each value that passes between pieces gets a fixed address, which later values reuse."""
        spare, done = defaultdict[tuple[int, bool], list[Tensor]](list), 0
        for piece, _ in pieces:
            for value in [each for each in piece.outputs.values() if each not in self._buffers]:
                free = spare[value.width, value.is_fp32]
                shape = max_positions(self.limits), value.width
                dtype = torch.float32 if value.is_fp32 else self._dtype
                self._buffers[value] = free.pop() if free else self._allocate(shape, dtype)
            done += len(piece.ops)
            for value in piece.inputs:
                if program.last_uses[value] < done and value not in program.inputs:
                    spare[value.width, value.is_fp32].append(self._buffers[value])

    def _forward(self, inputs: StepInputs) -> None:
        given = inputs.by_position._asdict() | inputs.by_row._asdict()
        for name, buffer in self._engine_inputs.items():
            buffer[: len(given[name])].copy_(given[name])
        super()._forward(inputs)

    def _execute(self, engine: int, piece: Program, p: Pass) -> None:
        """Each shape has a context of its own, since a CUDA graph freezes a context's state."""
        key = engine, len(p.inputs.by_position.slots), p.rows(piece.ops[-1].out)
        if key not in self._contexts:
            self._contexts[key] = self._create_context(self._engines[engine], piece, p)
        self._check(self._contexts[key].execute_async_v3(self.device.stream_handle), "run a pass")

    def _create_context(self, engine: Any, piece: Program, p: Pass) -> Any:
        trt, stream = self._trt, self.device.stream_handle
        given = p.inputs.by_position._asdict() | p.inputs.by_row._asdict()
        context = engine.create_execution_context(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self._check(context is not None, "create a context")
        context.set_device_memory(self._scratch.data_ptr(), len(self._scratch))
        profile = self._profiles.index_for(len(given["slots"]))
        self._check(context.set_optimization_profile_async(profile, stream), "choose a profile")
        names = set(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        values = {value.name: value for value in piece.inputs} | dict(piece.outputs)
        self._check(values.keys() <= names, "find a piece's tensors in its engine")
        buffers = {name: p.memory_for(value) for name, value in values.items()}
        for name in names - values.keys():
            buffers[name] = self._engine_inputs[name][: len(given[name])]
        for name, buffer in buffers.items():
            if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
                self._check(context.set_input_shape(name, tuple(buffer.shape)), f"shape {name}")
        self._check(not context.infer_shapes(), "infer the shapes")
        for name, buffer in buffers.items():
            self._check(context.set_tensor_address(name, buffer.data_ptr()), f"bind {name}")
        return context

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
