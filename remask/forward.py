"""One sequence's forward pass, and the ragged batch that a runtime makes of several.

A sequence's KV cache is numbered in slots from 0, and a pass writes the slots that follow its
`context`. A slot is not always a rope position: masks after different drafts share positions.
"""

from abc import abstractmethod
from array import array
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from remask.program.caches import LOGGED_POSITIONS, PAGE_SIZE
from remask.sampling import Sampler, SamplingRequest, SamplingResult

MAX_DRAFT_WIDTH = 32  # positions in a pass that verifies a draft
MOST_REPEATS = 8  # of one batch on a GPU, before the host reads any of the results
ON_DEVICE = -1  # an input id that a GPU reads from its own copy of the text: see `Carry`
MOST_CARRIED_ROWS = 64  # of logits, with a `Carry`. Only the last 128 ids can be `ON_DEVICE`

# The rows of a layout, which has a column for each new position. The first three count from the
# pass's context, so that one cached layout serves every pass of that shape. `ForwardBatch`
# describes them.
POSITION, WINDOW_END, VISIBLE_UNTIL, BITS, IS_MASK, GATE = _LAYOUT_ROWS = range(6)


class BlockGrid(NamedTuple):
    """Blocks of `size` tokens, one of which starts at `offset`. A token sees all of its block."""

    size: int = 1
    offset: int = 0

    def index_of(self, positions: np.ndarray) -> np.ndarray:
        return (positions - self.offset) // self.size

    def floor(self, position: int) -> int:
        """The start of the block that holds `position`."""
        return max(position - (position - self.offset) % self.size, 0)

    def ceil(self, position: int) -> int:
        """The first start of a block at or after `position`."""
        return position + (self.offset - position) % self.size


CAUSAL_GRID = BlockGrid()


class StateUpdate(NamedTuple):
    """Where a pass reads and writes its sequence's recurrent state, in the pool of states.

    The pass replays the source's log from `start` up to its context, and then takes its own
    positions. It never changes the source, so a rejected draft leaves no trace. The target gets the
    matrices as they are before the position `fold`, and a log of all that follows.
    """

    source: int  # state 0 is all zeros, for the start of a text
    start: int  # the position before which the source's matrices stand
    target: int
    fold: int


@dataclass(slots=True, eq=False)
class ForwardPass:
    """New positions of one sequence, which attend to the first `context` slots of its KV cache.

    The scheduler makes sure that those slots hold the sequence's first `context` tokens.
    """

    context: int
    ids: list[int]
    layout: np.ndarray
    logit_indices: Sequence[int]  # the new positions whose logits are sampled
    sampling: SamplingRequest
    # Leading positions that attend as committed text does. Their keys and values are kept as far
    # as the sequence's tokens turn out to equal them.
    committable: int = 0
    # Under full attention the context is no prefix of the tokens. This is the pass that wrote it.
    context_pass: "ForwardPass | None" = None
    # The last pass's `soft_embeddings`, for this one's last positions.
    conditioning: np.ndarray | None = None
    # While this pass runs, `follow(this, repeats)` makes the next one, or gives None if it can't.
    # The scheduler sets `follower` once it has queued that pass. The decoder then yields it next,
    # or yields another pass and so discards it.
    follow: "Callable[[ForwardPass, int], ForwardPass | None] | None" = None
    follower: "ForwardPass | None" = None
    # How many times in a row a GPU can run it, each time after the tokens that the last run kept.
    # Once it is queued, how many times it does run.
    repeats: int = 1
    state_update: StateUpdate | None = None  # the scheduler sets it, if the model has a state

    @property
    def is_ahead(self) -> bool:
        """Whether it is another pass's follower."""
        return bool((carry := self.sampling.carry) and carry.is_ahead)

    @property
    def end(self) -> int:
        """The slots in use once it has run."""
        return self.context + len(self.ids)

    def after(self, tokens: Sequence[int], grid: BlockGrid) -> "ForwardPass":
        """The same pass, led by the last `tokens` of its context, which are not yet cached."""
        count = len(tokens)
        own = self.layout.copy()
        own[: VISIBLE_UNTIL + 1] += count
        return ForwardPass(
            self.context - count,
            [*tokens, *self.ids],
            np.concatenate([text_layout(self.context - count, count, grid), own], 1),
            [count + index for index in self.logit_indices],
            self.sampling,
            count + self.committable,
            conditioning=self.conditioning,
        )


class DraftPass(NamedTuple):
    """A pass that a drafter wants of its own model, and what it expects of it."""

    forward_pass: ForwardPass
    tokens: list[int]  # the text that the pass continues
    gain: float  # in tokens that the target will accept
    positions: float  # that it will add to the target's pass
    drafted_gain: float = 0  # `gain` and `positions` of the draft so far
    drafted: int = 0


