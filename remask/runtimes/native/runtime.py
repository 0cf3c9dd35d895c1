"""Runs forward passes on our own CPU kernels."""

import ctypes
import math
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from remask.bundle.bundle import Bundle
from remask.forward import ForwardBatch
from remask.program.caches import PAGE_SIZE, SPARE_POSITIONS
from remask.runtimes import host_sampling
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.host_memory import lazy_zeros
from remask.runtimes.native import layout
from remask.runtimes.native.library import load_library
from remask.runtimes.native.model import NativeModel
from remask.runtimes.native.packed_weights import PackedWeights
from remask.sampling import SamplingRequest, SamplingResult

# Between `x` and `logits`, the arrays of `layout.Batch` are those of `ForwardBatch`.
_BATCH_ARRAYS = (
    *("positions", "window_ends", "slots", "sequence", "visible_until", "visible_bits", "gate"),
    *("starts", "lengths", "block_tables", "logit_indices"),
)


class NativeRuntime:
    name = kernels = "native"
    is_asynchronous = runs_ahead = False

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, threads: int, taps: Sequence[int] = ()
    ) -> None:
        a = self._architecture = bundle.architecture
        self.limits, self._library = limits, load_library()
        lanes, has_bf16_dot = (
            ctypes.c_int32.in_dll(self._library, name).value for name in ("lanes", "has_bf16_dot")
        )
        heads = map(a.heads_of, range(a.layers))
        width = max(count * (size + -size % (2 * lanes)) for count, size, _ in heads)
        # A page is contiguous across layers, so the pages that were never used take no memory.
        shape = (limits.pages, 2 * a.layers, PAGE_SIZE * width)
        dtype = np.dtype(np.float32 if bundle.recipe.precision == "fp32" else np.float16)
        pool = lazy_zeros(dtype.itemsize * math.prod(shape), huge_pages=True)
        self._cache = pool.view(dtype).reshape(shape)
        self._weights = PackedWeights(bundle, lanes, bool(has_bf16_dot))
        self._model = NativeModel(a, self._weights, self._cache)
        self._taps, self.features = np.array(taps, np.int64), np.empty((0, 0), np.float32)
        tensors = dict(bundle.tensors())
        self._embedding = tensors["embedding.weight"]
        self._mask_embedding = tensors.get("adapter.mask_embedding")
        self._pool = self._library.open_pool(threads)
        if not self._pool:
            raise MemoryError
        weakref.finalize(self, self._library.close_pool, self._pool).atexit = False

    def run(self, batch: ForwardBatch) -> np.ndarray:
        self._check(batch)
        a, x = self._architecture, self._embedding[batch.input_ids].astype(np.float32)
        if self._mask_embedding is not None:
            x[batch.is_mask] = self._mask_embedding
        logits = np.empty((len(batch.logit_indices), self._architecture.vocab), np.float32)
        fields = {"logits": logits.ctypes.data, "logit_rows": len(logits)}
        if count := len(self._taps):
            self.features = np.empty((len(x), count * x.shape[1]), np.float32)
            fields |= {"taps": self._taps.ctypes.data, "tap_count": count}
            fields["features"] = self.features.ctypes.data
        if a.embedding_scale != 1:
            x *= a.embedding_scale
        if a.self_conditioning:
            earlier = batch.conditioning_or_zeros(a.hidden) * np.float32(a.embedding_scale)
            fields["conditioning"] = earlier.ctypes.data
        self._call(self._library.run_pass, batch, x, **fields)
        if a.logit_cap:
            np.tanh(np.divide(logits, a.logit_cap, out=logits), out=logits)
            logits *= a.logit_cap
        return logits

    def sample(
        self, logits: np.ndarray, requests: Sequence[SamplingRequest]
    ) -> list[SamplingResult]:
        return host_sampling.sample(logits, requests, self._embedding)

    def copy_page(self, source: int, target: int) -> None:
        self._cache[target] = self._cache[source]

    def clear_pages(self, pages: Sequence[int]) -> None:
        self._cache[list(pages)] = 0

    def _call(
        self,
        kernel: Callable[..., int],
        batch: ForwardBatch,
        x: np.ndarray,
        *more: object,
        **fields: int,
    ) -> None:
        """`fields` are those of `layout.Batch` that don't come from `batch`."""
        arrays = [x, *(np.ascontiguousarray(getattr(batch, n)) for n in _BATCH_ARRAYS)]
        given = layout.Batch(*(array.ctypes.data for array in arrays), **fields)
        given.sequences, given.table_width = batch.block_tables.shape[1:]
        if kernel(self._pool, ctypes.byref(self._model.struct), ctypes.byref(given), *more):
            raise MemoryError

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
