"""Streams a checkpoint's weights to a bundle's file, in the bundle's precision."""

import os
from collections.abc import Container, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import BinaryIO

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from remask.bundle.bundle import StoredTensor
from remask.bundle.precisions import BLOCK, FP8_MAX, PRECISIONS, SMALLEST_FP8_SCALE, keeps_packed
from remask.program.ops import Program
from remask_export.checkpoint.weights import Weights, codes_for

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
        """A GGUF's blocks keep their codes and fp16 scales where they fit, and Q4_0 its size."""
        (outputs, inputs), scales = self._weights.shapes[name], list[np.ndarray]()
        bits = min(PRECISIONS[self._precision].bits_of(name), self._weights.exact_bits(name) or 8)
        blocks, given = -(-inputs // BLOCK), self._weights.own_scales(name, bits)
        scale_type = ir.DataType.FLOAT16 if self._weights.is_gguf else ir.DataType.BFLOAT16

        def codes_of(piece: np.ndarray) -> np.ndarray:
            own_scales = given[sum(map(len, scales)) :][: len(piece)].astype(np.float32)
            codes = np.empty((len(piece), blocks, BLOCK * bits // 8), np.uint8)
            if (is_new := np.isnan(own_scales[:, 0])).any():
                codes[is_new], own_scales[is_new] = quantise(
                    piece[is_new], bits, scale_type.numpy()
                )
            if (is_kept := ~is_new).any():
                kept = codes_for(piece[is_kept], own_scales[is_kept], bits)
                codes[is_kept] = _in_bytes(kept, bits).reshape(-1, *codes.shape[1:])
            scales.append(own_scales)
            return codes

        codes = map(codes_of, self._weights.pieces(name))
        self.write(f"{name}.codes", (outputs, blocks, BLOCK * bits // 8), codes, ir.DataType.UINT8)
        self.write(f"{name}.scales", (outputs, blocks), scales, scale_type)

    def _type_of(self, name: str) -> ir.DataType:
        """In an fp32 bundle, a matrix that the checkpoint has in 16 bits stays so."""
        if self._dtype != ir.DataType.FLOAT or len(self._weights.shapes[name]) != 2:
            return self._dtype
        return _HALF_TYPES.get(self._weights.dtype(name), self._dtype)


def quantise(
    rows: np.ndarray, bits: int, scale_type: DTypeLike = ml_dtypes.bfloat16
) -> tuple[np.ndarray, np.ndarray]:
    """Codes [rows, blocks, bytes] and scales [rows, blocks], as `MatMulNBits` takes them.

    Every scale is exact in `scale_type`, so that a runtime can hold it in 16 bits.
    """
    blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % BLOCK)]).reshape(-1, BLOCK)
    parts = (blocks[at : at + _BLOCKS_AT_ONCE] for at in range(0, len(blocks), _BLOCKS_AT_ONCE))
    # With a block in each column, NumPy reduces over it in vectors.
    columns = (np.ascontiguousarray(part.T) for part in parts)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        fitted = list(pool.map(partial(_fit, bits=bits, scale_type=scale_type), columns))
    codes = np.concatenate([(each + 2 ** (bits - 1)).astype(np.uint8).T for each, _ in fitted])
    scales = np.concatenate([each for _, each in fitted])
    codes = _in_bytes(codes, bits)
    return codes.reshape(len(rows), -1, codes.shape[1]), scales.reshape(len(rows), -1)


def _in_bytes(codes: np.ndarray, bits: int) -> np.ndarray:
    return codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes


def _fit(x: np.ndarray, bits: int, scale_type: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """A scale's sign gives the largest weight a negative code, since those reach further."""
    extremes, limit = _extremes(x), 2 ** (bits - 1)
    least_error, best = np.full_like(extremes, np.inf), extremes
    for code in _EXTREME_CODES[bits]:
        scales = _usable(extremes / np.float32(code), scale_type)
        codes = np.clip(np.rint(x / scales), -limit, limit - 1)
        if bits == 4:  # the least-squares scale for these codes
            scales = _usable(_dot(x, codes) / np.maximum(_dot(codes, codes), 1), scale_type)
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


def _usable(scales: np.ndarray, scale_type: DTypeLike) -> np.ndarray:
    least = np.float32(2**-24 if scale_type == np.float16 else 1e-20)
    return np.where(np.abs(scales) < least, least, scales).astype(scale_type).astype(np.float32)
