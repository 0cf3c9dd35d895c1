"""What `resolve.py` computes, one sequence at a time."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from remask.forward import ON_DEVICE
from remask.program.caches import PAGE_SIZE
from remask.runtimes.kernels.arguments import CarryRecord, StepInputs
from remask.sampling import Action


def records_of(inputs: StepInputs) -> Iterator[tuple[int, CarryRecord]]:
    """Each with its sequence's first row."""
    for row, start in enumerate(inputs.by_row.carries.tolist()):
        if start:
            yield row, CarryRecord(*inputs.heap[start : start + len(CarryRecord._fields)].tolist())


def run(inputs: StepInputs, texts: Tensor, vocab: int) -> None:
    at, by_row, heap = inputs.by_position, inputs.by_row, inputs.heap
    for row, r in records_of(inputs):
        texts[r.text + r.upload_start :][: r.upload_size] = heap[r.upload :][: r.upload_size]
        own, rows = slice(r.first, r.first + r.positions), slice(row, row + r.rows)
        if r.slack:
            shift = int(texts[r.seat]) - r.last
            for field in (at.positions, at.window_ends, at.visible_until, at.lengths):
                field[own] += shift
            slots = at.lengths[own] - r.positions + torch.arange(r.positions, device=heap.device)
            pages = heap[at.tables[own] + slots // PAGE_SIZE]
            at.slots[own] = pages * PAGE_SIZE + slots % PAGE_SIZE
            if r.noise:
                words = heap[r.noise + 2 * (r.slack + shift) :][: 2 * r.rows]
                by_row.multipliers[rows], by_row.increments[rows] = words[::2], words[1::2]

        wanted = r.first + (at.input_ids[own] == ON_DEVICE).nonzero()[:, 0]
        ids = texts[r.text + at.positions[wanted]]
        at.input_ids[wanted] = torch.where(ids < 0, by_row.mask_ids[row], ids).clamp(0, vocab - 1)
        if r.action == Action.REVEAL and len(wanted):
            masks = wanted[ids < 0][: r.rows]
            by_row.logit_indices[rows][: len(masks)] = masks - r.offset
            heap[by_row.carries[row] + CarryRecord._fields.index("rows")] = len(masks)
        if r.known:
            _extend_histories(inputs, texts, vocab, row, r)


def _extend_histories(
    inputs: StepInputs, texts: Tensor, vocab: int, first_row: int, r: CarryRecord
) -> None:
    by_row, heap = inputs.by_row, inputs.heap
    history = heap[by_row.history_starts[first_row] :][: 2 * by_row.history_sizes[first_row]]
    earlier = Counter(dict(history.view(-1, 2).tolist()))
    for row in range(first_row, first_row + r.rows):
        end = int(inputs.by_position.positions[by_row.logit_indices[row]]) + 1
        tokens = texts[r.text + r.known : r.text + end].clamp(0, vocab - 1).tolist()
        entries = [word for id_ in tokens for word in (id_, earlier[id_] + tokens.count(id_))]
        heap[by_row.draft_starts[row] :][: len(entries)] = heap.new_tensor(entries)
        by_row.draft_sizes[row] = len(tokens)
