"""The `config.json` of a published draft head: z-lab's, DeepSpec's or speculators' spelling."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from remask.errors import ModelError
from remask.models.architecture import Architecture, Config, Fields, read_windows, size
from remask.models.dflash import QK_NORMS, DFlash
from remask.models.gemma4 import Gemma4
from remask.program.caches import SPARE_POSITIONS

# Where sources read a config in two ways. `HeadConfig.read` takes those that are to be flipped.
SCALED_EMBEDDING, PARTIAL_ROPE = "the target's embedding scale", "partial rope"
CAUSAL_BLOCK, FIRST_GUESS = "causal sliding layers", "the position of the first guess"

_PLAIN, _GEMMA = "DFlashDraftModel", "Gemma4DSparkModel"
_KINDS = {
    _PLAIN: "dflash",
    "DFlash2DraftModel": "dflash2",
    **dict.fromkeys(
        ["Qwen3DSparkModel", "Lfm2DSparkDraftModel", "DSparkDraftModel", _GEMMA], "dspark"
    ),
}
_SECTIONS = "transformer_layer_config", "dflash_config"
_FINGERPRINT_KEY = "remask_target_fingerprint"
# The one value of each option that we run. An option may also be absent, null or false.
_NEUTRAL = {"markov_head_type": "vanilla", "projector_type": "dspark"}
_REFUSED = re.compile(
    "sink|gating|^(attention_bias|causal_head|use_gemma_norm|rope_dim|log_snr_conditioning|"
    "target_streams_per_layer)$"
)
# All that `dflash_config` may have. The top level also has keys that say nothing about the layers.
_OWN_KEYS = """block_size mask_token_id target_layer_ids num_target_layers num_anchors causal
is_causal use_swa swa_window_size input_embedding_scale output_multiplier final_logit_softcapping
conv_kernel_size conv_group_size selector_rank selector_top_k sample_from_anchor markov_rank
markov_head_type projector_type enable_confidence_head confidence_head_with_markov
rope_is_neox_style is_neox_style"""


class IsDraftHead(ModelError):
    """A head was opened as if it were a whole model."""

    def __init__(self, model: object) -> None:
        super().__init__(
            f"{model} is a draft head, which can't answer by itself: serve its target model, and "
            "name the head with --drafter"
        )


def is_head(config: Config) -> bool:
    """Of any format, supported or not."""
    is_named = re.search("dflash|dspark|eagle", str(config.get("architectures")), re.IGNORECASE)
    has_keys = config.get("dflash_config") or config.get("speculators_model_type")
    return bool(is_named or has_keys or is_assistant(config))


def is_assistant(config: Config) -> bool:
    return config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant")


@dataclass(frozen=True)
class HeadConfig:
    architecture: DFlash
    block_size: int
    mask_id: int
    target_layers: int | None
    fingerprint: str | None = None  # of the target's weights, if `remask adapt` trained it
    keys_are_values: bool = False  # its checkpoint has no `v_proj`

    @property
    def taps(self) -> Sequence[int]:
        return self.architecture.tapped_layers

    @classmethod
    def read(
        cls, config: Config, model: str, target_scale: float = 1, flipped: Container[str] = ()
    ) -> "HeadConfig":
        """`target_scale` is the factor on a Gemma target's embeddings."""
        if variant := _unsupported_variant(config):
            raise ModelError(f"{model} is {variant}, which is unsupported")
        given, is_packaged = _flattened(config), "speculators_model_type" in config
        layers = (
            _gemma_layers(given) if _name_of(config) == _GEMMA else _qwen_layers(given, flipped)
        )

        def integer(key: str, least: int, most: int = 1 << 16) -> int:
            if not isinstance(value := given.get(key), int) or not least <= value <= most:
                raise ModelError(
                    f"{model} needs an integer from {least} to {most} for {key}, not {value!r}"
                )
            return value

        key = "aux_hidden_state_layer_ids" if is_packaged else "target_layer_ids"
        taps, block_size = given.get(key), integer("block_size", 2, SPARE_POSITIONS)
        if not isinstance(taps, list) or not taps or not all(isinstance(n, int) for n in taps):
            raise ModelError(f"{model} needs a list of layers for {key}, not {taps!r}")
        is_scaled = layers.is_gemma or is_packaged == (SCALED_EMBEDDING in flipped)
        own: Fields = {
            "tapped_layers": [tap - is_packaged for tap in taps],
            "embedding_scale": given.get("input_embedding_scale") or target_scale**is_scaled,
            "logit_scale": given.get("output_multiplier") or 1,
            "logit_cap": max(given.get("final_logit_softcapping") or 0, 0) or None,
            **_block_options(given, layers, _kind_of(config), is_packaged, flipped),
        }
        if any(
            own.get(each) for each in ("from_anchor", "draft_vocab", "rank", "confidence_inputs")
        ):
            own["guesses"] = block_size - 1 + own["from_anchor"]
        return cls(
            replace(layers, optional=QK_NORMS, **own),
            block_size,
            integer("mask_token_id", 0, layers.vocab - 1),
            given.get("num_target_layers") and integer("num_target_layers", 2),
            config.get(_FINGERPRINT_KEY),
            layers.is_gemma and bool(given.get("attention_k_eq_v")),
        )

    def problems_with(self, target: Architecture, fingerprint: str) -> list[str]:
        own = self.architecture
        compared = (
            ("hidden size", own.hidden, target.hidden),
            ("vocabulary size", own.vocab, target.vocab),
            ("number of target layers", self.target_layers or target.layers, target.layers),
            ("fingerprint of the target's weights", self.fingerprint or fingerprint, fingerprint),
        )
        return [f"its {what} is {a}, not {b}" for what, a, b in compared if a != b] + [
            f"it taps layer {tap}, outside -1 to {target.layers - 1}"
            for tap in self.taps
            if not -1 <= tap < target.layers
        ]

    def published(self) -> dict[str, Any]:
        """What `read` takes, for a head with no options and with plain rope."""
        a = self.architecture
        return {
            "architectures": [_PLAIN],
            "model_type": "qwen3",
            "block_size": self.block_size,
            "dflash_config": {"mask_token_id": self.mask_id, "target_layer_ids": list(self.taps)},
            "num_target_layers": self.target_layers,
            "num_hidden_layers": a.layers,
            "layer_types": ["full_attention"] * a.layers,
            "hidden_size": a.hidden,
            "hidden_act": "silu",
            "intermediate_size": a.mlp,
            "num_attention_heads": a.heads,
            "num_key_value_heads": a.kv_heads,
            "head_dim": a.head_dim,
            "attention_bias": False,
            "vocab_size": a.vocab,
            "max_position_embeddings": a.max_positions,
            "rms_norm_eps": a.eps,
            "rope_theta": a.rope["rope_theta"],
            "tie_word_embeddings": a.tied,
            "dtype": "bfloat16",
            _FINGERPRINT_KEY: self.fingerprint,
        }