class SpeculativePass(ForwardPass):
    """A pass that the scheduler can widen with draft tokens and masks, before it runs."""

    gains: Sequence[float]  # the tokens that each further position is expected to add
    leading_drafts: int  # how many of those positions come before the first mask
    is_fixed: bool  # its request wants all of them

    @abstractmethod
    def propose(self) -> Generator[DraftPass, SamplingResult | None, None]:
        """Have its drafter make a draft, which sets `gains`."""

    @abstractmethod
    def widen(self, extra: int) -> None:
        """Take up to the first `extra` further positions."""


def prefill_pass(context: int, ids: list[int], grid: BlockGrid, sampler: Sampler) -> ForwardPass:
    """A chunk of text. Its last row is sampled only to check for NaN before pages are shared."""
    layout, sampling = text_layout(context, len(ids), grid), SamplingRequest(sampler, [], [0])
    return ForwardPass(context, ids, layout, [len(ids) - 1], sampling, len(ids))


def text_layout(context: int, count: int, grid: BlockGrid = CAUSAL_GRID) -> np.ndarray:
    """Committed text, in which each token sees up to the end of its block."""
    return _text_layout(count, grid.size, (grid.offset - context) % grid.size)


@lru_cache(maxsize=256)
def _text_layout(count: int, size: int, offset: int) -> np.ndarray:
    places = np.arange(count)
    return _layout(places, np.minimum(places + 1 + (offset - places - 1) % size, count))


@lru_cache(maxsize=256)
def block_layout(count: int, gate: bool = False) -> np.ndarray:
    """One block, in which every position sees all the others."""
    layout = _layout(np.arange(count), count)
    layout[GATE] = gate
    return layout


@lru_cache(maxsize=256)
def canvas_layout(count: int) -> np.ndarray:
    """A denoising block whose positions all have the sliding window of its first."""
    layout = block_layout(count, gate=True).copy()
    layout[WINDOW_END] = 0
    return layout


def full_layout(context: int, positions: Sequence[int]) -> np.ndarray:
    """Full attention among rope `positions` that come in any order."""
    return _layout(np.array(positions) - context, len(positions))


@lru_cache(maxsize=1024)
def draft_layout(count: int, masks: tuple[int, ...], branches: tuple[int, ...] = ()) -> np.ndarray:
    """`count` causal tokens, then the nodes that branch off them, and then the adapter's masks.

    `branches` has each node's parent, which is an earlier position of the pass.
    `masks[i]` masks belong to the i-th of the last `len(masks)` tokens. They see the text up to
    that token, and each other.
    """
    columns = [(place, place + 1, 0, 0, 0) for place in range(count)]
    later = len(branches) + sum(masks)
    for parent in branches:
        later -= 1
        position, visible_until, bits, _, _ = columns[parent]
        columns.append((position + 1, visible_until, bits | 1 << later, 0, 0))
    for anchor, width in enumerate(masks, count - len(masks)):
        later -= width
        bits = (1 << width) - 1 << later
        columns += ((anchor + 1 + place, anchor + 1, bits, 1, 1) for place in range(width))
    rows = np.array(columns, np.int64).T
    return np.concatenate([rows[:1], rows])


def _layout(positions: np.ndarray, visible_until: np.ndarray | int) -> np.ndarray:
    layout = np.zeros((len(_LAYOUT_ROWS), len(positions)), np.int64)
    layout[: WINDOW_END + 1], layout[VISIBLE_UNTIL] = positions, visible_until
    return layout


class ImageInputs(NamedTuple):
    """What images add to a batch."""

    image_rows: np.ndarray  # each position's row of `image_embeddings`, or 0 for text
    rope_shifts: np.ndarray  # [positions, 3]: for M-RoPE, what each axis adds to the position
    image_embeddings: np.ndarray  # in fp32. Row 0 is unused

    @classmethod
    def of_text(cls, positions: int, hidden: int) -> "ImageInputs":
        rows, shifts = np.zeros(positions, np.int64), np.zeros((positions, 3), np.int64)
        return cls(rows, shifts, np.zeros((1, hidden), np.float32))

    def part(self, own: slice) -> "ImageInputs":
        return self._replace(image_rows=self.image_rows[own], rope_shifts=self.rope_shifts[own])


