"""What every model has: its sizes from `config.json`, and a forward pass that can be traced."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, ClassVar, Self

from remask.errors import ModelError
from remask.models.families import Family
from remask.program.caches import SPARE_POSITIONS
from remask.program.ops import Attention, AttentionShape, Experts, Program, Routing, Value
from remask.program.rope import scaled_context
from remask.program.sharding import shard
from remask.program.tracer import Tracer

Config = Mapping[str, Any]
Fields = dict[str, Any]

# Every weight that a checkpoint may or may not have. If one layer has it, all must.
OPTIONAL_WEIGHTS = (
    "q_norm.weight",
    "k_norm.weight",
    "router_bias.weight",
    *(f"{module}.bias" for module in ("qkv", "out", "gate_up", "down")),
)


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """A model is a subclass in a file of this package. A manifest stores its `name` and fields."""

    name: ClassVar[str]
    # Its checkpoints as causal models, by `model_type`. A diffusion family names its model itself.
    layouts: ClassVar[Mapping[str, Family]] = {}
    defaults: ClassVar[Config] = {}  # what transformers assumes where a config is silent
    activation: ClassVar[str] = "silu"  # as a config names it
    norm_offset: ClassVar[float] = 0  # that is added to every norm's gains
    required: ClassVar[Sequence[str]] = ()  # as `optional`, but all of its checkpoints have them

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    max_positions: int
    eps: float
    tied: bool
    rope: dict[str, Any]
    windows: Sequence[int] = ()  # each layer's sliding window or 0; empty if no layer has one
    optional: Sequence[str] = ()  # weights that only some checkpoints have, such as `qkv.bias`

    @abstractmethod
    def forward(self, g: Tracer) -> Value:
        """From token ids to logits."""

    @classmethod
    @abstractmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        """All fields but the `sizes` that every config gives in the same way."""

    @classmethod
    def from_config(cls, config: Config) -> Self:
        config = {**cls.defaults, **config}
        given = config.get("hidden_activation") or config.get("hidden_act") or cls.activation
        if given != cls.activation:
            raise ModelError(f"unsupported activation {given}: only {cls.activation} is built")
        hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
        sizes: Fields = {
            "layers": size(config, "num_hidden_layers"),
            "hidden": hidden,
            "heads": heads,
            "kv_heads": size(config, "num_key_value_heads", heads),
            "head_dim": size(config, "head_dim", hidden // heads),
            "mlp": size(config, "intermediate_size"),
            "vocab": size(config, "vocab_size"),
            "max_positions": scaled_context(config, size(config, "max_position_embeddings")),
            "eps": float(config.get("rms_norm_eps") or 1e-6),
            "tied": bool(config.get("tie_word_embeddings")),
        }
        try:
            return cls(**sizes | cls.own_fields(config, sizes))
        except KeyError as error:
            raise ModelError(f"config.json needs {error}") from None

    def tracer(self, adapter: Container[str] = ()) -> Tracer:
        positions, present = self.max_positions + SPARE_POSITIONS, {*self.optional, *self.required}
        return Tracer(self.eps, positions, present, adapter, self.norm_offset)

    def trace(self, adapter: Container[str] = (), taps: Sequence[int] = ()) -> Program:
        """`adapter` has the names of an adapter's weights, and `taps` a draft head's layers."""
        return (g := self.tracer(adapter)).finish(self.forward(g), taps)

    def attention_shape(self, layer: int, scale: float | None = None) -> AttentionShape:
        window = self.windows[layer] if self.windows else 0
        scale = self.head_dim**-0.5 if scale is None else scale
        return AttentionShape(self.heads, self.kv_heads, self.head_dim, scale, window)

    @cached_property
    def program(self) -> Program:
        """Without an adapter or taps. All that follows is derived from it."""
        return self.trace()

    def on_a_rank(self, ranks: int) -> Program:
        """`program`, as the last of this many ranks has it. No other rank's share is larger."""
        if ranks not in self._shards:
            self._shards[ranks] = shard(self.program, ranks - 1, ranks)
        return self._shards[ranks]

    def tensor_parallel_sizes(self) -> Iterator[int]:
        for ranks in (each for each in range(1, self.heads + 1) if not self.heads % each):
            with suppress(ModelError):
                self.on_a_rank(ranks)
                yield ranks

    @cached_property
    def _shards(self) -> dict[int, Program]:
        return {}

    @cached_property
    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        """Those that FP8 and int4 quantise, by names such as `layers.3.qkv`."""
        every = self.program.matrices.items()
        return {name: shape for name, shape in every if name.startswith("layers.")}

    @cached_property
    def parameters(self) -> int:
        """Those of the matrices, which are all but a few."""
        ends = self.vocab * self.hidden * (1 if self.tied else 2)
        return sum(map(prod, self.layer_matrices.values())) + ends + self.per_layer_parameters

    @property
    def per_layer_parameters(self) -> int:
        """Those of the tables besides the embedding."""
        return sum(map(prod, self.program.tables.values())) - self.vocab * self.hidden

    @property
    def expert_parameters(self) -> int:
        return sum(prod(s) for name, s in self.layer_matrices.items() if ".experts." in name)

    @property
    def active_parameters(self) -> int:
        return self.parameters - self.program.idle_parameters - self.per_layer_parameters

    @cached_property
    def experts(self) -> Routing | None:
        return next((op.routing for op in self.program.ops if isinstance(op, Experts)), None)

    @property
    def self_conditioning(self) -> bool:
        """Whether a denoising pass also takes the last one's distributions."""
        return bool(self.program.inputs)

    @cached_property
    def cache_values_per_token(self) -> int:
        """Those that attention reads, for a token within every window."""
        ops = self.program.ops
        return sum(2 * op.cache.width for op in ops if isinstance(op, Attention))


