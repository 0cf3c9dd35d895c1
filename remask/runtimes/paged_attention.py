"""Attention over the paged KV cache in PyTorch, on the same inputs as the ONNX graph's.

It gathers each tile's keys and values and attends under a dense mask. No shape depends on a
value, so a CUDA graph can capture it.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from remask.runtimes.network import RotaryHeads, attend
from remask_export import Architecture
from remask_export.attention import PAGE_SIZE, RECENT_SLOTS, TILE_GROUPS

# Tiles are attended to in chunks of at most this size, which bounds the temporary memory. One
# sequence's keys are never split.
_MAX_KEYS = 1 << 17
_MAX_SCORES = 1 << 23  # for each head


class _Chunk(NamedTuple):
    queries: Tensor  # [tiles, width]: indices into the batch
    key_slots: Tensor  # [tiles, keys]: indices into the pool
    hidden: dict[int, Tensor]  # [tiles, width, keys], boolean, by sliding window


class PagedAttention:
    """One batch's attention. The masks are computed once, for all layers."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Tensor],
        pool: Tensor,  # [2 * layers, slots, kv_heads, head_dim]
        inputs: Mapping[str, Tensor],
    ) -> None:
        self._a, self._pool, self._inputs = architecture, pool, inputs
        self._heads = RotaryHeads(architecture, weights, inputs["positions"])
        self._chunks = [
            chunk
            for index in range(TILE_GROUPS)
            if f"tile_queries.{index}" in inputs
            for chunk in self._split(inputs[f"tile_queries.{index}"], inputs[f"tile_pages.{index}"])
        ]

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """Store the layer's new keys and values, and return [positions, heads * head_dim]."""
        q, k, v = self._heads(layer, qkv)
        keys, values = self._pool[2 * layer : 2 * layer + 2]
        keys.index_copy_(0, self._inputs["slots"], k)
        values.index_copy_(0, self._inputs["slots"], v)
        outputs = [
            attend(
                q[chunk.queries],
                keys[chunk.key_slots].transpose(1, 2),
                values[chunk.key_slots].transpose(1, 2),
                chunk.hidden[self._a.window_of(layer)],
            ).flatten(0, 1)
            for chunk in self._chunks
        ]
        return (torch.cat(outputs) if outputs[1:] else outputs[0])[self._inputs["tile_rows"]]

    def _split(self, queries: Tensor, pages: Tensor) -> Iterator[_Chunk]:
        """A chunk is several whole tiles or a part of one, so the queries keep their order."""
        keys = pages.shape[1] * PAGE_SIZE
        width = max(_MAX_SCORES // keys, 1)
        tiles = max(min(_MAX_KEYS // keys, width // queries.shape[1]), 1)
        for some, tables in zip(queries.split(tiles), pages.split(tiles), strict=True):
            for part in some.split(width, 1):
                yield self._chunk(part, tables)

    def _chunk(self, queries: Tensor, pages: Tensor) -> _Chunk:
        inputs = self._inputs
        columns = torch.arange(pages.shape[1] * PAGE_SIZE, device=pages.device)
        slots = (pages[:, :, None] * PAGE_SIZE + columns[:PAGE_SIZE]).flatten(1)
        age = inputs["lengths"][queries[:, :1]] - 1 - columns
        # Past its sequence's end a tile takes slot 0 again. What an earlier owner left in the page
        # could be NaN, which a mask does not hide.
        slots = slots.where(age >= 0, slots[:, :1])
        bit = age.clamp(0, RECENT_SLOTS - 1)
        recent = inputs["visible_recent"][queries].gather(
            2, bit[:, None].expand(*queries.shape, -1)
        )
        visible = recent & (age == bit)[:, None]
        hidden = ~(visible | (columns < inputs["visible_until"][queries][..., None]))
        positions = inputs["positions"][queries][..., None]
        by_window = {
            window: hidden | (columns <= positions - window) if window else hidden
            for window in set(self._a.windows or [0])
        }
        return _Chunk(queries, slots, by_window)
