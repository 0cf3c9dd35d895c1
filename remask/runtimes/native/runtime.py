"""Runs passes on our own kernels."""

import ctypes
import math
import weakref

import numpy as np

from remask.runtimes import host_sampling
from remask.runtimes.base import Batch, Extent
from remask.runtimes.native import layout
from remask.runtimes.native.library import load_library
from remask.runtimes.native.packing import Packed, zeroed
from remask_export import Bundle
from remask_export.graph import SPARE_POSITIONS


class NativeRuntime:
    name = "native"
    predict = staticmethod(host_sampling.predict)

    def __init__(self, bundle: Bundle, extent: Extent, threads: int) -> None:
        a = self._architecture = bundle.architecture
        self._library = load_library()
        lanes = ctypes.c_int32.in_dll(self._library, "lanes").value
        self.extent, self._panel = extent._replace(skips_padding=True), 2 * lanes
        slots, size = self._whole(extent.capacity), self._whole(a.head_dim)
        shape = (2 * a.layers, extent.rows, a.kv_heads, slots, size)
        self._cache = zeroed(4 * math.prod(shape)).view(np.float32).reshape(shape)
        self._packed = Packed(bundle, lanes, self._cache)
        self._pool = self._library.open_pool(threads)
        if not self._pool:
            raise MemoryError
        weakref.finalize(self, self._library.close_pool, self._pool).atexit = False

    def run(self, batch: Batch) -> np.ndarray:
        rows, width = batch.input_ids.shape
        is_real = np.arange(width) < batch.lengths[:, None]
        ids, positions = batch.input_ids[is_real], batch.positions[is_real]
        self._check(batch, ids, positions)
        logits = np.empty((len(batch.read), self._architecture.vocab), np.float32)
        arrays = [ids, positions, is_real.cumsum()[batch.read] - 1]
        arrays += [np.append(0, batch.lengths.cumsum()), batch.write_index]
        arrays += [batch.pattern, batch.is_mask[is_real], batch.gate[is_real], logits]
        arrays = list(map(np.ascontiguousarray, arrays))
        given = layout.Batch(
            *(array.ctypes.data for array in arrays), batch.first_row, rows, width, len(logits)
        )
        if self._library.run_pass(
            self._pool, ctypes.byref(self._packed.model), ctypes.byref(given)
        ):
            raise MemoryError
        return logits

    def save(self, row: int, length: int) -> np.ndarray:
        """In whole panels of keys. Slots past `length` are never seen."""
        return self._cache[:, row, :, : self._whole(length)].copy()

    def restore(self, row: int, saved: np.ndarray, length: int) -> None:
        self._cache[:, row, :, : self._whole(length)] = saved[:, :, : self._whole(length)]

    def clear(self, row: int) -> None:
        self._cache[:, row] = 0

    def _check(self, batch: Batch, ids: np.ndarray, positions: np.ndarray) -> None:
        """The kernels check no index."""
        a = self._architecture
        bounded = (
            (ids, a.vocab),
            (positions, a.max_positions + SPARE_POSITIONS),
            (batch.write_index + batch.lengths - 1, self.extent.capacity),
        )
        is_beyond = any(each.view(np.uint64).max() >= limit for each, limit in bounded)
        if is_beyond or batch.first_row + len(batch.lengths) > self.extent.rows:
            raise IndexError("a token, a position or a slot is out of range")

    def _whole(self, count: int) -> int:
        return count + -count % self._panel
