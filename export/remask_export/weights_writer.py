"""Streams a checkpoint's weights to a bundle's file, in the bundle's precision."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np
import onnx_ir as ir

from remask_export.checkpoint import Checkpoint
from remask_export.graph import rope_weights
from remask_export.linear import FP8_MAX, INT8_BLOCK, PRECISIONS

_ALIGNMENT = 64


class WeightsWriter:
    """A `TensorSource` that writes each weight when the graph first uses it."""

    def __init__(
        self,
        file: BinaryIO,
        checkpoint: Checkpoint,
        adapter: Mapping[str, np.ndarray],
        precision: str,
        peaks: Mapping[str, float],
    ) -> None:
        """`peaks` has, by weight, the largest input that calibration saw. Only FP8 needs it."""
        self._file, self._weights, self._peaks = file, checkpoint.weights, peaks
        self._dtype = PRECISIONS[precision].dtype
        self._quantise = self._write_int8 if precision == "int8" else self._write_fp8
        # A matrix's scales join these once its codes have been written.
        self._arrays = rope_weights(checkpoint.architecture)
        self._arrays |= {f"adapter.{name}": array for name, array in adapter.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._arrays or name in self._weights

    def __getitem__(self, name: str) -> ir.TensorProtocol:
        matrix, _, kind = name.rpartition(".")
        if kind == "input_scale":
            return ir.tensor(_fp8_scale(np.array(self._peaks[matrix])), name=name)
        if kind == "codes":
            scales: list[np.ndarray] = []
            codes = self._quantise(matrix, scales)
            self._arrays[f"{matrix}.scales"] = np.concatenate(scales)
            return codes
        if name in self._weights:
            return self._write(name, self._weights.shapes[name], self._weights.pieces(name))
        array = self._arrays.pop(name) if kind == "scales" else self._arrays[name]
        return self._write(name, array.shape, [array])

    def _write_fp8(self, name: str, scales: list[np.ndarray]) -> ir.TensorProtocol:
        def quantise(piece: np.ndarray) -> np.ndarray:
            scales.append(_fp8_scale(np.abs(piece).max(-1)))
            return np.clip(piece / scales[-1].astype(np.float32)[:, None], -FP8_MAX, FP8_MAX)

        shape, codes = self._weights.shapes[name], map(quantise, self._weights.pieces(name))
        return self._write(f"{name}.codes", shape, codes, ir.DataType.FLOAT8E4M3FN)

    def _write_int8(self, name: str, scales: list[np.ndarray]) -> ir.TensorProtocol:
        outputs, inputs = self._weights.shapes[name]
        blocks = (-(-inputs // INT8_BLOCK), INT8_BLOCK)

        def quantise(piece: np.ndarray) -> np.ndarray:
            padded = np.pad(piece, [(0, 0), (0, -inputs % INT8_BLOCK)]).reshape(-1, *blocks)
            scales.append(np.maximum(np.abs(padded).max(-1) / 127, 1e-30))
            return np.rint(padded / scales[-1][..., None]) + 128

        codes = map(quantise, self._weights.pieces(name))
        return self._write(f"{name}.codes", (outputs, *blocks), codes, ir.DataType.UINT8)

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
    return np.asarray(np.maximum(peak / FP8_MAX, 1e-12)).astype(ml_dtypes.bfloat16)
