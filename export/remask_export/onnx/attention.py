"""The graph's reads and writes of the paged cache. The host divides attention into tiles.

A tile is a run of one sequence's positions, with that sequence's block table. The tiles of a group
have one shape and go through one `Attention` operator. There are several groups, so that a short
or narrow sequence is not padded to the shape of a long or wide one.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from remask.program.caches import PAGE_SIZE, Cache, CacheLayout
from remask.program.ops import Attention, AttentionShape, Conv
from remask_export.onnx.builder import Builder

TILE_GROUPS = 3
RECENT_SLOTS = 64  # a sequence's last slots, whose visibility each position gives one by one

_INT, _BOOL = ir.DataType.INT64, ir.DataType.BOOL


def cache_inputs(layout: CacheLayout) -> dict[str, int]:
    """Each input's lane of the pool. The output `NAME.updated` must be bound to the same memory."""
    return {
        f"cache.{cache.layer}.{part}": lane
        for cache, place in layout.places.items()
        for part, lane in enumerate(place.lanes)
    }


class _Tiles(NamedTuple):
    queries: ir.Value  # [tiles, width]: indices into the batch
    key_slots: list[ir.Value]  # for each block table, [tiles, keys]: indices into the pool
    columns: ir.Value  # [keys]: each key's slot in its sequence
    # These are [tiles, width, keys]:
    is_before: ir.Value  # `visible_until`
    recent: ir.Value  # to add to the scores: 0 where `visible_recent` lets a position see
    masks: dict[tuple[int, bool, bool], ir.Value]  # all that is added, for each kind of layer


