"""Packs all that a step reads into one buffer, so that one copy uploads it.

Four tables come first, each with a row for each field of its tuple in `kernels/arguments.py`, and
a bucket's size fixes their addresses. The first has two more rows for each further cache group.
The heap follows, and only its used part is uploaded.
"""

import struct
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from remask.forward import MAX_DRAFT_WIDTH, MOST_CARRIED_ROWS, MOST_REPEATS, ON_DEVICE, ForwardBatch
from remask.program.caches import PAGE_SIZE
from remask.runtimes import noise
from remask.runtimes.base import RuntimeLimits
from remask.runtimes.gpu.attention_plan import AttentionPlan
from remask.runtimes.kernels.arguments import (
    AttentionWork,
    CarryRecord,
    PositionInputs,
    RowInputs,
    SequenceInputs,
    StepInputs,
)
from remask.sampling import Action, DeviceText, Sampler, SamplingRequest
from remask_client.option_types import MOST_BIASES

_SHARED_FIELDS = PositionInputs._fields.index("slots")  # those before it serve all cache groups
_FLOAT_FIELDS = RowInputs._fields.index("is_live")
_OPTIONS = struct.Struct(f"{_FLOAT_FIELDS}f6i")
_RECORD = struct.Struct("".join("f" if f == "threshold" else "i" for f in CarryRecord._fields))
_ALIGNMENT = 4  # words: Triton compiles a kernel again for an address that is not aligned
_SEPARATOR = -2  # matches no token, so that no n-gram runs from the prediction into the prompt


class StepShape(NamedTuple):
    positions: int
    work: int
    rows: int
    partial_rows: int
    groups: int = 1
    sequences: int = 0  # 0 unless the model has recurrent state

    @property
    def table_sizes(self) -> tuple[int, ...]:
        return self.positions, self.work, self.rows, self.sequences

    @property
    def table_shapes(self) -> list[tuple[int, int]]:
        others = (len(each._fields) for each in (AttentionWork, RowInputs, SequenceInputs))
        tables = zip((_SHARED_FIELDS + 2 * self.groups, *others), self.table_sizes, strict=True)
        return [(fields, size + -size % _ALIGNMENT) for fields, size in tables]

    @property
    def words(self) -> int:
        return sum(fields * size for fields, size in self.table_shapes)


@dataclass(slots=True)
class Seat:
    """One sequence's part of the device's copy of the texts, which passes with a `Carry` use.

    Its first word is the position of the last token. The prediction and then the text follow.
    """

    start: int
    text: int  # the word of position 0. The prediction is at negative positions
    lookup_start: int
    uploaded: int  # up to this position

    def take_upload(self, text: DeviceText) -> tuple[int, list[int]]:
        """The tokens that the host has not yet sent, and the position of the first."""
        start, self.uploaded = self.uploaded, len(text.tokens)
        if start < 0:
            return start, [*text.prediction[: -start - 1], _SEPARATOR, *text.tokens]
        return start, text.tokens[start:]


class Seats:
    """Decides which words of the device's buffer belong to which sequence.

    The seat that was used longest ago is taken over. There are seats for two whole batches, so a
    sequence keeps its own from one step to the next. Otherwise its text is just uploaded again.
    """

    def __init__(self, limits: RuntimeLimits) -> None:
        self._count, self._slots = 2 * limits.sequences, limits.slots
        self._width = 2 * limits.slots + 2 * MAX_DRAFT_WIDTH
        self._seats: OrderedDict[DeviceText, Seat] = OrderedDict()
        self.words = self._count * self._width

    def of(self, text: DeviceText) -> Seat:
        if seat := self._seats.get(text):
            self._seats.move_to_end(text)
            return seat
        start = len(self._seats) * self._width
        if len(self._seats) == self._count:
            start = self._seats.popitem(last=False)[1].start
        lookup_start = -min(len(text.prediction) + 1, self._slots - 1)
        seat = self._seats[text] = Seat(start, start + self._slots, lookup_start, lookup_start)
        return seat


