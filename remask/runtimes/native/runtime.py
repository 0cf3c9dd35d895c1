"""Runs forward passes on our own CPU kernels."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from dataclasses import fields

import numpy as np

from remask.forward import ForwardBatch
from remask.runtimes import host_sampling
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.native import layout
from remask.runtimes.native.library import load_library
from remask.runtimes.native.packing import Packed, zeroed
from remask_export import Bundle
from remask_export.graph import PAGE_SIZE, SPARE_POSITIONS

_ARRAYS = [field.name for field in fields(ForwardBatch)]


class NativeRuntime:
    name = "native"
    is_asynchronous = False
    sample = staticmethod(host_sampling.sample)

    def __init__(self, bundle: Bundle, limits: RuntimeLimits, threads: int) -> None:
        a = self._architecture = bundle.architecture
        self.limits, self._library = limits, load_library()
        lanes = ctypes.c_int32.in_dll(self._library, "lanes").value
        head_size = a.head_dim + -a.head_dim % (2 * lanes)
        # A page is contiguous across layers, so the pages that were never used take no memory.
        shape = (limits.pages, 2 * a.layers, a.kv_heads, PAGE_SIZE, head_size)
        self._cache = zeroed(4 * math.prod(shape)).view(np.float32).reshape(shape)
        self._packed = Packed(bundle, lanes, self._cache)
        self._pool = self._library.open_pool(threads)
        if not self._pool:
            raise MemoryError
        weakref.finalize(self, self._library.close_pool, self._pool).atexit = False

    def run(self, batch: ForwardBatch) -> np.ndarray:
        self._check(batch)
        logits = np.empty((len(batch.logit_indices), self._architecture.vocab), np.float32)
        arrays = [*(np.ascontiguousarray(getattr(batch, name)) for name in _ARRAYS), logits]
        pointers = (array.ctypes.data for array in arrays)
        given = layout.Batch(*pointers, *batch.block_tables.shape, len(logits))
        if self._library.run_pass(
            self._pool, ctypes.byref(self._packed.model), ctypes.byref(given)
        ):
            raise MemoryError
        return logits

    def copy_page(self, source: int, target: int) -> None:
        self._cache[target] = self._cache[source]

    def clear_pages(self, pages: Sequence[int]) -> None:
        self._cache[list(pages)] = 0

    def _check(self, batch: ForwardBatch) -> None:
        """The kernels check no index. Read as unsigned, a negative one is out of range too."""
        a = self._architecture
        bounded = (
            (batch.input_ids, a.vocab),
            (batch.positions, a.max_positions + SPARE_POSITIONS),
            (batch.block_tables, self.limits.pages),
            (batch.lengths[batch.sequence] - batch.visible_until, self.limits.slots + 1),
            (batch.logit_indices, len(batch.input_ids)),
        )
        if any(each.view(np.uint64).max(initial=0) >= limit for each, limit in bounded):
            raise IndexError("a token, a position or a page is out of range")