class PagedCache:
    """An input that goes by block table has a leading axis for the layout's groups."""

    def __init__(self, g: Builder, layout: CacheLayout, dtype: ir.DataType) -> None:
        self._g, self._layout, self._dtype = g, layout, dtype
        self._tables = len(layout.windows)
        self._lanes: dict[tuple[Cache, int], ir.Value] = {}  # once they are written

    def attend(self, op: Attention, q: ir.Value) -> ir.Value:
        keys, values = (self._lane(op.cache, part) for part in range(2))
        g, shape, table = self._g, op.shape, self._layout.places[op.cache].group
        outputs = []
        for tiles in self._tiles:
            queries, slots = g.op("Gather", q, tiles.queries), tiles.key_slots[table]
            context = [self._read([lane], slots, op.cache.width) for lane in (keys, values)]
            mask = self._mask(tiles, shape)
            if op.sinks:  # a first key and value of zeros, whose score comes from the mask alone
                context = [g.op("Pad", each, g.ints([0, 1, 0, 0, 0, 0])) for each in context]
                mask = self._with_sinks(mask, tiles, op.sinks)
            attended = g.op(
                "Attention",
                queries,
                *context,
                mask,
                q_num_heads=shape.heads,
                kv_num_heads=shape.kv_heads,
                scale=float(shape.scale),
            )
            outputs.append(g.reshape(attended, -1, op.out.width))
        return g.op("Gather", g.op("Concat", *outputs, axis=0), self._by_position("tile_rows"))

    def convolve(self, op: Conv, x: ir.Value) -> ir.Value:
        """`conv_slots` has the slots of each position and of those before it, the oldest first."""
        g, (_, width, _, taps), lane = self._g, op.cache, self._layout.width
        sizes = [min(width - start, lane) for start in range(0, width, lane)]
        parts = g.split(x, sizes, axis=1)
        lanes = [
            self.store(op.cache, *each)
            for each in zip(range(len(sizes)), parts, sizes, strict=True)
        ]
        every = g.input("conv_slots", _INT, [self._tables, "positions", taps])
        slots = g.op("Gather", every, g.ints(self._layout.places[op.cache].group))
        ages = g.constant(np.arange(taps - 1, -1, -1)[:, None])
        exists = g.op("GreaterOrEqual", g.reshape(self._by_position("positions"), -1, 1, 1), ages)
        history = g.op("Where", exists, self._read(lanes, slots, width), self._number(0))
        weights = g.op("Transpose", g.weight(op.taps), perm=[1, 2, 0])
        return g.op("ReduceSum", g.op("Mul", history, weights), g.ints([1]), keepdims=0)

    def store(self, cache: Cache, part: int, new: ir.Value, width: int) -> ir.Value:
        """Write `new`, which is `width` wide, to one of the cache's lanes. Returns that lane."""
        g, lane, dtype = self._g, self._lane(cache, part), self._dtype
        if spare := self._layout.width - width:
            new = g.op("Pad", new, g.ints([0, 0, 0, spare]))
        every = g.input("slots", _INT, [self._tables, "positions"])
        slots = g.reshape(g.op("Gather", every, g.ints(self._layout.places[cache].group)), -1, 1)
        g.update(lane, updated := g.op("ScatterND", lane, slots, self._cast(new, dtype)))
        self._lanes[cache, part] = updated
        return updated

    def _lane(self, cache: Cache, part: int) -> ir.Value:
        name, shape = f"cache.{cache.layer}.{part}", self._layout.width
        given = self._g.input(name, self._dtype, ["pool_slots", shape])
        return self._lanes.get((cache, part), given)

    def _read(self, lanes: list[ir.Value], slots: ir.Value, width: int) -> ir.Value:
        g = self._g
        rows, *more = (g.op("Gather", lane, slots) for lane in lanes)
        rows = self._cast(g.op("Concat", rows, *more, axis=2) if more else rows, g.dtype)
        is_whole = width == len(lanes) * self._layout.width
        return rows if is_whole else g.op("Slice", rows, g.ints([0]), g.ints([width]), g.ints([2]))

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """To or from the cache's type, if that is not the activations'."""
        return value if self._dtype == self._g.dtype else self._g.op("Cast", value, to=dtype)

    @cached_property
    def _tiles(self) -> list[_Tiles]:
        g = self._g
        recent = g.input("visible_recent", _BOOL, ["positions", RECENT_SLOTS])
        # One more column stands for all the slots that are not recent.
        scores = g.op("Where", recent, self._number(0), self._hidden)
        scores = g.op("Pad", scores, g.ints([0, 0, 0, 1]), self._hidden)
        return [self._tile_group(index, scores) for index in range(TILE_GROUPS)]

    def _tile_group(self, index: int, recent_scores: ir.Value) -> _Tiles:
        g, tiles = self._g, f"tiles_{index}"
        queries = g.input(f"tile_queries.{index}", _INT, [tiles, f"width_{index}"])
        pages = g.input(f"tile_pages.{index}", _INT, [self._tables, tiles, f"pages_{index}"])
        starts = g.op("Mul", g.reshape(pages, 0, 0, 0, 1), g.ints(PAGE_SIZE))
        slots = g.reshape(g.op("Add", starts, g.ints(range(PAGE_SIZE))), 0, 0, -1)
        count = g.op("Gather", g.op("Shape", slots), g.ints(2))
        columns = g.op("Range", g.ints(0), count, g.ints(1))
        first_queries = g.op("Gather", queries, g.ints([0]), axis=1)
        length = g.op("Gather", self._by_position("lengths"), first_queries)
        # Past its sequence's end a tile takes slot 0 again. What an earlier owner left in the page
        # could be NaN, which a mask does not hide.
        is_used = g.op("Less", columns, length)
        slots = g.op("Where", is_used, slots, g.op("Gather", slots, g.ints([0]), axis=2))
        age = g.op("Sub", g.op("Sub", length, g.ints(1)), columns)
        age = g.op("Where", is_used, g.op("Min", age, g.ints(RECENT_SLOTS)), g.ints(RECENT_SLOTS))
        by_table = [g.op("Gather", slots, g.ints(table)) for table in range(self._tables)]
        is_before = g.op("Less", columns, self._by_query("visible_until", queries))
        age = g.op("Expand", g.reshape(age, 0, 1, -1), g.op("Shape", is_before))
        recent = g.op("GatherElements", g.op("Gather", recent_scores, queries), age, axis=2)
        return _Tiles(queries, by_table, columns, is_before, recent, {})

    def _mask(self, tiles: _Tiles, shape: AttentionShape) -> ir.Value:
        if (kind := (shape.window, shape.is_causal, shape.skips_first)) in tiles.masks:
            return tiles.masks[kind]
        g, is_seen, bounds = self._g, tiles.is_before, []
        ends = self._by_query("window_ends", tiles.queries) if any(kind) else is_seen
        if shape.is_causal:
            is_seen = g.op("And", is_seen, g.op("LessOrEqual", tiles.columns, ends))
        mask = g.op("Where", is_seen, self._number(0), tiles.recent)
        if shape.window:
            bounds.append(("Greater", g.op("Sub", ends, g.ints(shape.window))))
        if shape.skips_first:
            bounds.append(("GreaterOrEqual", g.op("Min", ends, g.ints(1))))
        for comparison, bound in bounds:
            mask = g.op("Where", g.op(comparison, tiles.columns, bound), mask, self._hidden)
        tiles.masks[kind] = g.op("Unsqueeze", mask, g.ints([1]))
        return tiles.masks[kind]

    def _with_sinks(self, mask: ir.Value, tiles: _Tiles, sinks: str) -> ir.Value:
        """A mask for each head, with a first column that holds the head's sink."""
        g = self._g
        is_sink = g.op("Less", g.op("Pad", tiles.columns, g.ints([1, 0]), g.ints(-1)), g.ints(0))
        scores = g.reshape(g.op("Cast", g.weight(sinks), to=g.dtype), -1, 1, 1)
        return g.op("Where", is_sink, scores, g.op("Pad", mask, g.ints([0, 0, 0, 1, 0, 0, 0, 0])))

    def _by_query(self, name: str, queries: ir.Value) -> ir.Value:
        return self._g.reshape(self._g.op("Gather", self._by_position(name), queries), 0, 0, 1)

    @property
    def _hidden(self) -> ir.Value:
        """Finite, so that no softmax can give NaN, and with room for a score to be added."""
        return self._number(-3e4 if self._g.dtype == ir.DataType.FLOAT16 else -1e30)

    def _number(self, value: float) -> ir.Value:
        return self._g.constant(np.array(value, self._g.dtype.numpy()))

    def _by_position(self, name: str) -> ir.Value:
        return self._g.input(name, _INT, ["positions"])
