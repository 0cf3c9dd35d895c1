"""The precisions that a bundle's weights can be in."""

from typing import NamedTuple

import onnx_ir as ir

FP8_MAX = 448.0
SMALLEST_FP8_SCALE = 1e-12
BLOCK = 32  # weights that share a scale, in int8 and int4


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


def keeps_packed(precision: str) -> bool:
    """A quantised checkpoint's matrices stay as they are, unless they are quantised anew."""
    return precision in ("fp32", "bf16", "fp16")
