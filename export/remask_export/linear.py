"""The matrix product `x Wᵀ + addend`, in each precision."""

from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from remask_export.builder import Builder
from remask_export.weights import Weights

FP8_MAX = 448.0

_BLOCK = 32


class Precision(NamedTuple):
    dtype: ir.DataType  # of activations, the cache, and weights that aren't quantised
    bytes_a_weight: float


PRECISIONS = {
    "fp32": Precision(ir.DataType.FLOAT, 4),
    "int8": Precision(ir.DataType.FLOAT, 1 + 4 / _BLOCK),
    "bf16": Precision(ir.DataType.BFLOAT16, 2),
    "fp16": Precision(ir.DataType.FLOAT16, 2),
    "fp8": Precision(ir.DataType.BFLOAT16, 1.15),  # the embedding and the head stay in bf16
}


class Linear:
    def __init__(
        self, g: Builder, weights: Weights, precision: str, peaks: Mapping[str, float]
    ) -> None:
        """`peaks` has, by weight, the largest input that calibration saw. Only FP8 needs it."""
        self._g, self._weights, self._precision, self._peaks = g, weights, precision, peaks

    def __call__(self, name: str, x: ir.Value, addend: ir.Value | None = None) -> ir.Value:
        g = self._g
        if self._precision == "int8":
            y = self._int8(name, x)
            return y if addend is None else g.op("Add", y, addend)
        if self._precision == "fp8" and name != self._weights.head:
            x, matrix = self._fp8_input(name, x), self._fp8_matrix(name)
        else:
            matrix = g.weight(name, self._weights.shapes[name], self._weights.pieces(name))
        return g.op("Gemm", x, matrix, *([] if addend is None else [addend]), transB=1)

    def _fp8_input(self, name: str, x: ir.Value) -> ir.Value:
        """The scale is fixed, so that no request can change another's answer."""
        g = self._g
        scale = g.constant(_fp8_scale(np.array(self._peaks[name])), f"{name}.input_scale")
        zero = g.constant(np.zeros((), ml_dtypes.float8_e4m3fn))
        return g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)

    def _fp8_matrix(self, name: str) -> ir.Value:
        g, shape = self._g, self._weights.shapes[name]
        scales: list[np.ndarray] = []

        def quantise(piece: np.ndarray) -> np.ndarray:
            scales.append(_fp8_scale(np.abs(piece).max(-1)))
            return np.clip(piece / scales[-1].astype(np.float32)[:, None], -FP8_MAX, FP8_MAX)

        pieces = map(quantise, self._weights.pieces(name))
        codes = g.weight(f"{name}.codes", shape, pieces, ir.DataType.FLOAT8E4M3FN)
        return g.op(
            "DequantizeLinear", codes, g.weight(f"{name}.scales", shape[:1], scales), axis=0
        )

    def _int8(self, name: str, x: ir.Value) -> ir.Value:
        """An operator of ONNX Runtime's own, so for CPUs only.

        It scales activations block by block within a row. `DynamicQuantizeMatMul` is faster, but
        takes one scale for the whole batch, so that one request would change another's answer.
        """
        g, (outputs, inputs) = self._g, self._weights.shapes[name]
        blocks = -(-inputs // _BLOCK)
        scales: list[np.ndarray] = []

        def quantise(piece: np.ndarray) -> np.ndarray:
            padded = np.pad(piece, [(0, 0), (0, -inputs % _BLOCK)]).reshape(-1, blocks, _BLOCK)
            scales.append(np.maximum(np.abs(padded).max(-1, keepdims=True) / 127, 1e-30))
            return np.rint(padded / scales[-1]) + 128

        codes = map(quantise, self._weights.pieces(name))
        return g.op(
            "MatMulNBits",
            x,
            g.weight(f"{name}.codes", (outputs, blocks, _BLOCK), codes, ir.DataType.UINT8),
            g.weight(f"{name}.scales", (outputs, blocks), scales),
            domain="com.microsoft",
            K=inputs,
            N=outputs,
            bits=8,
            block_size=_BLOCK,
            accuracy_level=4,
        )


def _fp8_scale(peak: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(peak / FP8_MAX, 1e-12)).astype(ml_dtypes.bfloat16)
