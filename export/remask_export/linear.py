"""The matrix product `x Wᵀ + addend`, in each precision."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from remask_export.builder import Builder

FP8_MAX = 448.0
INT8_BLOCK = 32  # weights that share a scale


class Precision(NamedTuple):
    dtype: ir.DataType  # of activations, the cache, and weights that aren't quantised
    bytes_a_weight: float


PRECISIONS = {
    "fp32": Precision(ir.DataType.FLOAT, 4),
    "int8": Precision(ir.DataType.FLOAT, 1 + 4 / INT8_BLOCK),
    "bf16": Precision(ir.DataType.BFLOAT16, 2),
    "fp16": Precision(ir.DataType.FLOAT16, 2),
    "fp8": Precision(ir.DataType.BFLOAT16, 1.15),  # the embedding and the head stay in bf16
}


class Linear:
    def __init__(self, g: Builder, precision: str) -> None:
        self._g, self._precision = g, precision

    def __call__(
        self, name: str, shape: tuple[int, int], x: ir.Value, addend: ir.Value | None = None
    ) -> ir.Value:
        g = self._g
        if self._precision == "int8":
            y = self._int8(name, shape, x)
            return y if addend is None else g.op("Add", y, addend)
        if self._precision == "fp8" and name.startswith("layers."):
            x = self._fp8_input(name, x)
            matrix = g.op("DequantizeLinear", *self._codes_and_scales(name), axis=0)
        else:
            matrix = g.weight(name)
        return g.op("Gemm", x, matrix, *([] if addend is None else [addend]), transB=1)

    def _fp8_input(self, name: str, x: ir.Value) -> ir.Value:
        """The scale is fixed, so that no request can change another's answer."""
        g = self._g
        scale = g.weight(f"{name}.input_scale")
        zero = g.constant(np.zeros((), ml_dtypes.float8_e4m3fn))
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)

    def _int8(self, name: str, shape: tuple[int, int], x: ir.Value) -> ir.Value:
        """An operator of ONNX Runtime's own, so for CPUs only.

        It scales each position's activations in blocks. `DynamicQuantizeMatMul` is faster, but
        takes one scale for the whole batch, so that one request would change another's answer.
        """
        return self._g.op(
            "MatMulNBits",
            x,
            *self._codes_and_scales(name),
            domain="com.microsoft",
            K=shape[1],
            N=shape[0],
            bits=8,
            block_size=INT8_BLOCK,
            accuracy_level=4,
        )

    def _codes_and_scales(self, name: str) -> tuple[ir.Value, ir.Value]:
        return self._g.weight(f"{name}.codes"), self._g.weight(f"{name}.scales")