def disputed(config: Config, target_scale: float) -> list[str]:
    """What the sources read in two ways in this config, so that only a measurement can tell."""
    if _name_of(config) == _GEMMA or is_assistant(config) or config.get(_FINGERPRINT_KEY):
        return []
    given, is_packaged = _flattened(config), "speculators_model_type" in config
    share = _rope_of(given).get("partial_rotary_factor", given.get("partial_rotary_factor"))
    slides = "sliding_attention" in (given.get("layer_types") or ())
    is_open = {
        SCALED_EMBEDDING: target_scale != 1 and not given.get("input_embedding_scale"),
        PARTIAL_ROPE: share not in (None, 1),
        CAUSAL_BLOCK: is_packaged and slides and "sliding_window_non_causal" not in given,
        FIRST_GUESS: is_packaged and "sample_from_anchor" not in given,
    }
    return [point for point, is_disputed in is_open.items() if is_disputed]


def _name_of(config: Config) -> str:
    names = config.get("architectures")
    return str(names[0] if isinstance(names, list) and names else names)


def _kind_of(config: Config) -> str | None:
    return config.get("speculators_model_type") or _KINDS.get(_name_of(config))


def _flattened(config: Config) -> dict[str, Any]:
    """With null values left out. A key in a section wins over one at the top level."""
    sections = config, *map(config.get, _SECTIONS)
    pairs = (pair for section in sections for pair in (section or {}).items())
    return {key: value for key, value in pairs if value is not None}


def _rope_of(given: Config) -> Mapping[str, Any]:
    rope = given.get("rope_parameters") or given.get("rope_scaling") or {}
    return rope.get("sliding_attention") or rope


