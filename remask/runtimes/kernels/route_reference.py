import torch
from torch import Tensor

from remask.runtimes.kernels.arguments import Router


def run(logits: Tensor, router: Router, slots: Tensor) -> tuple[Tensor, Tensor]:
    e = router.experts
    scores = logits.sigmoid() if e.sigmoid else logits.softmax(-1)
    ranks = scores if router.bias is None else scores + router.bias
    if e.groups > 1:
        grouped = ranks.unflatten(1, (e.groups, -1))
        best = grouped.topk(2).values.sum(-1).topk(e.chosen_groups).indices
        is_open = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter(1, best, True)
        ranks = grouped.where(is_open[..., None], -1e30).flatten(1)
    ids = ranks.topk(e.chosen).indices
    shares = scores.gather(1, ids)
    if e.normalise:
        shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
    if router.gains is not None:
        shares = shares * router.gains[ids]
    return ids.where(slots[:, None] >= 0, e.count).int(), shares * e.scale
