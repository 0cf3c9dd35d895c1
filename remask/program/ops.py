"""The operators, and the flat list of them that a model is traced into.

A runtime implements operators, and knows no model. Each operator has one output, and names its
weights as a bundle does. They are coarse, so that no runtime needs a pass that fuses them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from remask.program.caches import Cache, CacheLayout, StateShape
from remask.program.rope import RopeTable

# GELU is in its tanh form. "clamped" is gpt-oss's SwiGLU. It cuts the gate off above the limit and
# the up on both sides, and gives `gate * sigmoid(slope * gate) * (up + 1)`.
Activation = Literal["silu", "gelu", "clamped"]
CLAMP_LIMIT, CLAMP_SLOPE = 7.0, 1.702

CONDITIONING = "conditioning"  # an input: the last pass's mean embeddings or hidden state
FEATURES = "features"  # a target's output, and the input of its draft head's context
LOGITS = "logits"


@dataclass(frozen=True, eq=False)
class Value:
    """[positions, width], in the type of the bundle's activations."""

    name: str
    width: int
    per_row: bool = False  # it has a row for each row of logits, and not for each position
    is_fp32: bool = False


class Weight(NamedTuple):
    """A weight, and how the exporter makes it from a checkpoint's tensors."""

    shape: tuple[int, ...]  # a matrix is [out, in]
    source: str  # its entry in the family's table of tensor names
    numbers: tuple[int, ...] = ()  # the layer and the expert, which those names hold
    is_fp32: bool = False  # whatever the bundle's precision
    offset: float = 0  # the checkpoint's values become (value + offset) * factor
    factor: float = 1
    order: np.ndarray | None = None  # of its rows


@dataclass(frozen=True)
class Routing:
    """Each position goes to the `chosen` experts with the highest score plus bias.

    Their scores are their shares of the output.
    """

    count: int
    chosen: int
    width: int  # of each expert's MLP
    sigmoid: bool = False  # gives the scores, in place of a softmax
    normalise: bool = False  # the chosen scores, to a sum of 1
    scale: float = 1.0  # on the shares
    # Experts are chosen only from the groups whose two best scores have the highest sums.
    groups: int = 1
    chosen_groups: int = 1


class AttentionShape(NamedTuple):
    """One layer's heads, and what they attend to."""

    heads: int
    kv_heads: int
    size: int
    scale: float  # on the scores
    window: int = 0  # 0 for the whole context
    value_norm: bool = False  # an RMSNorm with no gains, on each head's values
    is_causal: bool = False  # `visible_until` reaches no further than the position itself
    skips_first: bool = False  # in a draft head, no later position sees the text's first


@dataclass(frozen=True, eq=False)
class Op:
    out: Value
    inputs: tuple[Value, ...]

    @cached_property
    def method(self) -> str:
        """A backend is a class with a method for each operator, such as `logit_rows`."""
        return re.sub(r"\B([A-Z])", r"_\1", type(self).__name__).lower()


@dataclass(frozen=True, eq=False)
class Embed(Op):
    """Each token's row of `table`, or `mask_row` for an adapter's mask, times `scale`."""

    table: str
    mask_row: str | None
    scale: float
    first_row: int | None = None  # if the ranks each hold some of the table's rows
    takes_images: bool = False  # a position in an image gets the batch's embedding instead


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """`add + activation(W norm(x) + bias)`, where `inputs` is x and then any `add`.

    With an activation, W has the gates and then the ups, and the result is activation(gate) * up.
    """

    name: str  # W is `NAME.weight`
    bias: str | None
    norm: str | None  # the gains of an RMSNorm
    eps: float
    activation: Activation | None
    # Where the batch's `gate` is set, `adapter.NAME.b` times `adapter.NAME.a` is added to W.
    has_adapter: bool
    is_exact: bool  # it is computed in fp32 and never quantised, as a router's is

    @property
    def shape(self) -> tuple[int, int]:
        return self.out.width * (2 if self.activation else 1), self.inputs[0].width


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """`add + RMSNorm(x) * gains`, where `inputs` is x and then any `add`."""

    gains: str | None
    eps: float
    size: int  # each run of this many columns is normed by itself, with the same gains


