"""What `accept.py` computes, one sequence at a time."""

import torch
from torch import Tensor

from remask.forward import MAX_DRAFT_WIDTH
from remask.runtimes.kernels import results
from remask.runtimes.kernels.arguments import LONGEST_MATCH, CarryRecord, StepInputs
from remask.runtimes.kernels.resolve_reference import records_of
from remask.sampling import Action


def run(inputs: StepInputs, texts: Tensor, table: Tensor) -> None:
    for row, r in records_of(inputs):
        indices, own = inputs.by_row.logit_indices[row:][: r.rows], table[row:][: r.rows]
        tokens, fed = own[:, 0].int(), inputs.by_position.input_ids[indices]
        places = inputs.by_position.positions[indices] + r.offset
        if r.action == Action.VERIFY:
            count = 1 + int((tokens[:-1] == fed[1:]).cumprod(0).sum())
            texts[r.text + places[:count]] = tokens[:count]
            texts[r.seat] = last = int(places[count - 1])
            own[:, results.INPUT], own[:, results.OUTCOME] = fed, _look_up(texts, r, last)
        elif r.action == Action.DRAFT:
            texts[r.text + places] = tokens
        else:
            ranks = -own[:, 2] if r.by_entropy else own[:, 1]
            threshold = torch.tensor(r.threshold, dtype=torch.int32).view(torch.float32).item()
            is_revealed = ranks > threshold
            is_revealed[ranks.argsort(descending=True, stable=True)[: r.quota]] = True
            texts[r.text + places] = torch.where(is_revealed, tokens, -1)
            own[:, results.OUTCOME] = is_revealed


def _look_up(texts: Tensor, r: CarryRecord, last: int) -> int:
    """Write the next draft after `last`, and return the length of its match."""
    ends = torch.arange(r.lookup_start, last if r.copies else 0, device=texts.device)
    length, end = 0, last
    while length < min(LONGEST_MATCH, last + 1):
        ends = ends[ends - length >= r.lookup_start]
        ends = ends[texts[r.text + ends - length] == texts[r.text + last - length]]
        if not len(ends):
            break
        length, end = length + 1, int(ends[-1])
    places = torch.arange(MAX_DRAFT_WIDTH, device=texts.device)
    draft = texts[r.text + end + 1 + places % (last - end)] if length else 0
    texts[r.text + last + 1 + places] = draft
    return length
