"""After sampling: writes the tokens that a pass keeps to the device's copy of the text.

See `Action`. The host makes the same decisions from the same table, one step later.
"""

import triton
import triton.language as tl
from torch import Tensor

from remask.forward import MAX_DRAFT_WIDTH, MOST_CARRIED_ROWS
from remask.runtimes.kernels import common, results
from remask.runtimes.kernels.arguments import LONGEST_MATCH, StepInputs
from remask.runtimes.kernels.resolve import index_of
from remask.sampling import Action

_VERIFY, _DRAFT = tl.constexpr(Action.VERIFY.value), tl.constexpr(Action.DRAFT.value)
_INPUT, _OUTCOME = tl.constexpr(results.INPUT), tl.constexpr(results.OUTCOME)
_LONGEST_MATCH, _DRAFT_WIDTH = tl.constexpr(LONGEST_MATCH), tl.constexpr(MAX_DRAFT_WIDTH)
_SEARCH_BLOCK = tl.constexpr(2048)


def run(inputs: StepInputs, texts: Tensor, table: Tensor) -> None:
    args = texts, inputs.heap, table, inputs.by_row, inputs.by_position
    sizes = {"STRIDE": table.stride(0), "ROWS": MOST_CARRIED_ROWS}
    common.launch(accept, (len(inputs.by_row.carries),), *args, **sizes, num_warps=8)


@triton.jit
def accept(
    texts: tl.tensor,
    heap: tl.tensor,
    table: tl.tensor,
    by_row: tl.tuple,
    at: tl.tuple,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Each row of logits has a program, but only a sequence's first row does any work."""
    row = tl.program_id(0)
    start = tl.load(by_row.carries + row)
    if start == 0:
        return
    record, lanes = heap + start, tl.arange(0, ROWS)
    text, rows = texts + tl.load(record + index_of("text")), tl.load(record + index_of("rows"))
    inside, own = lanes < rows, table + (row + lanes) * STRIDE
    indices = tl.load(by_row.logit_indices + row + lanes, inside, 0)
    tokens = tl.load(own, inside, 0.0).to(tl.int32)
    places = tl.load(at.positions + indices) + tl.load(record + index_of("offset"))
    action = tl.load(record + index_of("action"))
    if action == _VERIFY:
        drafts = tl.load(at.input_ids + indices + 1, lanes + 1 < rows, -1)
        accepted = tl.min(tl.where(tokens == drafts, ROWS, lanes))
        tl.store(text + places, tokens, lanes <= accepted)
        last = tl.sum(tl.where(lanes == accepted, places, 0))
        tl.store(texts + tl.load(record + index_of("seat")), last)
        tl.debug_barrier()  # the lookup reads those tokens
        stop = tl.where(tl.load(record + index_of("copies")) != 0, last, 0)
        matched = _look_up(text, tl.load(record + index_of("lookup_start")), stop, last)
        tl.store(own + _INPUT, tl.load(at.input_ids + indices).to(tl.float32), inside)
        tl.store(own + _OUTCOME, matched.to(tl.float32), inside)
    elif action == _DRAFT:
        tl.store(text + places, tokens, inside)
    else:
        by_entropy = tl.load(record + index_of("by_entropy"))
        ranks = tl.load(own + 1 + by_entropy, inside, 0.0) * (1 - 2 * by_entropy)
        theirs, mine = ranks[None, :], ranks[:, None]
        is_before = (theirs > mine) | (theirs == mine) & (lanes[None, :] < lanes[:, None])
        order = tl.sum((is_before & inside[None, :]).to(tl.int32), 1)
        threshold = tl.load(record + index_of("threshold")).to(tl.float32, bitcast=True)
        is_revealed = (order < tl.load(record + index_of("quota"))) | (ranks > threshold)
        tl.store(text + places, tl.where(is_revealed, tokens, -1), inside)
        tl.store(own + _OUTCOME, is_revealed.to(tl.float32), inside)


@triton.jit
def _look_up(text: tl.tensor, start: tl.tensor, stop: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Find the longest earlier match of the text's ending, the latest among equals, and write what
    followed it after `last`. Returns the match's length."""
    best, best_end = start * 0, start * 0
    for first in range(start, stop, _SEARCH_BLOCK):
        ends = first + tl.arange(0, _SEARCH_BLOCK)
        is_match = (ends < stop) & (tl.load(text + ends, ends < stop, 0) == tl.load(text + last))
        length = start * 0
        while tl.max(is_match.to(tl.int32)) > 0:
            length += 1
            if length >= best:
                best, best_end = length, tl.max(tl.where(is_match, ends, start))
            may_grow = (length < _LONGEST_MATCH) & (length <= last)
            is_match &= (ends - length >= start) & may_grow
            wanted = tl.load(text + last - length, may_grow, 0)
            is_match &= tl.load(text + ends - length, is_match, 0) == wanted
    places = tl.arange(0, _DRAFT_WIDTH)
    sources = best_end + 1 + places % tl.maximum(last - best_end, 1)
    tl.store(text + last + 1 + places, tl.load(text + sources, (places >= 0) & (best > 0), 0))
    return best
