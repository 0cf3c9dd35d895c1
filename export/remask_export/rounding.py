"""Rounds a matrix's rows to 8 or 4 bits, and rotates them first so that less is lost."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from remask.bundle.precisions import BLOCK, hadamard

# A block's largest weight gets each of these codes in turn, and the best fit is kept.
_EXTREME_CODES = {8: (-128.0, -127.0, -126.0), 4: (-8.0, -7.3, -8.6)}
_VALUES_AT_ONCE = 1 << 17  # so that the search stays in the processor's cache
_MOST_THREADS = 8
_LARGEST_STEP = 15
_LEAST_SHARE = 0.05  # of the median input's square, for inputs that a calibration seldom saw


def input_scales(inputs: int, squares: tuple[np.ndarray, np.ndarray] | None = None) -> np.ndarray:
    """What a rotated matrix multiplies its inputs by. The signs keep a mean from piling up.

    `squares` has the mean square of each input, and of each input's weights. A product's rounding
    error is least if the two are made equal.
    """
    signs = 1 - 2 * (np.arange(inputs) ** 2 % 8191 & 1)
    if not squares:
        return signs.astype(np.float32)
    of_inputs, of_weights = (x + _LEAST_SHARE * np.median(x) + 1e-20 for x in squares)
    balance = (of_weights / of_inputs) ** 0.25
    return (signs * balance / np.median(balance)).astype(np.float32)


def rotated(rows: np.ndarray, scales: np.ndarray, run: int) -> np.ndarray:
    """The weights that give the same products on inputs that are scaled and rotated.

    The sums are in fp64, so that the codes don't depend on the order in which a machine adds.
    """
    runs = (rows / (run * scales)).reshape(-1, run).astype(np.float64)
    return (runs @ hadamard(run)).astype(np.float32).reshape(rows.shape)


def quantise(
    rows: np.ndarray, bits: int, scale_type: DTypeLike = ml_dtypes.bfloat16, run: int = BLOCK
) -> tuple[np.ndarray, np.ndarray]:
    """Codes [rows, blocks, bytes] and a scale for each `run` of a row, as `MatMulNBits` has.

    Every scale is exact in `scale_type`, so that a runtime can hold it in 16 bits.
    """
    blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % run)]).reshape(-1, run)
    step = _VALUES_AT_ONCE // run
    parts = (blocks[at : at + step] for at in range(0, len(blocks), step))
    # With a block in each column, NumPy reduces over it in vectors.
    columns = (np.ascontiguousarray(part.T) for part in parts)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        fitted = list(pool.map(partial(_fit, bits=bits, scale_type=scale_type), columns))
    codes = np.concatenate([(each + 2 ** (bits - 1)).astype(np.uint8).T for each, _ in fitted])
    scales = np.concatenate([each for _, each in fitted])
    codes = in_bytes(codes, bits)
    return codes.reshape(len(rows), -1, BLOCK * bits // 8), scales.reshape(len(rows), -1)


def quantise_in_steps(rows: np.ndarray, run: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """4-bit codes, a scale for each run, and each block's step: its own scale over that of its run.

    A code times a step fits a byte, so a kernel can sum a whole run in integers.
    """
    wanted = quantise(rows, 4)[1].reshape(len(rows), -1, run // BLOCK)
    scales = _usable(np.abs(wanted).max(2, keepdims=True) / _LARGEST_STEP, ml_dtypes.bfloat16)
    steps = np.copysign(np.clip(np.rint(np.abs(wanted) / scales), 1, _LARGEST_STEP), wanted)
    codes = rows.reshape(-1, BLOCK) / (steps * scales).reshape(-1, 1)
    codes = in_bytes((np.clip(np.rint(codes), -8, 7) + 8).astype(np.uint8), 4)
    shape = len(rows), -1
    return codes.reshape(*shape, BLOCK // 2), scales[..., 0], steps.astype(np.int8).reshape(shape)


def in_bytes(codes: np.ndarray, bits: int) -> np.ndarray:
    return codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes


def _fit(x: np.ndarray, bits: int, scale_type: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """A scale's sign gives the largest weight a negative code, since those reach further."""
    extremes, limit = _extremes(x), 2 ** (bits - 1)
    least_error, best = np.full_like(extremes, np.inf), extremes
    for code in _EXTREME_CODES[bits][: 1 if len(x) > BLOCK else None]:  # a long run gains nothing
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
