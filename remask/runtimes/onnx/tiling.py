"""From a `ForwardBatch` to the graph's inputs, with its attention divided into tiles.

Every tile of a group is padded to the group's width and to its longest context. Sequences are
grouped, and each group's width is chosen, so that this padding costs little.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from remask.forward import ForwardBatch, ImageInputs
from remask.program.caches import PAGE_SIZE
from remask.program.ops import CONDITIONING
from remask.runtimes.onnx.states import state_indices
from remask_export.onnx.attention import TILE_GROUPS

# Gathering a tile's keys and values is counted as attending to them with this many queries.
_GATHER_COST = 8
_MAX_GATHERED_SLOTS = 1 << 17
# The fields of a batch that are inputs of the graph as they are.
_BY_POSITION = (
    "input_ids",
    "positions",
    "window_ends",
    "is_mask",
    "gate",
    "loras",
    "visible_until",
)


class TileGroup(NamedTuple):
    queries: np.ndarray  # [tiles, width]: positions in the batch, padded with the tile's last
    pages: np.ndarray  # [cache groups, tiles, pages]: the block tables of each tile's sequence


class Tiling(NamedTuple):
    groups: list[TileGroup]
    rows: np.ndarray  # each position's index among the queries of all groups, end to end


def split_batch(batch: ForwardBatch) -> Iterator[tuple[ForwardBatch, slice]]:
    """Runs of sequences, and their rows of logits, whose gathered keys fit in bounded memory.

    The pool's size does not bound it, since a shared page is gathered once for each sequence.
    """
    count = len(batch.lengths)
    step = max(_MAX_GATHERED_SLOTS // int(batch.lengths.max()), 1)
    if count <= step:
        yield batch, slice(len(batch.logit_indices))
        return
    for first in range(0, count, step):
        starts, lengths = batch.starts[first : first + step + 1], batch.lengths[first:][:step]
        own = slice(starts[0], starts[-1])
        rows = slice(*(int((batch.logit_indices < edge).sum()) for edge in (own.start, own.stop)))
        pages = -(-lengths.max() // PAGE_SIZE)
        part = replace(
            batch,
            **{name: getattr(batch, name)[own] for name in _BY_POSITION},
            visible_bits=batch.visible_bits[own],
            slots=batch.slots[:, own],
            sequence=batch.sequence[own] - first,
            starts=starts - own.start,
            lengths=lengths,
            block_tables=batch.block_tables[:, first : first + step, :pages],
            logit_indices=batch.logit_indices[rows] - own.start,
            conditioning=None if batch.conditioning is None else batch.conditioning[own],
            state_updates=batch.state_updates[first : first + step],
            images=batch.images and batch.images.part(own),
        )
        yield part, rows


def graph_inputs(
    batch: ForwardBatch, declared: Mapping[str, Sequence[Any]], states: int
) -> dict[str, np.ndarray]:
    """Those of the `declared` inputs, which come with their shapes, that a batch gives."""
    words = batch.visible_bits.astype("<i8").view(np.uint8).reshape(-1, 8)
    inputs = {name: getattr(batch, name) for name in (*_BY_POSITION, "slots", "logit_indices")} | {
        "visible_recent": np.unpackbits(words, axis=1, bitorder="little").view(bool),
        "lengths": batch.lengths[batch.sequence],
        "places": np.arange(len(batch.sequence)) - batch.starts[batch.sequence],
    }
    if "tile_rows" in declared:
        groups, inputs["tile_rows"] = tile(batch)
        # `Attention` takes no empty input, so a spare group gets one query whose result is unused.
        queries, pages = groups[0]
        groups += [TileGroup(queries[:1, :1], pages[:, :1, :1])] * TILE_GROUPS
        for index, group in enumerate(groups[:TILE_GROUPS]):
            inputs[f"tile_queries.{index}"], inputs[f"tile_pages.{index}"] = group
    if shape := declared.get("conv_slots"):
        earlier = np.maximum(batch.positions[:, None] + np.arange(1 - shape[-1], 1), 0)
        pages = batch.block_tables[:, batch.sequence[:, None], earlier // PAGE_SIZE]
        inputs["conv_slots"] = pages * PAGE_SIZE + earlier % PAGE_SIZE
    if shape := declared.get("folded_rows"):
        inputs |= state_indices(batch, shape[-1], states)
    if shape := declared.get(CONDITIONING):
        inputs[CONDITIONING] = batch.conditioning_or_zeros(shape[-1])
    if shape := declared.get("image_embeddings"):
        inputs |= (batch.images or ImageInputs.of_text(len(batch.input_ids), shape[-1]))._asdict()
    return {name: np.ascontiguousarray(inputs[name]) for name in declared.keys() & inputs.keys()}


def tile(batch: ForwardBatch) -> Tiling:
    """Up to `TILE_GROUPS` groups, with little padding."""
    counts, pages = np.diff(batch.starts), -(-batch.lengths // PAGE_SIZE)
    if len(counts) == 1:
        rows = np.arange(counts[0])
        return Tiling([TileGroup(rows[None], batch.block_tables)], rows)
    groups, first_rows, row = [], np.empty_like(counts), 0
    for members in _partition(counts, pages):
        widths, costs = _costs(counts[members], pages[members])
        width = widths[costs[:, -1].argmin()]
        tiles = -(-counts[members] // width)
        first_tiles = tiles.cumsum() - tiles
        owners = members.repeat(tiles)
        starts = batch.starts[owners] + (np.arange(len(owners)) - first_tiles.repeat(tiles)) * width
        queries = np.minimum(starts[:, None] + np.arange(width), batch.starts[owners + 1, None] - 1)
        groups.append(TileGroup(queries, batch.block_tables[:, owners, : pages[members].max()]))
        first_rows[members] = row + first_tiles * width
        row += queries.size
    shifts = (first_rows - batch.starts[:-1])[batch.sequence]
    return Tiling(groups, np.arange(len(shifts)) + shifts)


class _Split(NamedTuple):
    saving: int
    parts: list[np.ndarray]


def _partition(counts: np.ndarray, pages: np.ndarray) -> list[np.ndarray]:
    """Groups of sequences. Each step splits the group in which that saves the most."""
    groups = [np.arange(len(counts))]
    while len(groups) < TILE_GROUPS:
        splits = [_best_split(members, counts, pages) for members in groups]
        best = max(range(len(groups)), key=lambda index: splits[index].saving)
        if not splits[best].saving:
            break
        groups[best : best + 1] = splits[best].parts
    return groups


def _best_split(members: np.ndarray, counts: np.ndarray, pages: np.ndarray) -> _Split:
    """Into the narrower sequences and the wider, or the shorter and the longer."""
    best = _Split(0, [members])
    for key in (counts, pages) if len(members) > 1 else ():
        order = members[key[members].argsort(kind="stable")]
        heads, tails = (_costs(counts[way], pages[way])[1].min(0) for way in (order, order[::-1]))
        savings = heads[-1] - heads[:-1] - tails[-2::-1]
        if savings[cut := savings.argmax()] > best.saving:
            best = _Split(savings[cut], [order[: cut + 1], order[cut + 1 :]])
    return best


def _costs(counts: np.ndarray, pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Widths to choose from, and the cost at each of a group of the first 1, 2, ... sequences."""
    widths = np.unique(counts)[:, None]
    tiles = (-(-counts // widths)).cumsum(1)
    return widths[:, 0], tiles * (widths + _GATHER_COST) * np.maximum.accumulate(pages)
