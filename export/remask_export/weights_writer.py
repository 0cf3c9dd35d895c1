"""Streams a checkpoint's weights to a bundle's file, in the bundle's precision."""

from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
import onnx_ir as ir

from remask_export.checkpoint import Checkpoint
from remask_export.graph import SPARE_POSITIONS, rope_weights
from remask_export.linear import BLOCK, FP8_MAX, PRECISIONS, SMALLEST_FP8_SCALE, keeps_packed
from remask_export.packed import PACKED_KINDS
from remask_export.quantise import quantise

_ALIGNMENT = 64
_ROPE_ROWS = 8192  # at once
_HALF_TYPES = {"BF16": ir.DataType.BFLOAT16, "F16": ir.DataType.FLOAT16}


class WeightsWriter:
    """A `TensorSource` that writes each weight when the graph first uses it."""

    def __init__(
        self,
        file: BinaryIO,
        checkpoint: Checkpoint,
        adapter: Mapping[str, np.ndarray],
        precision: str,
        in_bf16: Container[str] = (),
    ) -> None:
        """`in_bf16` names the matrices that an FP8 bundle does not quantise."""
        self._file, self._weights = file, checkpoint.weights
        a = self._architecture = checkpoint.architecture
        in_fp8 = (name for name in a.layer_matrices if precision == "fp8" and name not in in_bf16)
        self._fp8_codes = {f"{name}.weight.codes" for name in in_fp8}
        self._precision, self._dtype = PRECISIONS[precision], PRECISIONS[precision].dtype
        self._quantise = self._write_integers if self._precision.bits else self._write_fp8
        self._keeps_packed, self._ropes = keeps_packed(precision), rope_weights(a, range(1))
        # A matrix's scales join these once its codes have been written.
        self._arrays = {f"adapter.{name}": array for name, array in adapter.items()}

    def __contains__(self, name: str) -> bool:
        matrix, _, kind = name.rpartition(".")
        if kind == "packed":
            return self._keeps_packed and self._weights.is_packed(matrix)
        return any(
            name in each for each in (self._arrays, self._weights, self._fp8_codes, self._ropes)
        )

    def __getitem__(self, name: str) -> ir.TensorProtocol:
        matrix, _, kind = name.rpartition(".")
        if name in self._ropes:
            return self._write_rope(name)
        if kind == "packed":
            self._arrays |= self._weights.packed(matrix).to_tensors(matrix)
        if kind in PACKED_KINDS:
            array = self._arrays.pop(name)
            return self._write(name, array.shape, [array], ir.DataType.from_numpy(array.dtype))
        if kind == "codes":
            scales: list[np.ndarray] = []
            codes = self._quantise(matrix, scales)
            self._arrays[f"{matrix}.scales"] = np.concatenate(scales)
            return codes
        if name in self._weights:
            shape, pieces = self._weights.shapes[name], self._weights.pieces(name)
            return self._write(name, shape, pieces, self._stored_dtype(name))
        if kind == "scales":
            array = self._arrays.pop(name)
            return self._write(name, array.shape, [array], ir.DataType.BFLOAT16)
        return self._write(name, self._arrays[name].shape, [self._arrays[name]])

    def _write_rope(self, name: str) -> ir.TensorProtocol:
        a = self._architecture
        rows = range(a.max_positions + SPARE_POSITIONS)
        parts = (rows[first : first + _ROPE_ROWS] for first in rows[::_ROPE_ROWS])
        shape = len(rows), self._ropes[name].shape[1]
        return self._write(name, shape, (rope_weights(a, part)[name] for part in parts))

    def _write_fp8(self, name: str, scales: list[np.ndarray]) -> ir.TensorProtocol:
        def codes_of(piece: np.ndarray) -> np.ndarray:
            scales.append(_fp8_scale(np.abs(piece).max(-1)))
            return np.clip(piece / scales[-1].astype(np.float32)[:, None], -FP8_MAX, FP8_MAX)

        shape, codes = self._weights.shapes[name], map(codes_of, self._weights.pieces(name))
        return self._write(f"{name}.codes", shape, codes, ir.DataType.FLOAT8E4M3FN)

    def _write_integers(self, name: str, scales: list[np.ndarray]) -> ir.TensorProtocol:
        (outputs, inputs), bits = self._weights.shapes[name], self._precision.bits_of(name)

        def codes_of(piece: np.ndarray) -> np.ndarray:
            codes, own_scales = quantise(piece, bits)
            scales.append(own_scales)
            return codes

        shape = (outputs, -(-inputs // BLOCK), BLOCK * bits // 8)
        codes = map(codes_of, self._weights.pieces(name))
        return self._write(f"{name}.codes", shape, codes, ir.DataType.UINT8)

    def _stored_dtype(self, name: str) -> ir.DataType:
        """A matrix that the checkpoint has in 16 bits stays so. The graph widens it."""
        if name.endswith((".router_bias.weight", ".router_gains.weight")):
            return ir.DataType.FLOAT
        if self._dtype != ir.DataType.FLOAT or len(self._weights.shapes[name]) != 2:
            return self._dtype
        return _HALF_TYPES.get(self._weights.dtype(name), self._dtype)

    def _write(
        self,
        name: str,
        shape: Sequence[int],
        pieces: Iterable[np.ndarray],
        dtype: ir.DataType | None = None,
    ) -> ir.TensorProtocol:
        file, dtype = self._file, dtype or self._dtype
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        for piece in pieces:
            file.write(piece.astype(dtype.numpy(), copy=False).tobytes())
        location, length = Path(file.name).name, file.tell() - offset
        return ir.ExternalTensor(location, offset, length, dtype, shape=ir.Shape(shape), name=name)


def _fp8_scale(peak: np.ndarray) -> np.ndarray:
    return np.asarray(np.maximum(peak / FP8_MAX, SMALLEST_FP8_SCALE)).astype(ml_dtypes.bfloat16)
