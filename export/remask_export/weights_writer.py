"""Streams a checkpoint's weights to a bundle's file, in the bundle's precision."""

import os
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import BinaryIO

import ml_dtypes
import numpy as np
import onnx_ir as ir

from remask.bundle.bundle import StoredTensor
from remask.bundle.precisions import BLOCK, FP8_MAX, PRECISIONS, SMALLEST_FP8_SCALE, keeps_packed
from remask.program.ops import Program
from remask_export.checkpoint.weights import Weights

_ALIGNMENT = 64
_ROPE_ROWS = 8192  # at once
_HALF_TYPES = {"BF16": ir.DataType.BFLOAT16, "F16": ir.DataType.FLOAT16}
# A block's largest weight gets each of these codes in turn, and the best fit is kept.
_EXTREME_CODES = {8: (-128.0, -127.0, -126.0), 4: (-8.0, -7.3, -8.6)}
_BLOCKS_AT_ONCE = 1 << 12  # so that the search stays in the processor's cache
_MOST_THREADS = 8


class WeightsWriter:
    def __init__(
        self, file: BinaryIO, weights: Weights, precision: str, in_bf16: Container[str] = ()
    ) -> None:
        """`in_bf16` names the matrices that an FP8 bundle does not quantise."""
        self._file, self._weights, self._in_bf16 = file, weights, in_bf16
        self._precision, self._dtype = precision, PRECISIONS[precision].dtype
        self.index: dict[str, StoredTensor] = {}

    def write_program(self, program: Program) -> None:
        """All of its weights that are not written yet."""
        for name, weight in program.weights.items():
            if any(name + ending in self.index for ending in ("", ".codes", ".packed")):
                continue
            is_matrix = name.removesuffix(".weight") in program.matrices
            # A tied embedding is stored twice if the LM head is quantised.
            if not (is_matrix and self._write_quantised(name)) or name in program.tables:
                self._write_plain(
                    name, ir.DataType.FLOAT if weight.is_fp32 else self._type_of(name)
                )
        for name, table in program.ropes.items():
            if name not in self.index:
                rows = range(table.positions)
                parts = (rows[first : first + _ROPE_ROWS] for first in rows[::_ROPE_ROWS])
                self.write(name, table.shape, map(table.rows, parts))

    def write(
        self,
        name: str,
        shape: Sequence[int],
        pieces: Iterable[np.ndarray],
        dtype: ir.DataType | None = None,
    ) -> None:
        file, dtype = self._file, dtype or self._dtype
        file.write(bytes(-file.tell() % _ALIGNMENT))
        self.index[name] = StoredTensor(dtype.name, list(shape), file.tell())
        for piece in pieces:
            file.write(piece.astype(dtype.numpy(), copy=False).tobytes())

    def _write_plain(self, name: str, dtype: ir.DataType) -> None:
        self.write(name, self._weights.shapes[name], self._weights.pieces(name), dtype)

    def _write_quantised(self, name: str) -> bool:
        """False if the matrix stays in floats."""
        is_in_fp8 = self._precision == "fp8" and name.startswith("layers.")
        if PRECISIONS[self._precision].bits:
            self._write_integers(name)
        elif is_in_fp8 and name.removesuffix(".weight") not in self._in_bf16:
            self._write_fp8(name)
        elif keeps_packed(self._precision) and self._weights.is_packed(name):
            for part, array in self._weights.packed(name).to_tensors(name).items():
                self.write(part, array.shape, [array], ir.DataType.from_numpy(array.dtype))
        else:
            return False
        return True

    def _write_fp8(self, name: str) -> None:
        shape, scales = self._weights.shapes[name], []

        def codes_of(piece: np.ndarray) -> np.ndarray:
            scale = np.maximum(np.abs(piece).max(-1) / FP8_MAX, SMALLEST_FP8_SCALE)
            scales.append(scale.astype(ml_dtypes.bfloat16))
            return np.clip(piece / scales[-1].astype(np.float32)[:, None], -FP8_MAX, FP8_MAX)

        codes = map(codes_of, self._weights.pieces(name))
        self.write(f"{name}.codes", shape, codes, ir.DataType.FLOAT8E4M3FN)
        self.write(f"{name}.scales", shape[:1], scales, ir.DataType.BFLOAT16)

    def _write_integers(self, name: str) -> None:
        (outputs, inputs), scales = self._weights.shapes[name], []
        bits, blocks = PRECISIONS[self._precision].bits_of(name), -(-inputs // BLOCK)

        def codes_of(piece: np.ndarray) -> np.ndarray:
            codes, own_scales = quantise(piece, bits)
            scales.append(own_scales)
            return codes

        codes = map(codes_of, self._weights.pieces(name))
        self.write(f"{name}.codes", (outputs, blocks, BLOCK * bits // 8), codes, ir.DataType.UINT8)
        self.write(f"{name}.scales", (outputs, blocks), scales, ir.DataType.BFLOAT16)

    def _type_of(self, name: str) -> ir.DataType:
        """In an fp32 bundle, a matrix that the checkpoint has in 16 bits stays so."""
        if self._dtype != ir.DataType.FLOAT or len(self._weights.shapes[name]) != 2:
            return self._dtype
        return _HALF_TYPES.get(self._weights.dtype(name), self._dtype)


def quantise(rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes [rows, blocks, bytes] and scales [rows, blocks], as `MatMulNBits` takes them.

    Every scale is exact in bf16, so that a runtime can hold it in 16 bits.
    """
    blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK)]).reshape(-1, BLOCK)
    parts = (blocks[at : at + _BLOCKS_AT_ONCE] for at in range(0, len(blocks), _BLOCKS_AT_ONCE))
    # With a block in each column, NumPy reduces over it in vectors.
    columns = (np.ascontiguousarray(part.T) for part in parts)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        fitted = list(pool.map(partial(_fit, bits=bits), columns))
    codes = np.concatenate([(each + 2 ** (bits - 1)).astype(np.uint8).T for each, _ in fitted])
    scales = np.concatenate([each for _, each in fitted])
    if bits == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return codes.reshape(len(rows), -1, codes.shape[1]), scales.reshape(len(rows), -1)


def _fit(x: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """A scale's sign gives the largest weight a negative code, since those reach further."""
    extremes, limit = _extremes(x), 2 ** (bits - 1)
    least_error, best = np.full_like(extremes, np.inf), extremes
    for code in _EXTREME_CODES[bits]:
        scales = _usable(extremes / np.float32(code))
        codes = np.clip(np.rint(x / scales), -limit, limit - 1)
        if bits == 4:  # the least-squares scale for these codes
            scales = _usable(_dot(x, codes) / np.maximum(_dot(codes, codes), 1))
        errors = codes * scales - x
        error = _dot(errors, errors)
        best, least_error = (
            np.where(error < least_error, scales, best),
            np.minimum(error, least_error),
        )
    return np.clip(np.rint(x / best), -limit, limit - 1), best


def _dot(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", one, other)


def _extremes(x: np.ndarray) -> np.ndarray:
    """Each block's value of the largest magnitude."""
    low, high = x.min(0), x.max(0)
    return np.where(-low > high, low, high)


def _usable(scales: np.ndarray) -> np.ndarray:
    scales = np.where(np.abs(scales) < 1e-20, np.float32(1e-20), scales)
    return scales.astype(ml_dtypes.bfloat16).astype(np.float32)
