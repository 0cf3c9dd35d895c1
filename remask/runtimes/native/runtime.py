"""Runs forward passes on a CPU, with one call to the C library for each."""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from remask.bundle.bundle import Bundle
from remask.bundle.precisions import INT8_CACHE_BYTES
from remask.forward import ForwardBatch
from remask.program.caches import PAGE_SIZE, SPARE_POSITIONS
from remask.program.ops import FEATURES, LOGITS, Attention, Embed
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.hardware import lazy_zeros
from remask.runtimes.host_selection import HostSampler
from remask.runtimes.native.library import address_of, ffi, load_library
from remask.runtimes.native.lower import LoweredProgram
from remask.runtimes.native.packed_weights import PackedWeights


class NativeRuntime:
    name = kernels = "native"
    is_asynchronous = runs_ahead = False

    def __init__(
        self, bundle: Bundle, limits: RuntimeLimits, threads: int, taps: Sequence[int] = ()
    ) -> None:
        program, context = bundle.program(taps), bundle.context_program()
        self.limits, self.layout, self._architecture = limits, program.layout, bundle.architecture
        library = self._library = load_library()
        # Each head is padded to whole panels.
        panel, shapes = (
            2 * library.lanes,
            [o.shape for o in program.ops if isinstance(o, Attention)],
        )
        width = max(s.kv_heads * (s.size + -s.size % panel) for s in shapes)
        dtype: type = np.float32 if bundle.recipe.precision == "fp32" else np.float16
        if limits.int8_cache:
            width, dtype = int(width * INT8_CACHE_BYTES), np.int8
        # A page is contiguous across layers, so the pages that were never used take no memory.
        shape = (limits.pages, self.layout.lanes, PAGE_SIZE * width)
        self._cache, self._states = lazy_zeros(shape, dtype, huge_pages=True), []
        if state := self.layout.state:
            state = state._replace(value_size=state.value_size + -state.value_size % panel)
            lead = limits.states, state.layers
            self._states.append(lazy_zeros((*lead, *state.matrices), np.float32, huge_pages=True))
            self._states.append(lazy_zeros((*lead, *self.layout.state.log), np.float32))
        weights = PackedWeights(bundle, library.lanes, bool(library.has_bf16_dot))
        self.lowered = LoweredProgram(program, weights, self._cache, self._states)
        self._context = LoweredProgram(context, weights, self._cache) if context else None
        self._loras = len(bundle.loras)
        self._tensors = dict(bundle.tensors())
        self.sample = HostSampler(program, self._tensors)
        self.features: np.ndarray | None = None
        pointers = (n for n, f in ffi().typeof("Batch").fields if f.type.kind == "pointer")
        *self._batch_arrays, _, _ = pointers  # the last two are optional
        self._threads = library.open_pool(threads)
        if not self._threads:
            raise MemoryError
        weakref.finalize(self, library.close_pool, self._threads).atexit = False

    def run(self, batch: ForwardBatch) -> np.ndarray:
        inputs = {x.name: batch.conditioning_or_zeros(x.width) for x in self.lowered.program.inputs}
        outputs = self._run(self.lowered, batch, inputs)
        self.features = outputs.get(FEATURES)
        return outputs[LOGITS]

    def write_context(self, batch: ForwardBatch, features: np.ndarray) -> None:
        """For a draft head, whose slots are those of its target's first group."""
        assert self._context
        self._run(self._context, batch, {FEATURES: features})

    def copy_page(self, source: int, target: int) -> None:
        self._cache[target] = self._cache[source]

    def clear_pages(self, pages: Sequence[int]) -> None:
        self._cache[list(pages)] = 0

    def _run(
        self, lowered: LoweredProgram, batch: ForwardBatch, inputs: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        self._check(batch, lowered)
        tokens, logit_rows = len(batch.input_ids), len(batch.logit_indices)
        given = [self._embed(op, batch) for op in lowered.embeds]
        for each in lowered.program.inputs:
            if (shape := inputs[each.name].shape) != (tokens, each.width):
                raise ValueError(f"{each.name} of the shape {shape} can't go with this batch")
            given.append(np.ascontiguousarray(inputs[each.name], np.float32))
        outputs = {
            name: np.empty((logit_rows if each.per_row else tokens, each.width), np.float32)
            for name, each in lowered.program.outputs.items()
        }
        buffers = [ffi().NULL, *map(address_of, [*given, *outputs.values()])]
        buffers += [ffi().NULL] * lowered.struct.temporary_buffers
        arrays = [address_of(np.ascontiguousarray(getattr(batch, n))) for n in self._batch_arrays]
        has_state = bool(self._states)
        arrays.append(
            address_of(batch.state_table(self.limits.states)) if has_state else ffi().NULL
        )
        arrays.append(address_of(batch.images.rope_shifts) if batch.images else ffi().NULL)
        _, sequences, table_width = batch.block_tables.shape
        struct = ffi().new("Batch *", [*arrays, tokens, sequences, table_width, logit_rows])
        if not self._library.run_pass(self._threads, lowered.struct, struct, buffers):
            raise MemoryError
        return outputs

    def _embed(self, op: Embed, batch: ForwardBatch) -> np.ndarray:
        x = self._tensors[op.table][batch.input_ids].astype(np.float32)
        if op.mask_row:
            x[batch.is_mask] = self._tensors[op.mask_row]
        if op.scale != 1:
            x *= op.scale
        if op.takes_images and batch.images:
            rows = batch.images.image_rows
            x[rows > 0] = batch.images.image_embeddings[rows[rows > 0]]
        return x

    def _check(self, batch: ForwardBatch, lowered: LoweredProgram) -> None:
        """The kernels check no index. Read as unsigned, a negative one is out of range too."""
        a = self._architecture
        shifted = batch.positions[:, None] + (batch.images.rope_shifts if batch.images else 0)
        bounded = (
            (batch.input_ids, a.vocab),
            (shifted, a.max_positions + SPARE_POSITIONS),
            (batch.block_tables, self.limits.pages),
            (batch.lengths[batch.sequence] - batch.visible_until, self.limits.slots + 1),
            (batch.logit_indices, len(batch.input_ids)),
        )
        if any(each.view(np.uint64).max(initial=0) >= limit for each, limit in bounded):
            raise IndexError("a token, a position or a page is out of range")
        if batch.loras.max() > self._loras and lowered is self.lowered:
            raise IndexError("a LoRA's number is out of range")
        if len(batch.block_tables) < len(self.layout.windows):
            raise IndexError("the batch lacks a block table for some group of the cache")
