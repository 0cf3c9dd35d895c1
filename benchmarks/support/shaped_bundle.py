"""One layer of a published shape, with weights of zero that take no memory until they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from torch import Tensor

from benchmarks.kernel_resources import recognised_shape
from remask.program.ops import Program
from remask.runtimes.autograd import to_tensor
from remask.runtimes.gpu.weights import DeviceWeights

FORMS = ("fp8", "bf16", "4-bit")
_GROUP = 128  # weights that share a scale, as in most AWQ and GPTQ checkpoints


class ShapedBundle:
    """What the `torch` runtime reads of a dense model's `Bundle`."""

    def __init__(self, shape: str, form: str) -> None:
        whole, self._form = recognised_shape(shape), form
        self.layers, self.architecture = whole.layers, replace(whole, layers=1)
        self.recipe = SimpleNamespace(precision="fp8" if form == "fp8" else "bf16")

    def program(self, taps: Sequence[int]) -> Program:
        return self.architecture.program

    def context_program(self) -> None:
        return None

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
