"""Forward passes and batches for tests that drive a runtime without an engine."""

import numpy as np

from remask.forward import (
    BITS,
    CAUSAL_GRID,
    POSITION,
    VISIBLE_UNTIL,
    WINDOW_END,
    ForwardBatch,
    ForwardPass,
    draft_layout,
    text_layout,
)
from remask.runtimes.base import RuntimeLimits
from remask.sampling import Sampler
from remask_client import Request

LIMITS = RuntimeLimits(pages=12, slots=128, sequences=3, token_budget=256, widest_pass=256)
# Block tables of three sequences, whose pages are interleaved and out of order.
TABLES = [[7, 2, 9, 4], [1, 11, 0, 6], [5, 3, 10, 8]]


def forward_pass(context, ids, layout, logit_indices=None):
    """With greedy sampling, and logits for every position unless told otherwise."""
    rows = range(len(ids)) if logit_indices is None else logit_indices
    sampling = Sampler(Request(prompt=[0]), 0).at_offsets([], [], range(len(rows)))
    return ForwardPass(context, ids, layout, rows, sampling)


def text_pass(context, ids, grid=CAUSAL_GRID):
    return forward_pass(context, ids, text_layout(context, len(ids), grid))


def draft_pass(context, ids, masks):
    """Logits for the last `len(masks)` tokens, and then for the masks after each."""
    every = [*ids, *[0] * sum(masks)]
    rows = range(len(ids) - len(masks), len(every))
    return forward_pass(context, every, draft_layout(len(ids), tuple(masks)), rows)


def tree_layout(parents):
    """A tree of draft tokens, each of which sees its ancestors. A root's parent is -1."""
    depths, words = [0] * len(parents), [0] * len(parents)
    for node, parent in enumerate(parents):
        depths[node] = depths[parent] + 1 if parent >= 0 else 0
        words[node] = 1 << len(parents) - 1 - node | (words[parent] if parent >= 0 else 0)
    layout = text_layout(0, len(parents)).copy()
    layout[POSITION], layout[WINDOW_END], layout[VISIBLE_UNTIL] = depths, depths, 0
    layout[BITS] = np.array(words, np.uint64).view(np.int64)
    return layout


def batch_of(*passes, tables=TABLES, groups=1):
    return ForwardBatch.of(passes, tables[: len(passes)], groups)


def run_alone(runtime, forward_pass):
    """In the pool's first pages, with a block table for each of the runtime's cache groups."""
    groups = len(runtime.layout.windows)
    return runtime.run(batch_of(forward_pass, tables=[range(runtime.limits.pages)], groups=groups))
