"""Gathers each sequence's keys and values, and attends under a dense mask. Nothing is split."""

import torch
from torch import Tensor
from torch.nn import functional

from remask.runtimes.kernels.arguments import PositionInputs, StepInputs
from remask_export.attention import PAGE_SIZE

_MAX_SCORES = 1 << 22  # for each head, at once


def run(
    qkv: Tensor,
    keys: Tensor,
    values: Tensor,
    inputs: StepInputs,
    window: int,
    scale: float,
    out: Tensor,
) -> None:
    at, size, first = inputs.by_position, keys.shape[2], 0
    q = qkv[:, : out.shape[1]].unflatten(1, (-1, size)).transpose(0, 1).float()
    out.zero_()
    for count in at.tables[at.slots >= 0].unique_consecutive(return_counts=True)[1].tolist():
        slots = torch.arange(int(at.lengths[first]), device=qkv.device)
        places = inputs.heap[at.tables[first] + slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
        k, v = (cache[places].float().transpose(0, 1)[None] for cache in (keys, values))
        own = torch.arange(first, first := first + count, device=qkv.device)
        for rows in own.split(max(_MAX_SCORES // len(slots), 1)):
            mixed = functional.scaled_dot_product_attention(
                q[None, :, rows],
                k,
                v,
                _visible(at, rows, slots, window),
                scale=scale,
                enable_gqa=True,
            )
            out[rows] = mixed[0].transpose(0, 1).flatten(1).to(out.dtype)


def _visible(at: PositionInputs, rows: Tensor, slots: Tensor, window: int) -> Tensor:
    bits = at.high_bits[rows, None].long() << 32 | at.low_bits[rows, None].long() & 0xFFFFFFFF
    age = slots.flip(0)
    visible = (slots < at.visible_until[rows, None]) | (bits >> age % 64 & 1).bool() & (age < 64)
    return visible & (slots > at.window_ends[rows, None] - window) if window else visible
