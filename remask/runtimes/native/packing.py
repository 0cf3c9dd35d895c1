"""Lays a matrix out in panels, as the kernels in products.h and quantised.h read it."""

from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from remask.bundle.precisions import BLOCK, Packed

# As in ops.h.
FP32, BF16, FP16, INT8, INT4, BF16_PAIRS, FP8_CODES, NIBBLE_CODES, MXFP4_CODES = range(9)
INT8_RUNS, INT4_RUNS = 9, 10

_RANKS_AT_ONCE = 8  # as in low_rank.h
_PANELS_AT_ONCE = 64  # so that packing needs little memory of its own


class Packing(NamedTuple):
    """A matrix's panels, a few at a time, as arrays of [panels, ...]."""

    kind: int
    pieces: Iterator[np.ndarray]
    fp16_scales: bool = False


def pack_floats(matrix: np.ndarray, lanes: int, in_pairs: bool = False) -> Packing:
    """Packs without loss. `in_pairs` is the layout for the processor's bf16 dot products."""
    if matrix.dtype == np.float16:
        return Packing(FP16, (p.transpose(0, 2, 1) for p in _panels(matrix, lanes)))
    if matrix.dtype != ml_dtypes.bfloat16 and not is_exact_in_bf16(matrix):
        return Packing(FP32, (p.transpose(0, 2, 1) for p in _panels(matrix, lanes)))
    panels = (each.astype(ml_dtypes.bfloat16).view(np.uint16) for each in _panels(matrix, lanes))
    if not in_pairs:
        return Packing(BF16, map(_two_outputs_a_word, panels))
    padding = (0, 0), (0, 0), (0, -matrix.shape[1] % BLOCK)
    pairs = (np.pad(each, padding).view(np.uint32).transpose(0, 2, 1) for each in panels)
    return Packing(BF16_PAIRS, pairs)


def pack_integers(
    codes: np.ndarray, scales: np.ndarray, lanes: int, steps: np.ndarray | None = None
) -> Packing:
    """`codes` is [outputs, blocks, bytes], as ONNX Runtime's `MatMulNBits` takes it.

    A GGUF's fp16 scales stay so. Others are rounded to bf16, as the exporter writes them. Format 1
    has fp32 scales, whose rounding error is far below that of the codes.
    """
    is_int4, is_fp16 = codes.shape[2] < BLOCK, scales.dtype == np.float16
    kind = INT4 if is_int4 else INT8
    if scales.shape[1] < codes.shape[1]:  # a scale for each rotated run
        kind, codes = INT4_RUNS if is_int4 else INT8_RUNS, codes.reshape(*scales.shape, -1)

    def pack(some: np.ndarray, their_scales: np.ndarray, *their_steps: np.ndarray) -> np.ndarray:
        if is_int4:  # a word has eight inputs in order, and gets the last four as high nibbles
            nibbles = np.stack([some & 15, some >> 4], -1).reshape(*some.shape[:3], -1, 2, 4)
            some = (nibbles[..., 0, :] | nibbles[..., 1, :] << 4).reshape(some.shape)
        words = np.ascontiguousarray(some).view(np.uint32).transpose(0, 2, 3, 1)
        if is_fp16:
            factors = their_scales.transpose(0, 2, 1).copy().view(np.uint32)
        else:
            factors = _two_outputs_a_word(their_scales.astype(ml_dtypes.bfloat16).view(np.uint16))
        parts = factors, *(each.transpose(0, 2, 1) for each in their_steps), words
        return np.concatenate([each.reshape(*factors.shape[:2], -1) for each in parts], 2)

    arrays = [codes, scales]
    if steps is not None:  # a word for each run
        steps = steps.reshape(*scales.shape, -1)
        steps = np.pad(steps, [(0, 0), (0, 0), (0, 4 - steps.shape[2])])
        arrays.append(steps.view(np.uint32)[..., 0])
    pieces = map(pack, *(_panels(each, lanes) for each in arrays))
    return Packing(kind, pieces, is_fp16)


