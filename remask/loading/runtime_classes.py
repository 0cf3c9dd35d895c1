"""Runtimes by name. Each is imported on use, since a machine seldom has the libraries of all."""

from collections.abc import Callable

from remask.runtimes.base import Runtime
from remask.runtimes.paired import TappedRuntime


def runtime_class(name: str) -> Callable[..., TappedRuntime]:
    """It takes a bundle, its limits, its threads or its device, and the layers to tap."""
    if name == "native":
        from remask.runtimes.native.runtime import NativeRuntime

        return NativeRuntime
    if name == "onnxruntime":
        from remask.runtimes.onnx.cpu import OnnxCpuRuntime

        return OnnxCpuRuntime
    if name == "onnxruntime-gpu":
        from remask.runtimes.onnx.cuda import OnnxGpuRuntime

        return OnnxGpuRuntime
    from remask.runtimes.gpu.ops import TorchRuntime

    return TorchRuntime


def head_class(name: str) -> Callable[..., Runtime]:
    """The same for a DFlash head, which has no taps of its own."""
    return runtime_class(name)
