"""The GPU kernels, in the Triton language. `NAME_reference.py` is each one in plain PyTorch.

A kernel and its reference take the same arguments. No kernel waits for the device or reads a value
on the host, so a CUDA graph can capture all of them.
"""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from torch import Tensor

from remask.runtimes.kernels.arguments import Activations


class Kernels(NamedTuple):
    """Each field is named after the module that has it."""

    name: str
    accept: Callable[..., None]
    attention: Callable[..., None]
    experts: Callable[..., None]
    matmul: Callable[..., Activations]
    norm: Callable[..., Activations]
    quantise: Callable[..., Activations]
    resolve: Callable[..., None]
    rope: Callable[..., None]
    route: Callable[..., tuple[Tensor, Tensor]]
    sampling: Callable[..., None]
    swiglu: Callable[..., Activations]


def triton_kernels() -> Kernels:
    return _load("triton", "")


def reference_kernels() -> Kernels:
    return _load("pytorch", "_reference")


def _load(name: str, suffix: str) -> Kernels:
    """On use, since a CPU's PyTorch comes without Triton."""
    functions = (import_module(f"{__name__}.{each}{suffix}").run for each in Kernels._fields[1:])
    return Kernels(name, *functions)
