"""The tensors that kernels share with their references. Integers are int32."""

from enum import Flag, auto
from typing import NamedTuple

import torch
from torch import Tensor

from remask_export.experts import Experts

FP8 = torch.float8_e4m3fn
SMALLEST_PEAK = 1e-10  # so that a row of zeros has a scale to divide by

LONGEST_MATCH = 32  # n-gram lookup compares this many tokens at most
KEY_BLOCK = 64  # slots that attention reads at once. A context is split at multiples of this
_QUERY_ROWS = 64  # the fewest that Hopper's matrix instruction takes


class Form(Flag):
    """What the next matrix product needs of its input."""

    PLAIN = auto()
    FP8 = auto()


class Activations(NamedTuple):
    values: Tensor | None = None  # [positions, width]
    codes: Tensor | None = None  # the same in FP8
    scales: Tensor | None = None  # [positions, 1], fp32: values = codes * scales

    @classmethod
    def empty(cls, like: Tensor, width: int, form: Form) -> "Activations":
        values = like.new_empty(len(like), width) if Form.PLAIN in form else None
        if Form.FP8 not in form:
            return cls(values)
        codes = like.new_empty(len(like), width, dtype=FP8)
        return cls(values, codes, like.new_empty(len(like), 1, dtype=torch.float32))


class PositionInputs(NamedTuple):
    """An entry for each position of a `ForwardBatch`, and then zeros to the end of its bucket."""

    input_ids: Tensor
    is_mask: Tensor
    gate: Tensor
    positions: Tensor
    window_ends: Tensor
    slots: Tensor  # -1 for padding, which is not written
    visible_until: Tensor
    low_bits: Tensor  # the two halves of `visible_bits`
    high_bits: Tensor
    lengths: Tensor  # of its sequence
    tables: Tensor  # where its sequence's block table starts in the heap
    first_partials: Tensor  # its first row among attention's partial results
    splits: Tensor  # how many of those rows it has


class AttentionWork(NamedTuple):
    """An entry for each tile of one sequence's positions, and each split of that tile's context."""

    firsts: Tensor  # the tile's first position in the batch
    counts: Tensor  # 0 for padding
    split_indices: Tensor
    key_starts: Tensor
    key_ends: Tensor


class RowInputs(NamedTuple):
    """An entry for each row of logits. The first seven are fp32."""

    temperatures: Tensor  # 0 for greedy
    top_p: Tensor
    min_p: Tensor
    repetition: Tensor
    presence: Tensor
    frequency: Tensor
    logit_scales: Tensor
    is_live: Tensor  # 0 for padding
    logit_indices: Tensor
    top_k: Tensor  # 0 for all
    top_logprobs: Tensor
    mask_ids: Tensor  # a token that is never drawn, or -1
    bitmasks: Tensor  # where the grammar's bits start in the heap, or -1
    multipliers: Tensor  # the two words of `noise.key_words`
    increments: Tensor
    # Two lists of (token, its count in the answer) in the heap. The first is for the text that all
    # of a sequence's rows have seen. The second is for this row's drafts, and takes precedence.
    history_starts: Tensor
    history_sizes: Tensor
    draft_starts: Tensor
    draft_sizes: Tensor
    bias_starts: Tensor  # of a list of (token, the bits of its bias in fp32)
    bias_sizes: Tensor
    carries: Tensor  # in a sequence's first row, where its `CarryRecord` is in the heap; or 0


class CarryRecord(NamedTuple):
    """A `Carry` as words in the heap. Where a field is a place in the heap, 0 means none."""

    action: int
    seat: int  # the word of `texts` that holds the position of the sequence's last token
    text: int  # the word of `texts` that holds its first token
    first: int  # its first position in the batch
    positions: int
    rows: int
    last: int
    slack: int
    offset: int
    quota: int
    threshold: int  # the bits of an fp32
    by_entropy: int
    lookup_start: int  # n-gram lookup searches from this position, which is in the prediction
    copies: int  # and whether it goes on through the text
    noise: int = 0  # the heap has `noise.key_words` here, from `slack` keys before the first row's
    known: int = 0  # the penalties' history lacks the tokens from this position on, unless it is 0
    upload: int = 0  # the heap has `upload_size` tokens here, for the text at `upload_start`
    upload_start: int = 0
    upload_size: int = 0


class StepInputs(NamedTuple):
    by_position: PositionInputs
    work: AttentionWork
    by_row: RowInputs
    heap: Tensor  # all that varies in length: block tables, grammar bits and histories
    partial_rows: int  # a bound on those of all positions together


class RopeWeights(NamedTuple):
    query_tables: tuple[Tensor, Tensor]  # cosines and sines, [positions, head_dim / 2]
    key_tables: tuple[Tensor, Tensor]
    query_gains: Tensor | None  # of the QK norms, if the model has them
    key_gains: Tensor | None
    eps: float
    value_norm: bool = False


class Router(NamedTuple):
    experts: Experts
    bias: Tensor | None  # fp32, as the gains are
    gains: Tensor | None


class ExpertMatrices(NamedTuple):
    weights: Tensor  # [experts, out, in]
    scales: Tensor | None  # [experts, 1, out] in fp32, if they are in FP8


def query_rows(group: int) -> int:
    """A tile's positions times the `group` query heads that share one KV head, with padding."""
    return max(_QUERY_ROWS, 1 << (group - 1).bit_length())