@dataclass(frozen=True, eq=False)
class Attention(Op):
    """Norms and rotates queries and keys, writes the keys and values to `cache`, and attends.

    The input has the queries, the keys and the values. With no query heads, it only writes.
    """

    shape: AttentionShape
    cache: Cache
    query_rope: tuple[str, str]  # cosines and sines
    key_rope: tuple[str, str]
    query_norm: str | None
    key_norm: str | None
    eps: float
    sinks: str | None  # each head's score for one more key, whose value is zero
    first_kv_head: int = 0  # among the whole model's, in one rank's program
    rope_axes: tuple[int, ...] = ()  # for M-RoPE, which of the batch's `rope_shifts` each pair adds


@dataclass(frozen=True, eq=False)
class SharedAttention(Attention):
    """Its input has only queries. They attend to the `cache` that an earlier layer has written."""


@dataclass(frozen=True, eq=False)
class GatedDelta(Op):
    """Gated DeltaNet. `inputs` is the queries, keys and values, and then each head's b and its a.

    The first input goes through a causal convolution and SiLU. Each query and key is then divided
    by its length, and each query also by the root of its size. A head's matrix S takes one step for
    each position, with beta = sigmoid(b) and alpha = exp(-exp(`rates`) * softplus(a + `bias`)):

        S = alpha S;  S += k (beta (v - Sᵀk))ᵀ;  output = Sᵀq

    Like `Conv`, it takes only chains. `StateUpdate` in forward.py says what a pass keeps of it.
    """

    shape: StateShape
    index: int  # among the layers of a state
    taps: str  # [channels, 1, taps]. The last weighs the position itself
    rates: str
    bias: str


@dataclass(frozen=True, eq=False)
class BlockConv(Op):
    """DFlash 2's causal convolution, which sees only the positions of the sequence's own pass.

    `inputs` is x and d, which is [positions, taps * groups]. The position `tap` places back is
    weighed by `base[side, tap, channel] + d[tap, the channel's group]`.
    """

    base: str
    side: int
    taps: int


@dataclass(frozen=True, eq=False)
class Conv(Op):
    """A causal convolution of each channel, over its inputs as `cache` holds them.

    The last of `taps`, which is [channels, 1, `cache.window`], weighs the position itself. Slots
    must equal positions, so a pass can have a chain of drafts, but no tree and no masks.
    """

    taps: str
    cache: Cache


@dataclass(frozen=True, eq=False)
class Experts(Op):
    """The chosen experts' MLPs, summed by their shares. `inputs` is x and the router's logits."""

    name: str  # an expert's matrices are `NAME.N.gate_up` and `NAME.N.down`
    routing: Routing
    activation: Activation
    bias: str | None  # on the scores, only for choosing
    gains: str | None  # on each expert's share
    has_biases: bool  # each matrix M then has `M.bias`
    held: range | None = None  # in one rank's program, the only experts that count

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        width, hidden = self.routing.width, self.out.width
        own = {"gate_up": (2 * width, hidden), "down": (hidden, width)}
        experts = self.held or range(self.routing.count)
        return {f"{self.name}.{n}.{module}": own[module] for n in experts for module in own}


@dataclass(frozen=True, eq=False)
class Pointwise(Op):
    """Of inputs x and y:

    add: x + y. mul: x * y. scale: x * constant. softcap: constant * tanh(x / constant).
    select: x where the batch's `gate` is set, and y elsewhere. gate_gains: x * weight[gate].
    """

    kind: Literal["add", "mul", "scale", "softcap", "select", "gate_gains"]
    constant: float = 0
    weight: str | None = None


@dataclass(frozen=True, eq=False)
class Gated(Op):
    """`x * activation(y)`, of inputs x and y. A y with one column scales whole rows."""

    activation: Activation | Literal["sigmoid"]


