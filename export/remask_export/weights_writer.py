"""Streams a checkpoint's weights to a bundle's file, in the bundle's precision."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import BinaryIO

import ml_dtypes
import numpy as np
import onnx_ir as ir

from remask.bundle.bundle import StoredTensor
from remask.bundle.precisions import (
    BLOCK,
    FP8_MAX,
    PRECISIONS,
    SMALLEST_FP8_SCALE,
    keeps_packed,
    run_length,
)
from remask.program.ops import Program
from remask_export.checkpoint.weights import Weights, codes_for
from remask_export.rounding import in_bytes, input_scales, quantise, quantise_in_steps, rotated

_ALIGNMENT = 64
_ROPE_ROWS = 8192  # at once
_HALF_TYPES = {"BF16": ir.DataType.BFLOAT16, "F16": ir.DataType.FLOAT16}


class WeightsWriter:
    def __init__(
        self,
        file: BinaryIO,
        weights: Weights,
        precision: str,
        in_bf16: Container[str] = (),
        input_squares: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`in_bf16` names the matrices that an FP8 bundle does not quantise. `input_squares` has
        the mean square of each input of the matrices that were calibrated."""
        self._input_squares = input_squares or {}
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
            # In 4 bits a rotation pays only with a calibration. A GGUF's codes are kept.
            pays = PRECISIONS[self._precision].bits_of(name) > 4 or name in self._input_squares
            can_rotate = run_length(self._weights.shapes[name][1]) and not self._weights.is_gguf
            (self._write_rotated if pays and can_rotate else self._write_integers)(name)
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

    def _write_rotated(self, name: str) -> None:
        (outputs, inputs), scales, squares = self._weights.shapes[name], list[np.ndarray](), None
        bits = PRECISIONS[self._precision].bits_of(name)
        if name in self._input_squares:
            pieces = self._weights.pieces(name)  # in fp64, their layout changes no code
            columns = np.sum([np.square(rows).sum(0, np.float64) for rows in pieces], 0)
            squares = self._input_squares[name], columns
        factors, run = input_scales(inputs, squares), run_length(inputs, bits)
        steps: list[np.ndarray] = []

        def codes_of(piece: np.ndarray) -> np.ndarray:
            rows = rotated(piece, factors, run)
            codes, *own = quantise(rows, 8, run=run) if bits == 8 else quantise_in_steps(rows, run)
            scales.append(own[0])
            steps.extend(own[1:])
            return codes

        shape = outputs, inputs // BLOCK, BLOCK * bits // 8
        codes = map(codes_of, self._weights.pieces(name))
        self.write(f"{name}.codes", shape, codes, ir.DataType.UINT8)
        self.write(f"{name}.scales", (outputs, inputs // run), scales, ir.DataType.BFLOAT16)
        self.write(f"{name}.input_scales", (inputs,), [factors])
        if steps:
            self.write(f"{name}.steps", shape[:2], steps, ir.DataType.INT8)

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
                codes[is_kept] = in_bytes(kept, bits).reshape(-1, *codes.shape[1:])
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
