"""The shape of a dense transformer, as read from `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from remask_export.errors import ModelError
from remask_export.rope import read_rope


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

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        def size(key: str, default: int | None = None) -> int:
            value = config.get(key) or default
            if not isinstance(value, int) or value <= 0:
                raise ModelError(f"config.json needs a positive integer for {key}, not {value!r}")
            return value

        _refuse_other_bodies(config)
        hidden, heads = size("hidden_size"), size("num_attention_heads")
        return cls(
            layers=size("num_hidden_layers"),
            hidden=hidden,
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_dim=size("head_dim", hidden // heads),
            mlp=size("intermediate_size"),
            vocab=size("vocab_size"),
            max_positions=size("max_position_embeddings"),
            eps=float(config.get("rms_norm_eps") or 1e-6),
            tied=bool(config.get("tie_word_embeddings")),
            rope=read_rope(config),
        )

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The [out, in] shape of each matrix of a layer."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden),
            "out": (self.hidden, self.heads * self.head_dim),
            "gate_up": (2 * self.mlp, self.hidden),
            "down": (self.hidden, self.mlp),
        }

    @property
    def parameters(self) -> int:
        """Those of the matrices, which are all but a few."""
        layer = sum(outputs * inputs for outputs, inputs in self.projections.values())
        return self.layers * layer + self.vocab * self.hidden * (1 if self.tied else 2)

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


def _refuse_other_bodies(config: Mapping[str, Any]) -> None:
    if config.get("quantization_config"):
        raise ModelError("quantised checkpoints are unsupported: use the bf16 original")
    if config.get("hidden_act", "silu") != "silu":
        raise ModelError(f"unsupported activation {config['hidden_act']}: only silu is built")
    if config.get("use_sliding_window") or "sliding_attention" in (config.get("layer_types") or ()):
        raise ModelError("sliding-window attention is unsupported")
