"""Pads a batch to one of a few shapes, so that a CUDA graph or a TensorRT context is reused."""

from typing import NamedTuple

import numpy as np

from remask.forward import ForwardBatch
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.tiling import graph_inputs, tile, tile_uniformly
from remask_export.attention import PAGE_SIZE

DECODE_WIDTH = 64  # a sequence with more new positions than this counts as a prefill

_MIN_PAGES = 8
_MAX_PADDING = 4  # pages read for each page in use, when all sequences are padded to the longest


class PaddedBatch(NamedTuple):
    inputs: dict[str, np.ndarray]  # by the graph's names
    is_bucketed: bool  # its tiles are padded too, so later batches will have the same shapes


def max_positions(limits: RuntimeLimits) -> int:
    return max(limits.token_budget, limits.widest_pass)


def round_up(size: int) -> int:
    """To a power of two or, from 24 on, to one and a half times a power of two."""
    power = 1 << max(size - 1, 0).bit_length()
    return power * 3 // 4 if power >= 32 and size <= power * 3 // 4 else power


def pad(batch: ForwardBatch, limits: RuntimeLimits) -> PaddedBatch:
    """Padding positions write to the page after the pool's last, which the runtime must have."""
    _check(batch, limits)
    counts, pages = np.diff(batch.starts), np.maximum(-(-batch.lengths // PAGE_SIZE), _MIN_PAGES)
    is_decoding = counts.max() <= DECODE_WIDTH
    is_even = len(pages) * pages.max() <= _MAX_PADDING * pages.sum()
    is_bucketed = bool(len(counts) == 1 or (is_decoding and is_even))
    if is_bucketed:
        shape = (round_up(int(size)) for size in (len(counts), counts.max(), pages.max()))
        inputs = graph_inputs(batch, tile_uniformly(batch, *shape))
    else:
        inputs = graph_inputs(batch, tile(batch))

    positions = min(round_up(len(batch.input_ids)), max_positions(limits))
    # Most decoding positions need logits. Giving them all a row makes for fewer shapes.
    rows = max(round_up(len(batch.logit_indices)), positions if is_decoding else 1)
    for name, array in inputs.items():
        if not name.startswith(("tile_queries", "tile_pages")):
            size = min(rows, limits.token_budget) if name == "logit_indices" else positions
            fill = limits.pages * PAGE_SIZE if name == "slots" else 0
            inputs[name] = np.full((size, *array.shape[1:]), fill, array.dtype)
            inputs[name][: len(array)] = array
    return PaddedBatch(inputs, is_bucketed)


def _check(batch: ForwardBatch, limits: RuntimeLimits) -> None:
    """An index that is out of range on a GPU ends the process's use of it, so the host checks."""
    count, sequences, rows = len(batch.input_ids), len(batch.lengths), len(batch.logit_indices)
    if (
        count > max_positions(limits)
        or sequences > limits.sequences
        or rows > limits.token_budget
        or batch.lengths.max() > limits.slots
        or not 0 <= batch.block_tables.min() <= batch.block_tables.max() < limits.pages
    ):
        raise ValueError(
            f"a batch of {count} positions and {rows} rows of logits, in {sequences} sequences of "
            f"up to {batch.lengths.max()} slots and pages up to {batch.block_tables.max()}, "
            f"is outside {limits}"
        )
