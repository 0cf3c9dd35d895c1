"""The matrix product `x Wᵀ + addend`, in each precision."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from remask_export.builder import Builder
from remask_export.weights import Weights

_BLOCK = 32

Linear = Callable[[Builder, Weights, str, ir.Value, ir.Value | None], ir.Value]


def _fp32(
    g: Builder, weights: Weights, name: str, x: ir.Value, addend: ir.Value | None
) -> ir.Value:
    matrix = g.weight(name, weights.shapes[name], weights.pieces(name))
    return g.op("Gemm", x, matrix, *([] if addend is None else [addend]), transB=1)


def _int8(
    g: Builder, weights: Weights, name: str, x: ir.Value, addend: ir.Value | None
) -> ir.Value:
    """An operator of ONNX Runtime's own, so for CPUs only.

    It scales activations block by block within a row. `DynamicQuantizeMatMul` is faster, but
    takes one scale for the whole batch, so that one request would change another's answer.
    """
    outputs, inputs = weights.shapes[name]
    blocks = -(-inputs // _BLOCK)
    scales: list[np.ndarray] = []

    def quantise(piece: np.ndarray) -> np.ndarray:
        padded = np.pad(piece, [(0, 0), (0, -inputs % _BLOCK)]).reshape(-1, blocks, _BLOCK)
        scale = np.maximum(np.abs(padded).max(-1, keepdims=True) / 127, 1e-30)
        scales.append(scale)
        return np.rint(padded / scale) + 128

    codes = map(quantise, weights.pieces(name))
    y = g.op(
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
    return y if addend is None else g.op("Add", y, addend)


class Precision(NamedTuple):
    linear: Linear
    bytes_a_weight: float


PRECISIONS = {"fp32": Precision(_fp32, 4), "int8": Precision(_int8, 1 + 4 / _BLOCK)}
