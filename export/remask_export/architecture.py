"""The shape of a transformer, as read from `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from remask_export.bodies import DEFAULTS, read_body
from remask_export.errors import ModelError
from remask_export.experts import Experts, read_experts
from remask_export.rope import scaled_context


class Heads(NamedTuple):
    """Those of one layer."""

    kv_heads: int
    size: int
    rope_tables: str  # the start of their names


@dataclass(frozen=True)
class Architecture:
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
    windows: tuple[int, ...] = ()  # each layer's sliding window or 0; empty if no layer has one
    experts: Experts | None = None
    # Some `layers` can have their own `kv_heads`, `head_dim` and `rope`.
    other_layers: dict[str, Any] | None = None
    gelu: bool = False  # in its tanh form, in place of SiLU
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # None for one over the root of the head size
    value_norm: bool = False  # an RMSNorm with no gains, on each head's values
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    self_conditioning: bool = False  # a denoising pass also takes the last one's distributions
    # The exporter folds these two into the norms' gains.
    norm_offset: float = 0.0  # that is added to every gain
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "windows", tuple(self.windows))  # a manifest holds a list
        if isinstance(self.experts, dict):
            object.__setattr__(self, "experts", Experts(**self.experts))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        def size(key: str, default: int | None = None) -> int:
            value = config.get(key) or default
            if not isinstance(value, int) or value <= 0:
                raise ModelError(f"config.json needs a positive integer for {key}, not {value!r}")
            return value

        config = {**DEFAULTS.get(str(config.get("model_type")), {}), **config}
        hidden, heads = size("hidden_size"), size("num_attention_heads")
        experts = read_experts(config, size("num_hidden_layers"))
        all_sparse = experts.width if experts and not experts.dense_layers else None
        usual = {
            "layers": size("num_hidden_layers"),
            "hidden": hidden,
            "heads": heads,
            "kv_heads": size("num_key_value_heads", heads),
            "head_dim": size("head_dim", hidden // heads),
            "mlp": size("intermediate_size", all_sparse),
            "vocab": size("vocab_size"),
            "max_positions": scaled_context(config, size("max_position_embeddings")),
            "eps": float(config.get("rms_norm_eps") or 1e-6),
            "tied": bool(config.get("tie_word_embeddings")),
            "experts": experts,
        }
        return cls(**read_body(config, usual))

    def window_of(self, layer: int) -> int:
        """The layer's sliding window, or 0 if it attends to the whole context."""
        return self.windows[layer] if self.windows else 0

    def heads_of(self, layer: int) -> Heads:
        if (other := self.other_layers) and layer in other["layers"]:
            return Heads(other["kv_heads"], other["head_dim"], "rope.other.")
        return Heads(self.kv_heads, self.head_dim, "rope.")

    @property
    def has_llamas_arithmetic(self) -> bool:
        """Apart from windows and experts."""
        changed = (
            self.other_layers or self.gelu or self.attention_scale or self.embedding_scale != 1
        )
        return not changed and "partial_rotary_factor" not in self.rope

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer not in self.experts.dense_layers

    def matrices(self, layer: int) -> dict[str, tuple[int, int]]:
        """The [out, in] shape of each of a layer's matrices, but for its router and experts."""
        kv_heads, size, _ = self.heads_of(layer)
        width = self.experts.shared_width if self.experts and self.is_sparse(layer) else self.mlp
        return {
            "qkv": ((self.heads + 2 * kv_heads) * size, self.hidden),
            "out": (self.hidden, self.heads * size),
            **(self.mlp_matrices(width) if width else {}),
        }

    def mlp_matrices(self, width: int) -> dict[str, tuple[int, int]]:
        return {"gate_up": (2 * width, self.hidden), "down": (self.hidden, width)}

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The matrices of each layer of a dense model."""
        return self.matrices(0)

    @cached_property
    def layer_matrices(self) -> dict[str, tuple[int, int]]:
        """All that can be quantised, by names such as `layers.3.qkv`. Routers are not."""
        shapes: dict[str, tuple[int, int]] = {}
        for layer in range(self.layers):
            own = self.matrices(layer)
            if self.experts and self.is_sparse(layer):
                of_one = self.mlp_matrices(self.experts.width).items()
                own |= {f"experts.{n}.{m}": s for n in range(self.experts.count) for m, s in of_one}
            shapes |= {f"layers.{layer}.{module}": shape for module, shape in own.items()}
        return shapes

    @property
    def parameters(self) -> int:
        """Those of the matrices, which are all but a few."""
        layers = sum(outputs * inputs for outputs, inputs in self.layer_matrices.values())
        return layers + self.vocab * self.hidden * (1 if self.tied else 2)

    @property
    def active_parameters(self) -> int:
        """Without the experts that a position does not choose."""
        if not (e := self.experts):
            return self.parameters
        sparse_layers = sum(map(self.is_sparse, range(self.layers)))
        return self.parameters - sparse_layers * (e.count - e.chosen) * 3 * e.width * self.hidden

    @property
    def cache_width(self) -> int:
        """Room for one token's keys in any layer, and the same for its values."""
        return max(count * size for count, size, _ in map(self.heads_of, range(self.layers)))

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.cache_width
