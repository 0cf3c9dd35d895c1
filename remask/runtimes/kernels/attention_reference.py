"""Gathers each sequence's keys and values, and attends under a dense mask. Nothing is split."""

import torch
from torch import Tensor
from torch.nn import functional

from remask.program.caches import PAGE_SIZE
from remask.runtimes.kernels import quantise_reference
from remask.runtimes.kernels.arguments import Activations, Cache, Form, PositionInputs, StepInputs

_MAX_SCORES = 1 << 22  # for each head, at once


def run(
    queries: Tensor,
    cache: Cache,
    inputs: StepInputs,
    window: int,
    scale: float,
    arrivals: Tensor,
    result: Activations,
) -> None:
    (keys, values, scales), at, first = cache, inputs.by_position, 0
    out, size = queries.new_zeros(result.operand.shape), keys.shape[2]
    q = queries[:, : out.shape[1]].unflatten(1, (-1, size)).transpose(0, 1).float()
    for count in at.tables[at.slots >= 0].unique_consecutive(return_counts=True)[1].tolist():
        slots = torch.arange(int(at.lengths[first]), device=q.device)
        places = inputs.heap[at.tables[first] + slots // PAGE_SIZE] * PAGE_SIZE + slots % PAGE_SIZE
        k, v = (each[places].float().transpose(0, 1)[None] for each in (keys, values))
        if scales is not None:
            k, v = k * scales[:, :1, None], v * scales[:, 1:, None]
        own = torch.arange(first, first := first + count, device=q.device)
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
    form = Form.PLAIN if result.codes is None else Form.FP8
    forms = quantise_reference.run(out, form, size).tensors
    for target, source in zip(result.tensors, forms, strict=True):
        if target is not None and source is not None:
            target.copy_(source)


def _visible(at: PositionInputs, rows: Tensor, slots: Tensor, window: int) -> Tensor:
    bits = at.high_bits[rows, None].long() << 32 | at.low_bits[rows, None].long() & 0xFFFFFFFF
    age = slots.flip(0)
    visible = (slots < at.visible_until[rows, None]) | (bits >> age % 64 & 1).bool() & (age < 64)
    return visible & (slots > at.window_ends[rows, None] - window) if window else visible
