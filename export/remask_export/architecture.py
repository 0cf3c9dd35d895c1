"""The shape of a dense transformer, as read from `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from remask_export.errors import ModelError
from remask_export.rope import read_rope

SLIDING_REFUSAL = (
    "sliding-window attention is supported only for Qwen2ForCausalLM and Qwen3ForCausalLM, "
    "as the causal family"
)

_SLIDING_ARCHITECTURES = (["Qwen2ForCausalLM"], ["Qwen3ForCausalLM"])
_SLIDING_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}  # those of transformers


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

    def __post_init__(self) -> None:
        object.__setattr__(self, "windows", tuple(self.windows))  # a manifest holds a list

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
            windows=_read_windows(config, size("num_hidden_layers")),
        )

    def window_of(self, layer: int) -> int:
        """The layer's sliding window, or 0 if it attends to the whole context."""
        return self.windows[layer] if self.windows else 0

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


def _read_windows(config: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    """As in transformers, `layer_types` takes precedence over `max_window_layers`."""
    kinds, is_enabled = config.get("layer_types"), config.get("use_sliding_window")
    if not is_enabled and "sliding_attention" not in (kinds or ()):
        return ()
    if config.get("architectures") not in _SLIDING_ARCHITECTURES:
        raise ModelError(SLIDING_REFUSAL)
    window, first = (config.get(key, default) for key, default in _SLIDING_DEFAULTS.items())
    if kinds is None:
        if not isinstance(first, int):
            raise ModelError(f"config.json needs an integer for max_window_layers, not {first!r}")
        slides = [window is not None and layer >= first for layer in range(layers)]
    else:
        slides = [kind == "sliding_attention" for kind in kinds]
        if sum(slides) + kinds.count("full_attention") != layers or len(kinds) != layers:
            raise ModelError(
                f"config.json needs full_attention or sliding_attention for each of its {layers} "
                "layers in layer_types"
            )
    if not any(slides):
        return ()
    if not is_enabled or not isinstance(window, int) or window <= 0:
        raise ModelError(
            "config.json has sliding-window layers, so it needs use_sliding_window and a positive "
            "integer for sliding_window"
        )
    return tuple(window if is_sliding else 0 for is_sliding in slides)
