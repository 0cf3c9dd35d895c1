"""A router's choice: each position's experts, and their shares of its output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import Router
from remask.runtimes.kernels.common import INFINITY


def run(logits: Tensor, router: Router, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Both are [positions, chosen]. Padding gets the id after the last, so it reads no expert."""
    e, count = router.experts, len(logits)
    ids, shares = (logits.new_empty(count, e.chosen, dtype=t) for t in (torch.int32, torch.float32))
    grid, blocks = common.row_blocks(count, e.count)
    args = logits, router.bias, router.gains, slots, ids, shares, count, e.scale
    sizes = {"EXPERTS": e.count, "CHOSEN": e.chosen, "GROUPS": e.groups}
    rules = {"CHOSEN_GROUPS": e.chosen_groups, "SIGMOID": e.sigmoid, "NORMALISE": e.normalise}
    common.launch(route, grid, *args, **sizes, **rules, **blocks)
    return ids, shares


@triton.jit(do_not_specialize=["count"])
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    slots: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    experts = tl.arange(0, BLOCK)[None, :]
    is_expert = experts < EXPERTS
    x = tl.load(logits + rows * EXPERTS + experts, (rows < count) & is_expert, -1e30)
    x = tl.where(tl.abs(x) < INFINITY, x, 0.0)  # so that a NaN still chooses valid experts
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-tl.maximum(x, -80.0)))
    else:
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + experts, is_expert, 0.0)
    ranks = tl.where(is_expert, ranks, -INFINITY)
    if GROUPS > 1:
        groups = experts // (EXPERTS // GROUPS)
        sums = tl.full([ROWS, BLOCK], -INFINITY, tl.float32)  # each expert gets its group's
        for group in range(GROUPS):
            own = tl.where(groups == group, ranks, -INFINITY)
            second = tl.max(tl.where(experts == _first_best(own, experts), -INFINITY, own), 1)
            sums = tl.where(groups == group, (tl.max(own, 1) + second)[:, None], sums)
        for _ in range(CHOSEN_GROUPS):
            sums = tl.where(groups == _first_best(sums, groups), -INFINITY, sums)
        ranks = tl.where(sums == -INFINITY, ranks, -1e30)

    places = tl.full([ROWS, BLOCK], -1, tl.int32)
    for place in range(CHOSEN):
        is_best = experts == _first_best(ranks, experts)
        places, ranks = tl.where(is_best, place, places), tl.where(is_best, -INFINITY, ranks)
    if NORMALISE:
        scores /= tl.sum(tl.where(places >= 0, scores, 0.0), 1)[:, None] + 1e-20
    if gains is not None:
        scores *= tl.load(gains + experts, is_expert, 0.0)
    is_chosen = (rows < count) & (places >= 0)
    is_real = tl.load(slots + rows, rows < count, -1) >= 0
    tl.store(ids + rows * CHOSEN + places, tl.where(is_real, experts, EXPERTS), is_chosen)
    tl.store(shares + rows * CHOSEN + places, scores * scale, is_chosen)


@triton.jit
def _first_best(values: tl.tensor, labels: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values, 1)[:, None], labels, 1 << 30), 1)[:, None]