@dataclass(frozen=True)
class ForwardBatch:
    """A flat list of positions from any sequences, with no padding. Integers are int64.

    A position attends to slot s of its own sequence if s < `visible_until`, or if bit
    `lengths[sequence] - 1 - s` of its `visible_bits` is set. A layer with a sliding window of w
    also needs s > `window_ends` - w.
    """

    # For each position:
    input_ids: np.ndarray
    positions: np.ndarray  # for rope
    window_ends: np.ndarray  # equal to `positions`, but DiffusionGemma's canvas has its first
    slots: np.ndarray  # [groups, positions]: where it goes in the pool, page * PAGE_SIZE + place
    sequence: np.ndarray  # its index among the batch's sequences, whose positions are adjacent
    visible_until: np.ndarray
    visible_bits: np.ndarray
    is_mask: np.ndarray  # boolean: it takes the adapter's mask embedding
    gate: np.ndarray  # boolean: the adapter acts on it, or in DiffusionGemma it is denoised
    loras: np.ndarray  # uint8: the number of its request's LoRA, or 0
    # For each sequence:
    starts: np.ndarray  # its first position in the batch; one more entry ends the last sequence
    lengths: np.ndarray  # its slots in use, the new ones included
    block_tables: np.ndarray  # [groups, sequences, pages], padded with each table's first page
    logit_indices: np.ndarray  # the positions whose logits come out, sequence by sequence
    samplings: Sequence[SamplingRequest] = ()  # for a runtime that samples inside the pass's graph
    conditioning: np.ndarray | None = None  # [positions, hidden] in fp32, if any pass has some
    state_updates: Sequence[StateUpdate | None] = ()  # for each sequence
    images: ImageInputs | None = None

    @classmethod
    def of(
        cls,
        passes: Sequence[ForwardPass],
        tables: Sequence[Sequence[int]],
        groups: int = 1,
        loras: Sequence[int] = (),
    ) -> "ForwardBatch":
        """`tables` has each pass's pages up to its end, with the cache's `groups` interleaved:
        for every `PAGE_SIZE` slots, one page of each group. `loras` has each pass's, if any."""
        ids, logit_indices, pages = array("q"), array("q"), array("q")
        starts, ends = [0], []
        for each in passes:
            ids.fromlist(each.ids)
            logit_indices += _shifted(each.logit_indices, starts[-1])
            ends.append(each.context + len(each.ids))
            starts.append(len(ids))
        width = -(-max(ends) // PAGE_SIZE)
        for table, end in zip(tables, ends, strict=True):
            used = -(-end // PAGE_SIZE)
            pages.extend(table[: used * groups])
            if used < width:
                pages += array("q", table[:groups]) * (width - used)
        by_group = np.frombuffer(pages, np.int64).reshape(-1, groups).T.copy()

        first_positions, lengths = np.array(starts, np.int64), np.array(ends, np.int64)
        counts = first_positions[1:] - first_positions[:-1]
        sequence = np.arange(len(passes)).repeat(counts)
        layout = np.concatenate([each.layout for each in passes], 1)
        layout[: VISIBLE_UNTIL + 1] += (lengths - counts).repeat(counts)
        flags = layout[IS_MASK:].astype(bool)
        # Each position's slot, counted through the rows of `block_tables`.
        offsets = lengths - first_positions[1:] + np.arange(len(passes)) * (width * PAGE_SIZE)
        places = np.arange(len(ids)) + offsets.repeat(counts)
        return cls(
            np.frombuffer(ids, np.int64),
            layout[POSITION],
            layout[WINDOW_END],
            by_group.take(places // PAGE_SIZE, 1) * PAGE_SIZE + (places & PAGE_SIZE - 1),
            sequence,
            layout[VISIBLE_UNTIL],
            layout[BITS],
            flags[0],
            flags[1],
            np.array(loras, np.uint8).repeat(counts)
            if any(loras)
            else np.zeros(len(ids), np.uint8),
            first_positions,
            lengths,
            by_group.reshape(groups, len(passes), width),
            np.frombuffer(logit_indices, np.int64),
            [each.sampling for each in passes],
            _conditioning_of(passes, starts),
            [each.state_update for each in passes],
        )

    def state_table(self, states: int) -> np.ndarray:
        """[sequences, fields of `StateUpdate`], checked against a pool of this many `states`.

        A pass with no update starts from zeros, and leaves its result in state 1.
        """
        contexts = self.lengths - np.diff(self.starts)
        passes = zip(self.state_updates, contexts.tolist(), self.lengths.tolist(), strict=True)
        table = np.array([own or (0, start, 1, end - 1) for own, start, end in passes], np.int64)
        source, start, target, fold = table.T
        is_valid = (source >= 0) & (source != target) & (target > 0)
        is_valid &= (np.maximum(source, target) < states) & (start <= np.minimum(contexts, fold))
        is_valid &= np.maximum(contexts - start, self.lengths - fold) <= LOGGED_POSITIONS
        if not (is_valid & (fold < self.lengths)).all():
            raise IndexError("a recurrent state or its log is out of range")
        return table

    def of_first_group(self) -> "ForwardBatch":
        return replace(self, slots=self.slots[:1], block_tables=self.block_tables[:1])

    def conditioning_or_zeros(self, hidden: int) -> np.ndarray:
        if self.conditioning is None:
            return np.zeros((len(self.input_ids), hidden), np.float32)
        return self.conditioning


def _conditioning_of(passes: Sequence[ForwardPass], starts: Sequence[int]) -> np.ndarray | None:
    joined = None
    for each, end in zip(passes, starts[1:], strict=True):
        if (own := each.conditioning) is not None:
            joined = np.zeros((starts[-1], own.shape[1]), np.float32) if joined is None else joined
            joined[end - len(own) : end] = own
    return joined


def _shifted(indices: Sequence[int], by: int) -> "array[int]":
    if isinstance(indices, range):
        return _range_array(indices.start + by, indices.stop + by)
    return array("q", [index + by for index in indices])


@lru_cache(maxsize=4096)
def _range_array(start: int, stop: int) -> "array[int]":
    return array("q", range(start, stop))
