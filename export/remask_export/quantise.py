"""Rounds weights to int8 or int4, in blocks of inputs that share a scale.

Every scale is exact in bf16, so that a runtime can hold it in 16 bits.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np

from remask.bundle.precisions import BLOCK

# A block's largest weight gets each of these codes in turn, and the best fit is kept.
_EXTREME_CODES = {8: (-128.0, -127.0, -126.0), 4: (-8.0, -7.3, -8.6)}
_BLOCKS_AT_ONCE = 1 << 12  # so that the search stays in the processor's cache
_MOST_THREADS = 8


def quantise(rows: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Codes [rows, blocks, bytes] and scales [rows, blocks], as `MatMulNBits` takes them."""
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
