"""The tensors that kernels share with their references. Integers are int32."""

from enum import Flag, auto
from typing import NamedTuple

import torch
from torch import Tensor

from remask.program.ops import Routing

FP8 = torch.float8_e4m3fn
SMALLEST_PEAK = 1e-10  # so that a row of zeros has a scale to divide by

LONGEST_MATCH = 32  # n-gram lookup compares this many tokens at most
SHORTEST_SPLIT = 128  # attention splits a context into parts of at least this many slots
SPLITS_AN_OCTAVE = 8  # and a long context into this many between two powers of two
GATED_BLOCK = 64  # outputs of a gated product that one program computes. They share an FP8 scale
_QUERY_ROWS = 64  # the fewest that Hopper's matrix instruction takes


class Form(Flag):
    """What the next matrix product needs of its input."""

    PLAIN = auto()
    FP8 = auto()


class Activations(NamedTuple):
    values: Tensor | None = None  # [positions, width]
    codes: Tensor | None = None  # the same in FP8
    scales: Tensor | None = None  # [positions, blocks], fp32: values = codes * scales
    block: int = 0  # values of a row that share a scale; 0 for all

    @classmethod
    def empty(cls, like: Tensor, width: int, form: Form, block: int = 0) -> "Activations":
        values = like.new_empty(len(like), width) if Form.PLAIN in form else None
        if Form.FP8 not in form:
            return cls(values)
        codes, blocks = like.new_empty(len(like), width, dtype=FP8), -(-width // (block or width))
        return cls(values, codes, like.new_empty(len(like), blocks, dtype=torch.float32), block)

    @property
    def tensors(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        return self.values, self.codes, self.scales

    @property
    def operand(self) -> Tensor:
        """The codes if there are any, and else the values."""
        either = self.values if self.codes is None else self.codes
        assert either is not None
        return either


class Pending(NamedTuple):
    """`(x + addend)[rows]`, not yet computed. The norm kernel computes it as it reads its input."""

    x: Tensor
    addend: Tensor | None = None
    rows: Tensor | None = None

    def computed(self) -> Tensor:
        total = self.x if self.addend is None else self.x + self.addend
        return total if self.rows is None else total.index_select(0, self.rows)


class PositionInputs(NamedTuple):
    """An entry for each position of a `ForwardBatch`, and then zeros to the end of its bucket."""

    input_ids: Tensor
    is_mask: Tensor
    gate: Tensor
    loras: Tensor
    positions: Tensor
    window_ends: Tensor
    visible_until: Tensor
    low_bits: Tensor  # the two halves of `visible_bits`
    high_bits: Tensor
    lengths: Tensor  # of its sequence
    first_partials: Tensor  # its first row among attention's partial results
    splits: Tensor  # how many of those rows it has
    # These two are for one cache group:
    slots: Tensor  # in the pool; -1 for padding, which is not written
    tables: Tensor  # where its sequence's block table starts in the heap


class AttentionWork(NamedTuple):
    """An entry for each tile of one sequence's positions, and each split of that tile's context.

    Tiles with several splits come first. `key_ends` may lie past the end of the sequence.
    """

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


class SequenceInputs(NamedTuple):
    """An entry for each sequence, if the model has recurrent state."""

    firsts: Tensor  # its first position in the batch
    counts: Tensor  # 0 for padding
    # The fields of `StateUpdate`:
    sources: Tensor
    starts: Tensor
    targets: Tensor
    folds: Tensor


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
    groups: Tensor  # [cache groups, 2, positions]: each group's `slots` and `tables`
    work: AttentionWork
    by_row: RowInputs
    by_sequence: SequenceInputs
    heap: Tensor  # all that varies in length: block tables, grammar bits and histories
    partial_rows: int  # the most rows of partial results that attention can need

    def in_group(self, group: int) -> "StepInputs":
        """The inputs for a layer of this cache group. Without this call they are for the first."""
        slots, tables = self.groups[group]
        return self._replace(by_position=self.by_position._replace(slots=slots, tables=tables))


class RopeWeights(NamedTuple):
    query_tables: tuple[Tensor, Tensor]  # cosines and sines, [positions, head_dim / 2]
    key_tables: tuple[Tensor, Tensor]
    query_gains: Tensor | None  # of the QK norms, if the model has them
    key_gains: Tensor | None
    eps: float
    value_norm: bool = False


class Router(NamedTuple):
    experts: Routing
    bias: Tensor | None  # fp32, as the gains are
    gains: Tensor | None


class Cache(NamedTuple):
    """One layer's part of the KV cache."""

    keys: Tensor  # [slots, kv_heads, head_dim]
    values: Tensor
    scales: Tensor | None = None  # in FP8: [kv_heads, 2] in fp32, of the keys and of the values


class Rope(NamedTuple):
    weights: RopeWeights
    cache: Cache
    inputs: PositionInputs
    writes: bool = True  # otherwise there are only queries


class DeltaLayer(NamedTuple):
    """The weights of a `GatedDelta`, and its part of the states."""

    taps: Tensor
    rates: Tensor  # in fp32, as the bias is
    bias: Tensor
    matrices: Tensor  # [states, heads, key_size, value_size] in fp32
    logs: Tensor  # [states, rows, width]


class Weights(NamedTuple):
    """A matrix [out, in], or one for each expert along a further first axis.

    FP8 codes have fp32 `scales` [1, out]. With 4-bit codes `weight` is uint8 [out, in / 2], and
    byte i holds inputs i and i + in / 2. `scales` is then int32 [groups, out], for equal groups of
    adjacent inputs: the bits of an fp32 scale, with the zero point in the lowest four. In MXFP4
    it is uint8 [groups, out], and holds each scale's exponent.
    """

    weight: Tensor
    scales: Tensor | None = None

    @property
    def has_four_bits(self) -> bool:
        return self.weight.dtype == torch.uint8

    @property
    def form(self) -> Form:
        return Form.PLAIN if self.scales is None or self.has_four_bits else Form.FP8


class Epilogue(NamedTuple):
    """What a product does to its sums, in this order. It takes an activation or RoPE, not both."""

    dtype: torch.dtype
    bias: Tensor | None = None  # [out]
    addend: Tensor | None = None  # [positions, out]
    activation: str = ""  # an `Activation`. Each row has its gates and then its ups
    form: Form = Form.PLAIN  # of the activation's result
    rope: Rope | None = None  # keys and values go to the cache, and the result is the queries


class Tiles(NamedTuple):
    """How a product is divided among programs. No bit of its result depends on this."""

    rows: int
    # With these counters, which start and end at 0, each split of the inputs gets a program.
    arrivals: Tensor | None = None


def query_rows(group: int) -> int:
    """The rows of an attention tile: positions times the `group` query heads of one KV head."""
    return max(_QUERY_ROWS, 1 << (group - 1).bit_length())
