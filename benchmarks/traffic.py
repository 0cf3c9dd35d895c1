"""Counts a step's launches and bytes on each GPU runtime, against weights plus live KV cache.

It needs `TRITON_INTERPRET=1`, and no GPU. One layer runs, and counts for all. A matrix product is
not computed: it counts its operands and results once, and any partial sums twice. In our other
kernels every load and store is counted as it happens, also those that the L2 cache would serve. A
PyTorch operator moves its operands and its result once. A TensorRT engine moves its weights, inputs
and outputs, and each product's operand and result: that assumes it fuses the rest.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import interpreter_builder

from benchmarks.accept.passes import decoding_batch
from benchmarks.gpu import least_bytes
from benchmarks.kernel_resources import recognised_shape
from remask.bundle.loras import LowRank
from remask.engine.cache.manager import pages_for
from remask.forward import ForwardBatch
from remask.program.caches import PAGE_SIZE
from remask.program.ops import Program
from remask.runtimes.autograd import to_tensor
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu.device import Device
from remask.runtimes.gpu.ops import Pass, Step, TorchRuntime
from remask.runtimes.gpu.weights import DeviceWeights
from remask.runtimes.kernels import common

# The kernels of the `torch` runtime that the engines replace. RoPE then needs a launch of its own.
_IN_ENGINES = {"norm", "matmul", "index_select"}
_ENGINE_INPUTS = 4  # each is copied to the engines' types
FORMS = ("fp8", "bf16", "4-bit")
_GROUP = 128  # weights that share a scale, as in most AWQ and GPTQ checkpoints


class ShapedBundle:
    """Stands in for a `Bundle`: one layer of zeros, which take no memory until they are read."""

    vision = None

    def __init__(self, shape: str, form: str) -> None:
        whole, self._form = recognised_shape(shape), form
        self.layers, self.architecture = whole.layers, replace(whole, layers=1)
        self.recipe = SimpleNamespace(precision="fp8" if form == "fp8" else "bf16")

    def program(self, taps: Sequence[int]) -> Program:
        return self.architecture.program

    def context_program(self) -> None:
        return None

    def low_ranks(self) -> dict[str, dict[int, LowRank]]:
        return {}

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        a, bf16 = self.architecture, ml_dtypes.bfloat16
        for name, table in a.program.ropes.items():
            yield name, table.rows(range(min(a.max_positions, 16384)))
        for name, weight in a.program.weights.items():
            if name.removesuffix(".weight") not in a.layer_matrices:
                yield name, _zeros(bf16, *weight.shape)
        for name, (outputs, inputs) in a.layer_matrices.items():
            if self._form == "bf16":
                yield f"{name}.weight", _zeros(bf16, outputs, inputs)
            elif self._form == "fp8":
                yield f"{name}.weight.codes", _zeros(ml_dtypes.float8_e4m3fn, outputs, inputs)
                yield f"{name}.weight.scales", _zeros(bf16, outputs)
            else:
                groups = -(-inputs // _GROUP)
                yield f"{name}.weight.packed", _zeros(np.uint8, outputs, inputs // 2)
                yield f"{name}.weight.group_scales", _zeros(np.float16, outputs, groups)
                yield f"{name}.weight.zeros", _zeros(np.uint8, outputs, groups)
                yield f"{name}.weight.groups", np.arange(inputs, dtype=np.int32) // _GROUP


class UncopiedWeights(DeviceWeights):
    def _load(self, name: str) -> Tensor:
        return to_tensor(self._stored[name])


def _zeros(dtype: type, *shape: int) -> np.ndarray:
    return np.zeros(shape, f"u{np.dtype(dtype).itemsize}").view(dtype)


class LikeAnH100(Device):
    has_fp8_products, programs = True, 2 * 132


class Ledger(TorchDispatchMode):
    """Launches and bytes, by kernel or operator."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.bytes = Counter[str](), Counter[str]()
        self._times, self._kernel = 1, ""

    @contextmanager
    def watching(self, runtime: TorchRuntime, layers: int) -> Iterator[None]:
        launch = common.launch
        load = interpreter_builder.create_masked_load
        store = interpreter_builder.create_masked_store

        def in_layer(step: Step, p: Pass) -> None:
            with mock.patch.object(self, "_times", layers):
                step(p)

        steps = [
            partial(in_layer, step) if op.out.name.startswith("layers.") else step
            for op, step in zip(runtime.program.ops, runtime.steps, strict=True)
        ]

        def on_launch(kernel: Any, *args: Any, **constants: Any) -> None:
            self.launches[kernel.__name__] += self._times
            with mock.patch.object(self, "_kernel", kernel.__name__):
                if kernel.__name__ == "matmul":
                    self._count_product(dict(zip(kernel.arg_names, args[1:], strict=False)))
                else:
                    launch(kernel, *args, **constants)

        def on_load(pointers: Any, mask: Any, *rest: Any) -> Any:
            self._count(pointers, mask)
            return load(pointers, mask, *rest)

        def on_store(pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
            self._count(pointers, mask)
            return store(pointers, values, mask, *rest)

        with (
            mock.patch.object(runtime, "steps", steps),
            mock.patch.object(common, "launch", on_launch),
            mock.patch.object(interpreter_builder, "create_masked_load", on_load),
            mock.patch.object(interpreter_builder, "create_masked_store", on_store),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not (self._kernel or func.is_view or "empty" in name):
            operands = [result, result] if name == "index_select" else [args, result]
            tensors = filter(torch.is_tensor, tree_leaves(operands))
            self.launches[name] += self._times
            self.bytes[name] += self._times * sum(x.nbytes for x in tensors)
        return result

    def _count_product(self, arguments: dict[str, Any]) -> None:
        del arguments["arrivals"]
        for x in filter(torch.is_tensor, tree_leaves([arguments, arguments["partials"]])):
            self.bytes["matmul"] += self._times * x.nbytes
        for x in filter(torch.is_tensor, arguments["out"]):
            x.zero_()

    def _count(self, pointers: Any, mask: Any) -> None:
        size = pointers.get_element_ty().primitive_bitwidth // 8
        self.bytes[self._kernel] += self._times * size * int(mask.data.sum())


def count_torch(bundle: Any, batch: ForwardBatch) -> Ledger:
    """In the default mode, for a `ShapedBundle`."""
    pages, count = pages_for(int(batch.lengths.max())), len(batch.input_ids)
    streams = len(batch.lengths)
    sizes = streams * pages, pages * PAGE_SIZE, streams, count, count
    limits, device, ledger = RuntimeLimits(*sizes, batch_invariant=True), LikeAnH100(), Ledger()
    runtime = TorchRuntime(bundle, limits, device, weights=UncopiedWeights)
    with ledger.watching(runtime, bundle.layers):
        runtime.run(batch)
    return ledger


def count_tensorrt(bundle: Any, positions: int, ledger: Ledger) -> tuple[int, int]:
    a, layers = bundle.architecture, bundle.layers
    qkv = a.layer_matrices["layers.0.qkv"][0]
    moved = int(weights_and_cache(bundle, 0)) + layers * positions * 2 * 2 * qkv
    a_layer = 2 * sum(map(sum, a.layer_matrices.values())) + 4 * a.hidden  # written, and read again
    moved += positions * (2 * layers * a_layer + 2 * a.hidden + 2 * 4 * a.vocab)
    ours = ledger.launches.keys() - _IN_ENGINES
    launches = 2 * layers + 1 + _ENGINE_INPUTS + sum(ledger.launches[name] for name in ours)
    return launches, moved + sum(ledger.bytes[name] for name in ours)


def weights_and_cache(bundle: Any, cached_tokens: int) -> float:
    head = 2 * bundle.architecture.vocab * bundle.architecture.hidden
    return head + bundle.layers * (least_bytes(bundle, cached_tokens) - head)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=("nemotron-8b", "nemotron-toy"), default="nemotron-8b")
    parser.add_argument("--precision", choices=FORMS, default="fp8")
    parser.add_argument(
        "--steps", nargs="+", default=["1x1", "1x32", "64x1"], metavar="STREAMSxPOSITIONS"
    )
    parser.add_argument("--context", type=int, default=1024, help="cached tokens of each stream")
    arguments = parser.parse_args()
    if not common.INTERPRETED:
        parser.error("set TRITON_INTERPRET=1")
    print("| Runtime | Streams | Positions | Launches | GB moved | Weights and KV | Ratio |")
    print("|---" * 7 + "|")
    bundle = ShapedBundle(arguments.shape, arguments.precision)
    for streams, positions in (map(int, step.split("x")) for step in arguments.steps):
        batch = decoding_batch(streams, positions, arguments.context)
        least = weights_and_cache(bundle, int(batch.lengths.sum()))
        ledger = count_torch(bundle, batch)
        counts = {"torch": (ledger.launches.total(), ledger.bytes.total())}
        if arguments.precision != "4-bit":
            counts["tensorrt"] = count_tensorrt(bundle, streams * positions, ledger)
        for runtime, (launches, moved) in counts.items():
            cells = f"{launches} | {moved / 1e9:.2f} | {least / 1e9:.2f} | {moved / least:.3f}"
            print(f"| {runtime} | {streams} | {positions} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
