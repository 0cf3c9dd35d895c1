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
_UPLOAD_BLOCK, _PAGE = tl.constexpr(1024), tl.constexpr(PAGE_SIZE)
_FIELDS = {name: index for index, name in enumerate(CarryRecord._fields)}


def run(inputs: StepInputs, texts: Tensor, vocab: int) -> None:
    args = texts, inputs.heap, inputs.by_row, inputs.by_position, inputs.groups.stride(0)
    sizes = {"GROUPS": len(inputs.groups), "VOCAB": vocab, "ROWS": MOST_CARRIED_ROWS}
    common.launch(resolve, (len(inputs.by_row.carries),), *args, **sizes, num_warps=8)


@triton.constexpr_function
def index_of(name: str) -> int:
    return _FIELDS[name]


@triton.jit(do_not_specialize=["group_stride"])
def resolve(
    texts: tl.tensor,
    heap: tl.tensor,
    by_row: tl.tuple,
    at: tl.tuple,
    group_stride: tl.tensor,
    GROUPS: tl.constexpr,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each row of logits has a program, but only a sequence's first row does any work."""
    row = tl.program_id(0)
    start = tl.load(by_row.carries + row)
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
    position = tl.load(at.positions + own, inside, 0) + shift
    window_end = tl.load(at.window_ends + own, inside, 0) + shift
    visible = tl.load(at.visible_until + own, inside, 0) + shift
    length = tl.load(at.lengths + own, inside, 0) + shift
    is_wanted = tl.load(at.input_ids + own, inside, 0) == _ON_DEVICE
    first_position = tl.load(at.positions + tl.load(by_row.logit_indices + row)) + shift
    tl.debug_barrier()  # the upload has ended, and all threads have read what is now overwritten

    lanes = tl.arange(0, ROWS)
    if slack > 0:
        tl.store(at.positions + own, position, inside)
        tl.store(at.window_ends + own, window_end, inside)
        tl.store(at.visible_until + own, visible, inside)
        tl.store(at.lengths + own, length, inside)
        slot = length + from_end
        for group in tl.static_range(GROUPS):
            table = heap + tl.load(at.tables + group * group_stride + first)
            page = tl.load(table + slot // _PAGE, inside, 0)
            tl.store(at.slots + group * group_stride + own, page * _PAGE + slot % _PAGE, inside)
        keys, is_sampled = heap + noise + 2 * (slack + shift + lanes), (lanes < rows) & (noise > 0)
        tl.store(by_row.multipliers + row + lanes, tl.load(keys, is_sampled), is_sampled)
        tl.store(by_row.increments + row + lanes, tl.load(keys + 1, is_sampled), is_sampled)

    ids = tl.load(text + position, is_wanted, 0)
    fed = _valid(tl.where(ids < 0, tl.load(by_row.mask_ids + row), ids), VOCAB)
    tl.store(at.input_ids + own, fed, is_wanted)
    if (tl.load(record + index_of("action")) == _REVEAL) & (tl.max(is_wanted.to(tl.int32)) > 0):
        is_mask = (ids < 0).to(tl.int32)
        rank = tl.cumsum(is_mask, 0) - 1
        index = own - tl.load(record + index_of("offset"))
        tl.store(by_row.logit_indices + row + rank, index, (ids < 0) & (rank < rows))
        tl.store(record + index_of("rows"), tl.minimum(tl.sum(is_mask), rows))

    known = tl.load(record + index_of("known"))
    if known > 0:
        unknown = first_position + 1 - known  # tokens that the first row's history lacks
        tokens = _valid(tl.load(text + known + lanes, lanes < unknown + rows - 1, 0), VOCAB)
        history, entries = (
            heap + tl.load(by_row.history_starts + row),
            tl.load(by_row.history_sizes + row),
        )
        uses = tl.zeros([ROWS], tl.int32)
        for done in range(0, entries, ROWS):
            entry, is_entry = history + 2 * (done + lanes), done + lanes < entries
            is_same = tokens[:, None] == tl.load(entry, is_entry, -1)[None, :]
            uses += tl.sum(tl.where(is_same, tl.load(entry + 1, is_entry, 0)[None, :], 0), 1)
        for each in range(0, rows):
            is_seen = lanes < unknown + each
            is_again = (tokens[:, None] == tokens[None, :]) & is_seen[None, :]
            out = heap + tl.load(by_row.draft_starts + row + each) + 2 * lanes
            tl.store(out, tokens, is_seen)
            tl.store(out + 1, uses + tl.sum(is_again.to(tl.int32), 1), is_seen)
            tl.store(by_row.draft_sizes + row + each, unknown + each)


@triton.jit
def _valid(ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """A draft model's vocabulary can be larger or smaller than its target's."""
    return tl.minimum(tl.maximum(ids, 0), VOCAB - 1)
