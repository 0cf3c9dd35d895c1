"""The GPU kernels, in the Triton language. `reference.py` has each one in plain PyTorch.

A kernel and its reference take the same arguments. No kernel waits for the device or reads a value
on the host, so a CUDA graph can capture all of them.
"""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from torch import Tensor

from remask.runtimes.kernels import reference
from remask.runtimes.kernels.arguments import Activations


class Kernels(NamedTuple):
    """One implementation of the kernels. In Triton, each is `run` in the module of its name."""

    name: str
    accept: Callable[..., None]
    attention: Callable[..., None]
    conv: Callable[..., None]
    delta: Callable[..., None]
    experts: Callable[..., None]
    matmul: Callable[..., Activations]
    norm: Callable[..., tuple[Tensor, Activations]]
    quantise: Callable[..., Activations]
    resolve: Callable[..., None]
    rope: Callable[..., None]
    route: Callable[..., tuple[Tensor, Tensor]]
    sampling: Callable[..., None]
    swiglu: Callable[..., Activations]


def triton_kernels() -> Kernels:
    """Imported lazily: CPU builds of PyTorch don't include Triton."""
    modules = (import_module(f"{__name__}.{each}") for each in Kernels._fields[1:])
    return Kernels("triton", *(module.run for module in modules))


def reference_kernels() -> Kernels:
    return Kernels("pytorch", *(getattr(reference, each) for each in Kernels._fields[1:]))
