"""The precisions that a bundle's weights can be in, and a quantised checkpoint's own form."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from remask.program.ops import Attention, Program

FP8_MAX = 448.0
SMALLEST_FP8_SCALE = 1e-12
BLOCK = 32  # weights that share a scale, in int8, int4 and MXFP4
INT8_CACHE_BYTES = 1 + 2 / 64  # for each value, with the most scales that it can need

# MXFP4's codes are E2M1 floats, and its scales are exponents of fp32, of which 0 is taken as zero.
MXFP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
MXFP4_SCALES = (np.arange(256, dtype=np.uint32) << 23).view(np.float32)


class Precision(NamedTuple):
    dtype: ir.DataType  # of activations, and of weights that aren't quantised
    bytes_a_weight: float
    bits: int = 0  # of integer weights

    @property
    def cache_dtype(self) -> ir.DataType:
        return ir.DataType.FLOAT16 if self.bits else self.dtype

    def bits_of(self, matrix: str) -> int:
        """The head stays in int8, since the logits get its errors directly."""
        return self.bits if matrix.startswith("layers.") else 8


PRECISIONS = {
    "fp32": Precision(ir.DataType.FLOAT, 4),
    "int8": Precision(ir.DataType.FLOAT, 1 + 2 / BLOCK, bits=8),
    "int4": Precision(ir.DataType.FLOAT, 0.6, bits=4),
    "bf16": Precision(ir.DataType.BFLOAT16, 2),
    "fp16": Precision(ir.DataType.FLOAT16, 2),
    "fp8": Precision(ir.DataType.BFLOAT16, 1),
}


def takes_int8_cache(program: Program) -> bool:
    """Its keys must be rotated, and a convolution's inputs share the pool with them."""
    sizes = [op.shape.size for op in program.ops if isinstance(op, Attention)]
    return all(map(run_length, sizes)) and all(each.parts > 1 for each in program.layout.places)


def run_length(inputs: int, bits: int = 8) -> int:
    """How many of a matrix's inputs are rotated together, or 0 if it can't be rotated.

    A matrix in int8 or int4 that has `input_scales` takes `(x * input_scales) H`, where H is
    Sylvester's Hadamard matrix on each run of x. A run's weights share one scale. In int4, each
    block of a run multiplies that scale by its entry of `steps`.
    """
    return next((length for length in (32 * bits, 128, 64) if not inputs % length), 0)


def hadamard(size: int) -> np.ndarray:
    return reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * (size.bit_length() - 1))


def keeps_packed(precision: str) -> bool:
    """A quantised checkpoint's matrices stay as they are, unless they are quantised anew."""
    return precision in ("fp32", "bf16", "fp16")


class Packed(NamedTuple):
    """weight[o, i] = (codes[o, i] - zeros[o, groups[i]]) * scales[o, groups[i]].

    In MXFP4 the codes and the scales are both uint8, and index `MXFP4_VALUES` and `MXFP4_SCALES`.
    """

    codes: np.ndarray  # [out, in]: FP8, or 0 to 15 in uint8
    scales: np.ndarray  # [out, groups]
    zeros: np.ndarray | None  # [out, groups] in uint8. FP8 and MXFP4 have none
    groups: np.ndarray  # [in], int32

    @property
    def is_mxfp4(self) -> bool:
        return self.scales.dtype == np.uint8

    def rows(self, index: slice | np.ndarray) -> "Packed":
        zeros = None if self.zeros is None else self.zeros[index]
        return Packed(self.codes[index], self.scales[index], zeros, self.groups)

    def values(self) -> np.ndarray:
        if self.is_mxfp4:
            return MXFP4_VALUES[self.codes] * MXFP4_SCALES[self.scales][:, self.groups]
        values = self.codes.astype(np.float32)
        if self.zeros is not None:
            values -= self.zeros[:, self.groups]
        return values * self.scales.astype(np.float32)[:, self.groups]

    @classmethod
    def stack(cls, parts: Sequence["Packed"]) -> "Packed":
        """Inputs share a group in the result if they do in every part."""
        own, groups = np.unique([part.groups for part in parts], axis=1, return_inverse=True)
        pairs = list(zip(parts, own, strict=True))
        zeros = [part.zeros[:, at] for part, at in pairs if part.zeros is not None]
        return cls(
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.scales[:, at] for part, at in pairs]),
            np.concatenate(zeros) if zeros else None,
            groups.astype(np.int32).ravel(),
        )

    def to_tensors(self, name: str) -> dict[str, np.ndarray]:
        """As a bundle has it. Byte i of a 4-bit row holds inputs i and i + in / 2."""
        tensors = {f"{name}.group_scales": self.scales, f"{name}.groups": self.groups}
        if self.codes.dtype != np.uint8:
            return tensors | {f"{name}.packed": self.codes}
        low, high = np.split(self.codes, 2, axis=1)
        tensors[f"{name}.packed"] = low | high << 4
        return tensors if self.zeros is None else tensors | {f"{name}.zeros": self.zeros}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray], name: str) -> "Packed":
        codes, zeros = tensors[f"{name}.packed"], tensors.get(f"{name}.zeros")
        if codes.dtype == np.uint8:
            codes = np.concatenate([codes & 15, codes >> 4], 1)
        return cls(codes, tensors[f"{name}.group_scales"], zeros, tensors[f"{name}.groups"])
