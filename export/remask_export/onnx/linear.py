"""The matrix product `x Wᵀ + addend`, in each precision."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from remask.bundle.precisions import (
    BLOCK,
    FP8_MAX,
    MXFP4_SCALES,
    MXFP4_VALUES,
    PRECISIONS,
    SMALLEST_FP8_SCALE,
    hadamard,
)
from remask_export.onnx.builder import Builder


class Products:
    def __init__(self, g: Builder, precision: str) -> None:
        self._g, self._precision = g, precision

    def __call__(
        self, name: str, shape: tuple[int, int], x: ir.Value, addend: ir.Value | None = None
    ) -> ir.Value:
        g = self._g
        if PRECISIONS[self._precision].bits:
            y = self._integers(name, shape, x)
        elif f"{name}.codes" in g.tensors:
            y = self._fp8(name, x)
        else:
            is_packed = f"{name}.packed" in g.tensors
            matrix = self._unpacked(name) if is_packed else g.widened(g.weight(name), name)
            return g.op("Gemm", x, matrix, *([] if addend is None else [addend]), transB=1)
        return y if addend is None else g.op("Add", y, addend)

    def _unpacked(self, name: str) -> ir.Value:
        """As `Packed.values` gives it. ONNX Runtime computes this once, as it loads the graph."""
        g = self._g

        def widened(kind: str) -> ir.Value:
            return g.op("Cast", g.weight(f"{name}.{kind}"), to=ir.DataType.FLOAT)

        def by_input(table: ir.Value) -> ir.Value:
            return g.op("Gather", table, g.weight(f"{name}.groups"), axis=1)

        def looked_up(table: np.ndarray, label: str, indices: ir.Value) -> ir.Value:
            indices = g.op("Cast", indices, to=ir.DataType.INT32)
            return g.op("Gather", g.constant(table, f"MXFP4 {label}"), indices)

        codes = widened("packed")
        if g.tensors[f"{name}.packed"].dtype == "UINT8":
            sixteen = g.constant(np.array(16, np.float32))
            high = g.op("Floor", g.op("Div", codes, sixteen))
            low = g.op("Sub", codes, g.op("Mul", high, sixteen))
            codes = g.op("Concat", low, high, axis=1)
        if f"{name}.zeros" in g.tensors:
            codes = g.op("Sub", codes, by_input(widened("zeros")))
        scales = widened("group_scales")
        if g.tensors[f"{name}.group_scales"].dtype == "UINT8":
            codes = looked_up(MXFP4_VALUES, "values", codes)
            scales = looked_up(MXFP4_SCALES, "scales", scales)
        return g.op("Cast", g.op("Mul", codes, by_input(scales)), to=g.dtype)

    def _fp8(self, name: str, x: ir.Value) -> ir.Value:
        """With a scale for each position and each output, which are applied after the product.

        TensorRT runs a product in FP8 only if its `DequantizeLinear` nodes have scalar scales.
        """
        g = self._g
        one, least, top = (
            g.constant(np.array(value, g.dtype.numpy()))
            for value in (1, SMALLEST_FP8_SCALE, FP8_MAX)
        )
        zero = g.constant(np.zeros((), ml_dtypes.float8_e4m3fn))
        peaks = g.op("ReduceMax", g.op("Abs", x), g.ints([1]))
        scales = g.op("Max", g.op("Div", peaks, top), least)
        codes = g.op("QuantizeLinear", g.op("Div", x, scales), one, zero)
        operands = (
            g.op("DequantizeLinear", each, one, zero) for each in (codes, g.weight(f"{name}.codes"))
        )
        product = g.op("Gemm", *operands, transB=1)
        return g.op("Mul", g.op("Mul", product, scales), g.weight(f"{name}.scales"))

    def _integers(self, name: str, shape: tuple[int, int], x: ir.Value) -> ir.Value:
        """An operator of ONNX Runtime's own, so for CPUs only.

        It scales each position's activations in blocks. `DynamicQuantizeMatMul` is faster, but
        takes one scale for the whole batch, so that one request would change another's answer.
        """
        g = self._g
        scales = g.widened(g.weight(f"{name}.scales"), f"{name}.scales")
        if f"{name}.input_scales" in g.tensors:
            run = shape[1] // g.tensors[f"{name}.scales"].shape[1]
            x = g.reshape(g.op("Mul", x, g.weight(f"{name}.input_scales")), -1, run)
            x = g.op("MatMul", x, g.constant(hadamard(run), f"Hadamard {run}"))
            x, runs = g.reshape(x, -1, shape[1]), np.arange(0, shape[1], BLOCK) // run
            scales = g.op("Gather", scales, g.constant(runs, f"{runs[-1]} of {len(runs)}"), axis=1)
        if f"{name}.steps" in g.tensors:
            scales = g.op("Mul", scales, g.widened(g.weight(f"{name}.steps"), f"{name}.steps"))
        return g.op(
            "MatMulNBits",
            x,
            g.weight(f"{name}.codes"),
            scales,
            domain="com.microsoft",
            K=shape[1],
            N=shape[0],
            bits=g.tensors[f"{name}.codes"].shape[2] * 8 // BLOCK,
            block_size=BLOCK,
            accuracy_level=4,
        )