def pack_codes(matrix: Packed, lanes: int) -> Packing:
    """A quantised checkpoint's own codes, as checkpoint_formats.h reads them."""
    tables = [each for each in (matrix.scales, matrix.zeros) if each is not None]
    kind = MXFP4_CODES if matrix.is_mxfp4 else FP8_CODES if matrix.zeros is None else NIBBLE_CODES

    def pack(codes: np.ndarray, *own_tables: np.ndarray) -> np.ndarray:
        if kind != FP8_CODES:
            codes = codes[:, :lanes] | codes[:, lanes:] << 4
        parts = (each.transpose(0, 2, 1).copy() for each in (*own_tables, codes))
        return np.concatenate([each.view(np.uint8).reshape(len(codes), -1) for each in parts], 1)

    arrays: list[np.ndarray] = [matrix.codes.view(np.uint8)]
    arrays += tables if matrix.is_mxfp4 else [each.astype(np.float32) for each in tables]
    return Packing(kind, map(pack, *(_panels(each, lanes) for each in arrays)))


def pack_low_rank(a: np.ndarray, b: np.ndarray, lanes: int) -> tuple[list[np.ndarray], int]:
    """The fields of a `LowRank`. Its 16-bit integers have half of fp32's bytes, and change what it
    adds by about 0.005%. Merging a LoRA into weights in bf16 rounds far more than that."""
    more = -len(a) % _RANKS_AT_ONCE
    a = np.pad(a.astype(np.float32), [(0, more), (0, -a.shape[1] % lanes)])
    b = np.pad(b.astype(np.float32), [(0, -len(b) % (2 * lanes)), (0, more)])
    rank, (a, row_scales) = len(a), _in_int16(a)
    b, scales = _in_int16((b * row_scales).reshape(-1, lanes, rank).swapaxes(1, 2))
    is_used = b.reshape(len(b), -1, 4 * lanes).any(2).repeat(4, 1)
    is_kept = (is_used.cumsum(1) > 0) & (is_used[:, ::-1].cumsum(1) > 0)[:, ::-1]
    counts = is_kept.sum(1)
    bands = np.stack(
        [is_kept.argmax(1), counts, counts.cumsum() - counts, scales.view(np.int32)], 1
    )
    a = a.reshape(-1, _RANKS_AT_ONCE, a.shape[1] // lanes, lanes).swapaxes(1, 2)
    return [a, b[is_kept], bands.astype(np.int32)], rank


def _in_int16(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With a scale for each entry of the first axis."""
    peaks = np.abs(values).max(tuple(range(1, values.ndim)), keepdims=True)
    scales = peaks / np.float32(np.iinfo(np.int16).max)
    return np.rint(values / np.maximum(scales, np.float32(1e-36))).astype(np.int16), scales.ravel()


def interleave(array: np.ndarray, lanes: int) -> np.ndarray:
    """From all gates and then all ups, to `lanes` gates, then their ups, and so on."""
    halves = [_in_groups(half, lanes) for half in np.split(array, 2)]
    return np.stack(halves, 1).reshape(-1, *array.shape[1:])


def is_exact_in_bf16(values: np.ndarray) -> bool:
    return not np.bitwise_or.reduce(values.view(np.uint32), None) & 0xFFFF


def _panels(array: np.ndarray, lanes: int) -> Iterator[np.ndarray]:
    step = _PANELS_AT_ONCE * 2 * lanes
    return (_in_groups(array[at : at + step], 2 * lanes) for at in range(0, len(array), step))


def _two_outputs_a_word(panels: np.ndarray) -> np.ndarray:
    """From [panels, outputs, n] of 16 bits, to [panels, n, lanes] of outputs i and i + lanes."""
    low, high = np.split(panels.astype(np.uint32), 2, axis=1)
    return (low | high << 16).transpose(0, 2, 1)


def _in_groups(array: np.ndarray, size: int) -> np.ndarray:
    """[groups, size, ...], with zeros to fill the last."""
    if missing := -len(array) % size:
        array = np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)])
    return array.reshape(-1, size, *array.shape[1:])
