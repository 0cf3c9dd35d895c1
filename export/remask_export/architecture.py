"""The shape of a transformer, as read from `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from remask_export.errors import ModelError
from remask_export.experts import Experts, read_experts
from remask_export.rope import read_rope

SLIDING_REFUSAL = (
    "sliding-window attention is supported only for Qwen2ForCausalLM and Qwen3ForCausalLM, "
    "as the causal family, and for DiffusionGemma"
)

_SLIDING_ARCHITECTURES = (["Qwen2ForCausalLM"], ["Qwen3ForCausalLM"])
_SLIDING_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}  # those of transformers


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
    # The rest is DiffusionGemma's. Its layers with no window have their own `kv_heads`, `head_dim`
    # and `rope`.
    full_layers: dict[str, Any] | None = None
    gelu: bool = False  # in its tanh form, in place of SiLU
    embedding_scale: float = 1.0
    attention_scale: float | None = None  # None for one over the root of the head size
    value_norm: bool = False  # an RMSNorm with no gains, on each head's values
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    self_conditioning: bool = False  # a denoising pass also takes the last one's distributions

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

        is_gemma = config.get("model_type") == "diffusion_gemma_text"
        _refuse_other_activations(config, "gelu_pytorch_tanh" if is_gemma else "silu")
        hidden, heads = size("hidden_size"), size("num_attention_heads")
        experts = read_experts(config, size("num_hidden_layers"))
        if is_gemma:
            own = _diffusion_gemma(config, hidden)
        else:
            rope = read_rope(config, may_be_partial=bool(experts))
            own = {"rope": rope, "windows": _read_windows(config, size("num_hidden_layers"))}
        return cls(
            layers=size("num_hidden_layers"),
            hidden=hidden,
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_dim=size("head_dim", hidden // heads),
            mlp=size(
                "intermediate_size", experts.width if experts and not experts.dense_layers else None
            ),
            vocab=size("vocab_size"),
            max_positions=size("max_position_embeddings"),
            eps=float(config.get("rms_norm_eps") or 1e-6),
            tied=bool(config.get("tie_word_embeddings")),
            experts=experts,
            **own,
        )

    def window_of(self, layer: int) -> int:
        """The layer's sliding window, or 0 if it attends to the whole context."""
        return self.windows[layer] if self.windows else 0

    def heads_of(self, layer: int) -> Heads:
        if (full := self.full_layers) and not self.window_of(layer):
            return Heads(full["kv_heads"], full["head_dim"], "rope.full.")
        return Heads(self.kv_heads, self.head_dim, "rope.")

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


def _refuse_other_activations(config: Mapping[str, Any], built: str) -> None:
    if (given := config.get("hidden_act") or config.get("hidden_activation") or built) != built:
        raise ModelError(f"unsupported activation {given}: only {built} is built")


def _diffusion_gemma(config: Mapping[str, Any], hidden: int) -> dict[str, Any]:
    """A config that transformers has saved again has the full layers' sizes layer by layer."""
    try:
        kinds, saved = config["layer_types"], config.get("per_layer_config") or {}
        full = {
            "num_key_value_heads": config.get("num_global_key_value_heads")
            or config["num_key_value_heads"],
            "head_dim": config.get("global_head_dim") or config["head_dim"],
            **next(iter(saved.values()), {}),
        }
        sliding, whole = (
            read_rope({"rope_parameters": config["rope_parameters"][kind]})
            for kind in ("sliding_attention", "full_attention")
        )
        return {
            "rope": sliding,
            "windows": [config["sliding_window"] * (kind == "sliding_attention") for kind in kinds],
            "full_layers": {
                "kv_heads": full["num_key_value_heads"],
                "head_dim": full["head_dim"],
                "rope": whole,
            },
            "embedding_scale": hidden**0.5,
            "attention_scale": 1.0,
            "logit_cap": config.get("final_logit_softcapping", 30.0),
            **dict.fromkeys(("gelu", "value_norm", "self_conditioning"), True),
        }
    except KeyError as error:
        raise ModelError(f"config.json needs {error} in its text_config") from None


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