@dataclass(frozen=True, kw_only=True)
class Head(Architecture):
    """A drafter that reads its target's hidden states, and shares its target's block tables."""

    tapped_layers: Sequence[int] = ()  # the target's, whose outputs are joined in this order

    @abstractmethod
    def write_context(self, g: Tracer) -> None:
        """From the input `FEATURES` to the KV cache, for each position that the target runs."""

    def context(self) -> Program:
        self.write_context(g := self.tracer())
        return g.finish(None, is_head=True)

    def trace(self, adapter: Container[str] = (), taps: Sequence[int] = ()) -> Program:
        return (g := self.tracer()).finish(self.forward(g), is_head=True)


def size(config: Config, key: str, default: int | None = None) -> int:
    value = config.get(key) or default
    if not isinstance(value, int) or value <= 0:
        raise ModelError(f"config.json needs a positive integer for {key}, not {value!r}")
    return value


def attention_layers(config: Config, layers: int, other: str) -> list[int]:
    """Those of a hybrid's `layer_types` that are `full_attention`. The rest must be `other`."""
    kinds = config["layer_types"]
    full = [index for index, kind in enumerate(kinds) if kind == "full_attention"]
    if not full or not len(kinds) == len(full) + kinds.count(other) == layers:
        raise ModelError(
            f"config.json needs {other} or full_attention for each layer in layer_types, and "
            "the latter at least once"
        )
    return full


def read_windows(config: Config, layers: int, window: int, full_every: int = 0) -> list[int]:
    """By `layer_types`, or else in all layers but each `full_every`-th."""
    slides = [not full_every or bool((layer + 1) % full_every) for layer in range(layers)]
    if kinds := config.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in kinds]
        if sum(slides) + kinds.count("full_attention") != layers or len(kinds) != layers:
            raise ModelError(
                f"config.json needs full_attention or sliding_attention for each of its {layers} "
                "layers in layer_types"
            )
    return [window * each for each in slides] if window and any(slides) else []
