"""Before a pass: fills in what the host didn't know when it queued the pass. See `Carry`.

It takes ids from the device's copy of the text, and moves a pass back by the drafts that the pass
before it rejected. The rows' noise, the penalties' histories and the rows of masks follow suit.
"""

import triton
import triton.language as tl
from torch import Tensor

from remask.forward import MOST_CARRIED_ROWS, ON_DEVICE
from remask.program.caches import PAGE_SIZE
from remask.runtimes.kernels import common
from remask.runtimes.kernels.arguments import CarryRecord, StepInputs
from remask.sampling import Action

_REVEAL, _ON_DEVICE = tl.constexpr(Action.REVEAL.value), tl.constexpr(ON_DEVICE)
_UPLOAD_BLOCK = tl.constexpr(1024)
_FIELDS = {name: index for index, name in enumerate(CarryRecord._fields)}


def run(inputs: StepInputs, texts: Tensor, vocab: int) -> None:
    at, by_row = inputs.by_position, inputs.by_row
    common.launch(
        resolve,
        (len(by_row.carries),),
        texts,
        inputs.heap,
        by_row.carries,
        at.input_ids,
        at.positions,
        at.window_ends,
        at.visible_until,
        at.lengths,
        at.slots,
        at.tables,
        by_row.logit_indices,
        by_row.mask_ids,
        by_row.multipliers,
        by_row.increments,
        by_row.history_starts,
        by_row.history_sizes,
        by_row.draft_starts,
        by_row.draft_sizes,
        VOCAB=vocab,
        PAGE=PAGE_SIZE,
        ROWS=MOST_CARRIED_ROWS,
        num_warps=8,
    )


@triton.constexpr_function
def index_of(name: str) -> int:
    return _FIELDS[name]


@triton.jit
def resolve(
    texts: tl.tensor,
    heap: tl.tensor,
    carries: tl.tensor,
    input_ids: tl.tensor,
    positions: tl.tensor,
    window_ends: tl.tensor,
    visible_until: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    tables: tl.tensor,
    logit_indices: tl.tensor,
    mask_ids: tl.tensor,
    multipliers: tl.tensor,
    increments: tl.tensor,
    history_starts: tl.tensor,
    history_sizes: tl.tensor,
    draft_starts: tl.tensor,
    draft_sizes: tl.tensor,
    VOCAB: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program for each row. That of a sequence's first row does all of the sequence's work."""
    row = tl.program_id(0)
    start = tl.load(carries + row)
    if start == 0:
        return
    record = heap + start
    text, rows = texts + tl.load(record + index_of("text")), tl.load(record + index_of("rows"))
    source, size = tl.load(record + index_of("upload")), tl.load(record + index_of("upload_size"))
    target = text + tl.load(record + index_of("upload_start"))
    for done in range(0, size, _UPLOAD_BLOCK):
        words = done + tl.arange(0, _UPLOAD_BLOCK)
        tl.store(target + words, tl.load(heap + source + words, words < size), words < size)

    first, count = tl.load(record + index_of("first")), tl.load(record + index_of("positions"))
    from_end = tl.arange(0, 2 * ROWS) - 2 * ROWS
    own, inside = first + count + from_end, count + from_end >= 0
    slack, noise = tl.load(record + index_of("slack")), tl.load(record + index_of("noise"))
    last = tl.load(texts + tl.load(record + index_of("seat")))
    shift = tl.where(slack > 0, last - tl.load(record + index_of("last")), 0)
    position = tl.load(positions + own, inside, 0) + shift
    window_end = tl.load(window_ends + own, inside, 0) + shift
    visible = tl.load(visible_until + own, inside, 0) + shift
    length = tl.load(lengths + own, inside, 0) + shift
    is_wanted = tl.load(input_ids + own, inside, 0) == _ON_DEVICE
    first_position = tl.load(positions + tl.load(logit_indices + row)) + shift
    tl.debug_barrier()  # the upload has ended, and all threads have read what is now overwritten

    lanes = tl.arange(0, ROWS)
    if slack > 0:
        tl.store(positions + own, position, inside)
        tl.store(window_ends + own, window_end, inside)
        tl.store(visible_until + own, visible, inside)
        tl.store(lengths + own, length, inside)
        slot = length + from_end
        page = tl.load(heap + tl.load(tables + first) + slot // PAGE, inside, 0)
        tl.store(slots + own, page * PAGE + slot % PAGE, inside)
        keys, is_sampled = heap + noise + 2 * (slack + shift + lanes), (lanes < rows) & (noise > 0)
        tl.store(multipliers + row + lanes, tl.load(keys, is_sampled), is_sampled)
        tl.store(increments + row + lanes, tl.load(keys + 1, is_sampled), is_sampled)

    ids = tl.load(text + position, is_wanted, 0)
    fed = _valid(tl.where(ids < 0, tl.load(mask_ids + row), ids), VOCAB)
    tl.store(input_ids + own, fed, is_wanted)
    if (tl.load(record + index_of("action")) == _REVEAL) & (tl.max(is_wanted.to(tl.int32)) > 0):
        is_mask = (ids < 0).to(tl.int32)
        rank = tl.cumsum(is_mask, 0) - 1
        index = own - tl.load(record + index_of("offset"))
        tl.store(logit_indices + row + rank, index, (ids < 0) & (rank < rows))
        tl.store(record + index_of("rows"), tl.minimum(tl.sum(is_mask), rows))

    known = tl.load(record + index_of("known"))
    if known > 0:
        unknown = first_position + 1 - known  # tokens that the first row's history lacks
        tokens = _valid(tl.load(text + known + lanes, lanes < unknown + rows - 1, 0), VOCAB)
        history, entries = heap + tl.load(history_starts + row), tl.load(history_sizes + row)
        uses = tl.zeros([ROWS], tl.int32)
        for done in range(0, entries, ROWS):
            entry, is_entry = history + 2 * (done + lanes), done + lanes < entries
            is_same = tokens[:, None] == tl.load(entry, is_entry, -1)[None, :]
            uses += tl.sum(tl.where(is_same, tl.load(entry + 1, is_entry, 0)[None, :], 0), 1)
        for each in range(0, rows):
            is_seen = lanes < unknown + each
            is_again = (tokens[:, None] == tokens[None, :]) & is_seen[None, :]
            out = heap + tl.load(draft_starts + row + each) + 2 * lanes
            tl.store(out, tokens, is_seen)
            tl.store(out + 1, uses + tl.sum(is_again.to(tl.int32), 1), is_seen)
            tl.store(draft_sizes + row + each, unknown + each)


@triton.jit
def _valid(ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """A draft model's vocabulary can be larger or smaller than its target's."""
    return tl.minimum(tl.maximum(ids, 0), VOCAB - 1)