@dataclass(frozen=True, eq=False)
class Columns(Op):
    """The inputs side by side, from column `start` on, for as many as the output is wide."""

    start: int


@dataclass(frozen=True, eq=False)
class LogitRows(Op):
    """The positions whose logits are wanted."""


@dataclass(frozen=True, eq=False)
class AllReduce(Op):
    """`add` plus the sum of all ranks' x, where `inputs` is x and then any `add`."""


@dataclass(frozen=True, eq=False)
class AllGather(Op):
    """All ranks' inputs side by side, for as many columns as the output is wide."""


class Slice(NamedTuple):
    """A part of one of the bundle's weights."""

    source: str
    rows: np.ndarray | slice = slice(None)
    columns: slice = slice(None)


class Selection(NamedTuple):
    """How a draft head's output becomes tokens. A row has its logits, and then its hidden state h.

    The rows of a block are taken in turn. With the token a before a row, token b's score is its
    logit plus `sum(predecessors[a] * (projection h) * successors[b])`. That is DFlash 2's selector
    and, with no projection, DSpark's Markov head. All but the sizes are names of weights.
    """

    rows: int  # of a block
    width: int  # of the logits
    skips_anchor: bool = False  # the rows start after the block's first position
    id_offsets: str | None = None  # in a reduced vocabulary, logit i is token i + `id_offsets[i]`
    predecessors: str | None = None
    successors: str | None = None
    projection: str | None = None
    top_k: int = 0  # only this many of the highest logits can be chosen; 0 for all
    # The chance that a row's token is accepted is the sigmoid of this layer's output. Its input is
    # h and then, if it is that wide, `predecessors[a]`.
    confidence: str | None = None
    confidence_bias: str | None = None

    @property
    def weights(self) -> list[str]:
        return [each for each in self if isinstance(each, str)]


@dataclass(frozen=True, eq=False)
class Program:
    ops: tuple[Op, ...]
    inputs: tuple[Value, ...]  # besides the batch. `CONDITIONING` is fp32
    outputs: Mapping[str, Value]  # `LOGITS`, and `FEATURES` if a draft head reads the model
    weights: Mapping[str, Weight] = field(repr=False)
    ropes: Mapping[str, RopeTable] = field(repr=False)  # weights that are computed
    layout: CacheLayout = field(repr=False)
    selection: Selection | None = None  # without one, each row of `LOGITS` is sampled as it is
    slices: Mapping[str, Slice] = field(default_factory=dict, repr=False)  # see sharding.py

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The shapes of all that can be quantised, by names such as `layers.3.qkv`."""
        shapes: dict[str, tuple[int, int]] = {}
        for op in self.ops:
            if isinstance(op, Experts):
                shapes |= op.matrices
            elif isinstance(op, Linear) and not op.is_exact:
                shapes[op.name] = op.shape
        return shapes

    @cached_property
    def last_uses(self) -> dict[Value, int]:
        """The index of the last operator that reads each value. An output outlives them all."""
        uses = {value: index for index, op in enumerate(self.ops) for value in op.inputs}
        return uses | dict.fromkeys(self.outputs.values(), len(self.ops))

    @cached_property
    def tables(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights of which a position reads one row. The embedding is first."""
        return {op.table: self.weights[op.table].shape for op in self.ops if isinstance(op, Embed)}

    @property
    def idle_parameters(self) -> int:
        """Those of the experts that a position does not choose."""
        sparse = [(op.routing, op.out.width) for op in self.ops if isinstance(op, Experts)]
        return sum((e.count - e.chosen) * 3 * e.width * hidden for e, hidden in sparse)

    @property
    def takes_only_chains(self) -> bool:
        """It can verify a chain of drafts, but no tree, and can't take an adapter's masks."""
        return any(isinstance(op, Conv | GatedDelta) for op in self.ops)

    def lacking(self, backend: type) -> list[str]:
        """The names of its operators that a backend has no method for."""
        return sorted({type(op).__name__ for op in self.ops if not hasattr(backend, op.method)})
