"""The graph's attention over a paged KV cache, in tiles that the host lays out for each batch.

A tile is a run of one sequence's positions, with that sequence's block table. The tiles of a group
have one shape and go through one `Attention` operator. There are several groups, so that a short
or narrow sequence is not padded to the shape of a long or wide one.
"""

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from remask_export.architecture import Architecture
from remask_export.builder import Builder

PAGE_SIZE = 32  # slots in a page of the KV cache
TILE_GROUPS = 3
RECENT_SLOTS = 64  # a sequence's last slots, whose visibility each position gives one by one

_INT, _BOOL = ir.DataType.INT64, ir.DataType.BOOL


def cache_names(layers: int) -> list[tuple[str, str]]:
    """Each cache input, and the output that must be bound to the same memory."""
    names = [f"{kind}.{layer}" for layer in range(layers) for kind in ("keys", "values")]
    return [(name, f"{name}.updated") for name in names]


class _Group(NamedTuple):
    queries: ir.Value  # [tiles, width]: indices into the batch
    key_slots: ir.Value  # [tiles, keys]: indices into the pool
    masks: dict[int, ir.Value]  # [tiles, 1, width, keys] by sliding window, to add to the scores


class PagedAttention:
    def __init__(self, g: Builder, architecture: Architecture, cache_dtype: ir.DataType) -> None:
        self._cache_dtype = cache_dtype
        self._g, self._a = g, architecture
        if architecture.windows:
            self._window_ends = g.input("window_ends", _INT, ["positions"])
        self._slots = g.reshape(g.input("slots", _INT, ["positions"]), -1, 1)
        self._visible_until = g.input("visible_until", _INT, ["positions"])
        recent = g.input("visible_recent", _BOOL, ["positions", RECENT_SLOTS])
        self._lengths = g.input("lengths", _INT, ["positions"])
        self._tile_rows = g.input("tile_rows", _INT, ["positions"])
        # Finite, so that no softmax can give NaN, and with room for a score to be added.
        lowest = -3e4 if g.dtype == ir.DataType.FLOAT16 else -1e30
        self._seen, self._hidden = (g.constant(np.array(x, g.dtype.numpy())) for x in (0, lowest))
        # One more column stands for all the slots that are not recent.
        scores = g.op("Where", recent, self._seen, self._hidden)
        self._recent_scores = g.op("Pad", scores, g.ints([0, 0, 0, 1]), self._hidden)
        self._groups = [self._group(index) for index in range(TILE_GROUPS)]

    def __call__(self, layer: int, q: ir.Value, k: ir.Value, v: ir.Value) -> ir.Value:
        """Store `k` and `v`, and attend. All are [positions, heads * head size]."""
        g, a = self._g, self._a
        key_names, value_names = cache_names(a.layers)[2 * layer : 2 * layer + 2]
        kv_heads, size, _ = a.heads_of(layer)
        if spare := a.cache_width - (width := kv_heads * size):
            k, v = (g.op("Pad", each, g.ints([0, 0, 0, spare])) for each in (k, v))

        def gathered(cache: ir.Value, slots: ir.Value) -> ir.Value:
            rows = self._cast(g.op("Gather", cache, slots), g.dtype)
            return g.op("Slice", rows, g.ints([0]), g.ints([width]), g.ints([2])) if spare else rows

        keys, values = self._store(k, *key_names), self._store(v, *value_names)
        scale: dict[str, Any] = {} if a.attention_scale is None else {"scale": a.attention_scale}
        outputs = []
        for group in self._groups:
            attended = g.op(
                "Attention",
                g.op("Gather", q, group.queries),
                gathered(keys, group.key_slots),
                gathered(values, group.key_slots),
                group.masks[a.window_of(layer)],
                q_num_heads=a.heads,
                kv_num_heads=kv_heads,
                **scale,
            )
            outputs.append(g.reshape(attended, -1, a.heads * size))
        return g.op("Gather", g.op("Concat", *outputs, axis=0), self._tile_rows)

    def _store(self, new: ir.Value, name: str, updated_name: str) -> ir.Value:
        g = self._g
        shape: list[int | str] = ["pool_slots", self._a.cache_width]
        dtype = self._cache_dtype
        updated = g.op(
            "ScatterND", g.input(name, dtype, shape), self._slots, self._cast(new, dtype)
        )
        g.output(updated, updated_name, dtype, shape)
        return updated

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """To or from the cache's type, if that is not the activations'."""
        return value if self._cache_dtype == self._g.dtype else self._g.op("Cast", value, to=dtype)

    def _group(self, index: int) -> _Group:
        g = self._g
        queries = g.input(f"tile_queries.{index}", _INT, [f"tiles_{index}", f"width_{index}"])
        pages = g.input(f"tile_pages.{index}", _INT, [f"tiles_{index}", f"pages_{index}"])
        starts = g.op("Mul", g.reshape(pages, 0, 0, 1), g.ints(PAGE_SIZE))
        slots = g.reshape(g.op("Add", starts, g.ints(range(PAGE_SIZE))), 0, -1)
        count = g.op("Gather", g.op("Shape", slots), g.ints(1))
        columns = g.op("Range", g.ints(0), count, g.ints(1))
        length = g.op("Gather", self._lengths, self._first_column(queries))
        # Past its sequence's end a tile takes slot 0 again. What an earlier owner left in the page
        # could be NaN, which a mask does not hide.
        is_used = g.op("Less", columns, length)
        slots = g.op("Where", is_used, slots, self._first_column(slots))
        age = g.op("Sub", g.op("Sub", length, g.ints(1)), columns)
        age = g.op("Where", is_used, g.op("Min", age, g.ints(RECENT_SLOTS)), g.ints(RECENT_SLOTS))
        return _Group(queries, slots, self._masks(queries, columns, age))

    def _masks(self, queries: ir.Value, columns: ir.Value, age: ir.Value) -> dict[int, ir.Value]:
        """`age` is [tiles, keys]: each key's column in `visible_recent`."""
        g = self._g

        def by_query(values: ir.Value) -> ir.Value:
            return g.reshape(g.op("Gather", values, queries), 0, 0, 1)

        is_before = g.op("Less", columns, by_query(self._visible_until))
        age = g.op("Expand", g.reshape(age, 0, 1, -1), g.op("Shape", is_before))
        recent = g.op("GatherElements", g.op("Gather", self._recent_scores, queries), age, axis=2)
        scores, masks = g.op("Where", is_before, self._seen, recent), {}
        for window in sorted(set(self._a.windows or [0])):
            mask = scores
            if window:
                edge = g.op("Sub", by_query(self._window_ends), g.ints(window))
                mask = g.op("Where", g.op("Greater", columns, edge), scores, self._hidden)
            masks[window] = g.op("Unsqueeze", mask, g.ints([1]))
        return masks

    def _first_column(self, matrix: ir.Value) -> ir.Value:
        return self._g.op("Gather", matrix, self._g.ints([0]), axis=1)