def heap_words(limits: RuntimeLimits, vocab: int, groups: int) -> int:
    """The size of the largest heap that a batch can need."""
    a_sequence = groups * limits.slots // PAGE_SIZE + 2 * (min(limits.slots, vocab) + MOST_BIASES)
    a_sequence += len(CarryRecord._fields) + 2 * limits.slots + 4 * MOST_REPEATS * MAX_DRAFT_WIDTH
    a_row = -(-vocab // 32) + 2 * max(min(limits.token_budget, vocab), MOST_CARRIED_ROWS)
    return limits.sequences * a_sequence + limits.token_budget * a_row


def views_of(buffer: Tensor, shape: StepShape) -> StepInputs:
    tables = []
    for (fields, padded), size in zip(shape.table_shapes, shape.table_sizes, strict=True):
        table, buffer = buffer[: fields * padded], buffer[fields * padded :]
        tables.append(table.view(fields, padded)[:, :size])
    positions, work, rows, sequences = tables
    by_row = RowInputs(*rows[:_FLOAT_FIELDS].view(torch.float32), *rows[_FLOAT_FIELDS:])
    by_position = PositionInputs(*positions[: _SHARED_FIELDS + 2])
    groups = positions[_SHARED_FIELDS:].unflatten(0, (-1, 2))
    rest = by_row, SequenceInputs(*sequences), buffer, shape.partial_rows
    return StepInputs(by_position, groups, AttentionWork(*work), *rest)


def pack(
    batch: ForwardBatch,
    plan: AttentionPlan,
    shape: StepShape,
    vocab: int,
    seats: Seats | None = None,
    states: int = 0,
) -> np.ndarray:
    positions, work, rows, sequences = tables = [np.zeros(s, np.int32) for s in shape.table_shapes]
    heap, pages = _Heap(), -(-batch.lengths // PAGE_SIZE)
    count, is_used = len(batch.input_ids), np.arange(batch.block_tables.shape[2]) < pages[:, None]
    positions[:_SHARED_FIELDS, :count] = (
        batch.input_ids,
        batch.is_mask,
        batch.gate,
        batch.loras,
        batch.positions,
        batch.window_ends,
        batch.visible_until,
        batch.visible_bits.astype(np.int32),
        batch.visible_bits >> 32,
        batch.lengths[batch.sequence],
        plan.splits.cumsum() - plan.splits,
        plan.splits,
    )
    groups = positions[_SHARED_FIELDS:].reshape(shape.groups, 2, -1)
    starts = [heap.add(own[is_used]) for own in batch.block_tables]
    groups[:, 0, :count], groups[:, 0, count:] = batch.slots, -1
    groups[:, 1, :count] = np.add.outer(starts, (pages.cumsum() - pages)[batch.sequence])
    work[:, : len(plan.work[0])] = plan.work
    _pack_rows(batch, rows[:, : len(batch.logit_indices)], heap, vocab)
    if seats:
        _pack_carries(batch, rows, heap, seats)
    if shape.sequences:
        own = batch.starts[:-1], np.diff(batch.starts), *batch.state_table(states).T
        sequences[:, : len(batch.lengths)] = own
    return np.concatenate([*tables, np.frombuffer(heap.bytes, np.int32)], axis=None)


class _Heap:
    def __init__(self) -> None:
        self.bytes = bytearray()

    def add(self, words: np.ndarray) -> int:
        """Append `words`, and return the index of the first."""
        return self.add_bytes(words.astype(np.int32, copy=False).tobytes())

    def add_bytes(self, words: bytes) -> int:
        start = len(self.bytes) // 4
        self.bytes += words
        return start


def _pack_rows(batch: ForwardBatch, table: np.ndarray, heap: _Heap, vocab: int) -> None:
    samplings = batch.samplings
    at: Any = RowInputs(*table)
    counts = [len(each.noise_keys) for each in samplings]
    options = b"".join(_options(each.sampler, each.logit_scale, vocab) for each in samplings)
    by_sequence = np.frombuffer(options, np.int32).reshape(len(samplings), -1)
    table[: by_sequence.shape[1]] = by_sequence.repeat(counts, 0).T
    words = b"".join(_noise_words(each.sampler, each.noise_keys) for each in samplings)
    at.multipliers[:], at.increments[:] = np.frombuffer(words, np.int32).reshape(-1, 2).T
    at.logit_indices[:] = batch.logit_indices
    end, mask_bytes = 0, -(-vocab // 32) * 4
    for sampling, count in zip(samplings, counts, strict=True):
        sampler, own = sampling.sampler, slice(end, end := end + count)
        for row, bits in enumerate(sampling.bitmasks[:count], own.start):
            if bits:
                at.bitmasks[row] = heap.add_bytes(bits.ljust(mask_bytes, b"\0")[:mask_bytes])
        if bias := sampler.request.logit_bias:
            bits_of = np.array(list(bias.values()), np.float32).view(np.int32)
            at.bias_starts[own] = heap.add(np.stack([list(bias), bits_of], 1))
            at.bias_sizes[own] = len(bias)
        if count and sampler.has_penalties:
            _pack_histories(sampling, RowInputs(*table[:, own]), heap, vocab)


def _options(sampler: Sampler, scale: float | None, vocab: int) -> bytes:
    """The leading fields of `RowInputs`, which all of a sequence's rows share."""
    r = sampler.request
    return _OPTIONS.pack(
        0 if sampler.is_greedy else r.temperature,
        r.top_p,
        r.min_p,
        r.repetition_penalty,
        r.presence_penalty,
        r.frequency_penalty,
        scale or 1,
        True,
        0,
        r.top_k if 0 < r.top_k < vocab else 0,
        max(r.top_logprobs, scale is not None),
        -1 if sampler.mask_id is None else sampler.mask_id,
        -1,
    )


def _noise_words(sampler: Sampler, keys: Sequence[int]) -> bytes:
    if sampler.is_greedy:
        return bytes(8 * len(keys))
    return b"".join(map(noise.key_bytes, repeat(sampler.seed), keys))


def _pack_carries(batch: ForwardBatch, table: np.ndarray, heap: _Heap, seats: Seats) -> None:
    at: Any = RowInputs(*table)
    records, first_rows, row = [], [], 0
    starts = batch.starts.tolist()
    for index, sampling in enumerate(batch.samplings):
        keys, sampler, carry = sampling.noise_keys, sampling.sampler, sampling.carry
        row += (rows := len(keys))
        if not carry:
            continue
        seat, first, end = seats.of(carry.text), starts[index], starts[index + 1]
        words = known = upload = upload_start = upload_size = 0
        if carry.slack and not sampler.is_greedy:
            every = range(keys[0] - carry.slack, keys[0] + rows)
            words = heap.add_bytes(_noise_words(sampler, every))
        is_verified = carry.action == Action.VERIFY
        if sampler.has_penalties and is_verified and batch.input_ids[end - 1] == ON_DEVICE:
            known, room = len(sampling.history), 2 * MOST_CARRIED_ROWS
            lists = heap.add(np.zeros(rows * room, np.int32)) + room * np.arange(rows)
            at.draft_starts[row - rows : row] = lists
        if not carry.is_ahead and carry.action != Action.REVEAL:
            upload_start, tokens = seat.take_upload(carry.text)
            upload, upload_size = heap.add(np.array(tokens, np.int32)), len(tokens)
        record = _RECORD.pack(
            carry.action,
            seat.start,
            seat.text,
            first,
            end - first,
            rows,
            carry.last,
            carry.slack,
            carry.offset,
            carry.quota,
            carry.threshold,
            carry.by_entropy,
            seat.lookup_start,
            carry.text.copies,
            words,
            known,
            upload,
            upload_start,
            upload_size,
        )
        first_rows.append(row - rows)
        records.append(heap.add_bytes(record))
    at.carries[first_rows] = records


def _pack_histories(sampling: SamplingRequest, at: RowInputs, heap: _Heap, vocab: int) -> None:
    """The token counts for penalties. Tokens outside a draft model's vocabulary are left out."""
    histories = [sampling.history_of(row) for row in range(len(sampling.noise_keys))]
    shared = np.array(min(histories, key=len), np.int64)
    seen, index = np.unique(shared, return_inverse=True)
    uses = np.bincount(index[sampling.sampler.prompt_length :], minlength=len(seen))
    entries = np.stack([seen, uses], 1)[seen < vocab]
    at.history_starts[:], at.history_sizes[:] = heap.add(entries), len(entries)
    answer = Counter(shared[sampling.sampler.prompt_length :].tolist())
    for row, history in enumerate(histories):
        if drafted := _with_totals(history[len(shared) :], answer, vocab):
            at.draft_starts[row], at.draft_sizes[row] = heap.add(np.array(drafted)), len(drafted)


def _with_totals(tokens: Sequence[int], earlier: Counter[int], vocab: int) -> list[tuple[int, int]]:
    return [(id_, earlier[id_] + uses) for id_, uses in Counter(tokens).items() if id_ < vocab]