def _qwen_layers(given: Config, flipped: Container[str]) -> DFlash:
    """A `partial_rotary_factor` is usually the target's, and was not trained with."""
    rope = {key: value for key, value in _rope_of(given).items() if not key.startswith("mrope")}
    share = rope.pop("partial_rotary_factor", given.get("partial_rotary_factor", 1))
    dropped = "layer_types", "use_sliding_window", "model_type", "partial_rotary_factor"
    plain = {key: value for key, value in given.items() if key not in dropped}
    a = DFlash.from_config(plain | {"rope_scaling": None, "rope_parameters": rope})
    rope = a.rope | ({"partial_rotary_factor": share} if PARTIAL_ROPE in flipped else {})
    if given.get("rope_is_neox_style", given.get("is_neox_style")) is False:
        rope["interleaved"] = True

    kinds = given.get("layer_types") or ["full_attention"] * a.layers
    is_sliding, windows = read_windows({"layer_types": kinds}, a.layers, 1), list[int]()
    if is_sliding or given.get("use_swa"):
        window = size(given, "sliding_window", given.get("swa_window_size"))
        windows = [window * each for each in is_sliding or [1] * a.layers]
    causal = [layer for layer, each in enumerate(is_sliding) if each]
    if (all_causal := given.get("is_causal", given.get("causal"))) is not None:
        causal = list(range(a.layers)) if all_causal else []
    if given.get("sliding_window_non_causal") or CAUSAL_BLOCK in flipped:
        causal = []
    return replace(a, rope=rope, windows=windows, causal_layers=causal)


def _gemma_layers(given: Config) -> DFlash:
    rope = given.get("rope_parameters") or {}
    ropes = dict.fromkeys(["sliding_attention", "full_attention"], rope.get("full_attention", rope))
    plain = {"rope_parameters": ropes, "num_kv_shared_layers": 0, "enable_moe_block": False}
    a = Gemma4.from_config({**given, **plain})
    sizes = "layers", "hidden", "heads", "mlp", "vocab", "max_positions", "eps", "tied", "rope"
    own = {name: getattr(a, name) for name in sizes}
    return DFlash(**own, kv_heads=a.full_kv_heads, head_dim=a.full_head_dim, is_gemma=True)


def _block_options(
    given: Config, a: DFlash, kind: str | None, is_packaged: bool, flipped: Container[str]
) -> Fields:
    usual = (kind == "dspark" and not is_packaged) or FIRST_GUESS in flipped
    own: Fields = {"from_anchor": bool(given.get("sample_from_anchor", usual))}
    if (reduced := size(given, "draft_vocab_size", a.vocab)) < a.vocab:
        own["draft_vocab"] = reduced
    if kind == "dflash2":
        keys = {"taps": "conv_kernel_size", "group_size": "conv_group_size"}
        keys |= {"rank": "selector_rank", "top_k": "selector_top_k"}
        own |= {field: size(given, key) for field, key in keys.items()}
        if a.hidden % own["group_size"]:
            raise ModelError("config.json needs a conv_group_size that divides hidden_size")
    elif kind == "dspark":
        own["rank"] = given.get("markov_rank") or 0
        if given.get("enable_confidence_head"):
            with_markov = bool(given.get("confidence_head_with_markov", True))
            own["confidence_inputs"] = a.hidden + own["rank"] * with_markov
    return own


def _unsupported_variant(config: Config) -> str | None:
    if (kind := _kind_of(config)) not in _KINDS.values():
        return f"speculators' {kind} head" if kind else f"a {_name_of(config)} head"
    if not all(isinstance(config.get(key) or {}, dict) for key in _SECTIONS):
        return f"a head whose {' or '.join(_SECTIONS)} is no object"
    given = _flattened(config)
    if str(given.get("model_type")).startswith("qwen3_5"):
        return "a head with Qwen3.5's own layers (model_type qwen3_5)"
    neutral = _NEUTRAL | {"target_hidden_size": given.get("hidden_size")}
    for key, value in given.items():
        if value and (_REFUSED.search(key) or value != neutral.get(key, value)):
            return f"a head with {key} = {value!r}"
    own = config.get("dflash_config") or {}
    unknown = [key for key, value in own.items() if value and key not in _OWN_KEYS.split()]
    return f"a head with dflash_config.{unknown[0]}" if unknown else None
