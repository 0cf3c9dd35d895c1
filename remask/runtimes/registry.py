"""The table of runtimes. Each is imported lazily: few machines have the libraries of all."""

import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

from remask.config import EngineConfig
from remask.errors import ModelError
from remask.program.ops import Program
from remask.runtimes.native.library import load_library

_FLOATS = ("fp8", "bf16", "fp16", "fp32")
_KERNELS, _GRAPH = "remask.runtimes.gpu.ops:Binder", "remask_export.onnx.graph:Emitter"


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise ModelError(f"can't import {module} ({error}): install the `{extra}` extra") from None


@dataclass(frozen=True)
class RuntimeSpec:
    name: str
    implementation: str  # its class, as module:name
    backends: tuple[str, ...]  # likewise, the classes that must each have all of its operators
    precisions: tuple[str, ...]
    default_precision: str | None = None  # None for the GPU's fastest
    for_gpu: bool = False  # it takes a `Device`, where the others take a number of threads
    batch_invariant: bool = False
    fp8_cache: bool = False
    takes_loras: bool = True
    tensor_parallel: bool = False
    load_library: Callable[[], Any] = lambda: None  # raises `ModelError` if it can't be had

    def open(self, *arguments: Any) -> Any:
        """Most take a bundle, its `RuntimeLimits`, a device or threads, and the layers to tap."""
        return resolve_name(self.implementation)(*arguments)

    def why_not(self, program: Program | None, config: EngineConfig) -> str | None:
        """What it lacks for these settings and, if given, for this model."""
        if (config.tensor_parallel_size or 1) > 1 and not self.tensor_parallel:
            return "tensor parallelism needs the torch runtime, the only one with collectives"
        if config.lora_modules and not self.takes_loras:
            return "a TensorRT engine has fixed weights, so LoRAs need the torch runtime"
        if (precision := config.precision) and precision not in self.precisions:
            able = [each for each in RUNTIMES.values() if precision in each.precisions]
            if all(each.for_gpu for each in able):
                return f"{precision} needs a GPU, and {_either(able)}"
            if not any(each.for_gpu for each in able):
                return f"{precision} runs only on a CPU, on {_either(able)}"
            return f"{precision} needs {_either(able)}"
        if config.kv_cache_dtype == "fp8" and not self.fp8_cache:
            return f"an fp8 KV cache needs {_either(s for s in RUNTIMES.values() if s.fp8_cache)}"
        if config.kv_cache_dtype == "int8" and self.name != "native":
            return "an int8 KV cache needs the native runtime"
        if config.batch_invariant and not self.batch_invariant:
            able = [each for each in RUNTIMES.values() if each.for_gpu and each.batch_invariant]
            return f"on a GPU, only {_either(able)} can be batch-invariant"
        for backend in self.backends:
            if program and (lacking := " and ".join(program.lacking(resolve_name(backend)))):
                return f"the {self.name} runtime lacks this model's operator {lacking}"
        return None


def _either(specs: Iterable[RuntimeSpec]) -> str:
    return f"the {' or '.join(spec.name for spec in specs)} runtime"


_FASTEST_FIRST = (
    RuntimeSpec(
        "tensorrt",
        "remask.runtimes.gpu.tensorrt:TensorRTRuntime",
        (_KERNELS, _GRAPH),
        _FLOATS,
        for_gpu=True,
        fp8_cache=True,
        takes_loras=False,
        load_library=partial(require, "tensorrt", "gpu"),
    ),
    RuntimeSpec(
        "torch",
        "remask.runtimes.gpu.ops:TorchRuntime",
        (_KERNELS,),
        _FLOATS,
        for_gpu=True,
        batch_invariant=True,
        fp8_cache=True,
        tensor_parallel=True,
    ),
    RuntimeSpec(
        "onnxruntime-gpu",
        "remask.runtimes.onnx.cuda:OnnxGpuRuntime",
        (_GRAPH,),
        _FLOATS,
        default_precision="fp16",
        for_gpu=True,
    ),
    RuntimeSpec(
        "native",
        "remask.runtimes.native.runtime:NativeRuntime",
        ("remask.runtimes.native.lower:LoweredProgram",),
        ("fp32", "bf16", "int8", "int4"),
        default_precision="fp32",
        batch_invariant=True,
        load_library=load_library,
    ),
    RuntimeSpec(
        "onnxruntime",
        "remask.runtimes.onnx.cpu:OnnxCpuRuntime",
        (_GRAPH,),
        ("fp32", "int8", "int4"),
        default_precision="fp32",
        batch_invariant=True,
    ),
)
RUNTIMES = {spec.name: spec for spec in _FASTEST_FIRST}
