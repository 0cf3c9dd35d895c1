"""What `scores.py`, `truncation.py` and `sampling.py` compute together, with exact candidates."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from remask.runtimes import noise
from remask.runtimes.kernels import results
from remask.runtimes.kernels.arguments import RowInputs
from remask.sampling import CANDIDATES


def run(logits: Tensor, by_row: RowInputs, heap: Tensor, table: Tensor) -> None:
    count = int(by_row.is_live.sum())
    logits, scores = logits[:count].float(), logits[:count].to(torch.float32, copy=True)
    for row, options in enumerate(zip(*(each[:count].tolist() for each in by_row), strict=True)):
        scores[row] = _score(logits[row], RowInputs(*options), heap)
    tokens, logprobs = scores.argmax(-1, keepdim=True), logits.log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs).sum(-1, keepdim=True)
    columns = [tokens, logprobs.gather(1, tokens), entropy, entropy]
    for values, size in ((logprobs, results.TOPS), (scores, CANDIDATES)):
        columns += reversed(functional.pad(values, [0, size], value=-math.inf).topk(size))
    table[:count, : results.COLUMNS] = torch.cat(columns, 1)


def _score(logits: Tensor, row: RowInputs, heap: Tensor) -> Tensor:
    """The fields of `row` are one row's numbers."""
    scores, tokens = logits.clone(), torch.arange(len(logits), device=logits.device)
    for start, size in (
        (row.history_starts, row.history_sizes),
        (row.draft_starts, row.draft_sizes),
    ):
        if size:
            seen, uses = heap[start : start + 2 * size].view(-1, 2).T
            x = logits[seen]
            x = torch.where(x > 0, x / row.repetition, x * row.repetition)
            scores[seen] = x - row.presence * (uses > 0) - row.frequency * uses
    if row.bias_sizes:
        biased, bits = heap[row.bias_starts :][: 2 * row.bias_sizes].view(-1, 2).T
        scores[biased] += bits.view(torch.float32)
    if row.bitmasks >= 0:
        scores[heap[row.bitmasks + tokens // 32] >> tokens % 32 & 1 == 0] = -math.inf
    scores[tokens == row.mask_ids] = -math.inf
    if not row.temperatures:
        return scores
    scores /= row.temperatures
    if row.min_p:
        scores[scores < scores.max() + math.log(row.min_p)] = -math.inf
    if row.top_k or row.top_p < 1:
        ranked = scores.sort(descending=True).values
        if row.top_k:
            ranked = ranked[ranked >= ranked[row.top_k - 1]] if ranked[0].isfinite() else ranked
        if row.top_p < 1:
            ranked = ranked[: int((ranked.softmax(0).cumsum(0) < row.top_p).sum()) + 1]
        scores[scores < ranked[-1]] = -math.inf
    hashed = noise.bits((int(row.multipliers), int(row.increments)), len(scores))
    return scores + torch.from_numpy(noise.gumbel(hashed)).to(scores)
