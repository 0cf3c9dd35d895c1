"""A DFlash draft head, and its `config.json` in z-lab's format. Others are refused by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.models.llama import Llama
from remask.program.caches import SPARE_POSITIONS
from remask.program.ops import FEATURES, Program

QK_NORMS = ["k_norm.weight", "q_norm.weight"]  # which every head has

_ARCHITECTURE = "DFlashDraftModel"
_FINGERPRINT_KEY = "remask_target_fingerprint"
_READ_KEYS = ("block_size", "mask_token_id", "target_layer_ids", "num_target_layers")
# The one value of each option that we run. An option may also be absent or null.
_NEUTRAL = {
    "causal_head": False,
    "is_causal": False,
    "sample_from_anchor": False,
    "use_sliding_window": False,
    "attention_bias": False,
    "input_embedding_scale": 1,
    "output_multiplier": 1,
    "final_logit_softcapping": 0,
    "partial_rotary_factor": 1,
}


class IsDraftHead(ModelError):
    """A head was opened as if it were a whole model."""

    def __init__(self, model: object) -> None:
        super().__init__(
            f"{model} is a draft head, which can't answer by itself: serve its target model, and "
            "name the head with --drafter"
        )


@dataclass(frozen=True, kw_only=True)
class DFlash(Llama):
    """Qwen3 layers over a block of masks, with the target's embedding and LM head.

    Its context is not text. `context` writes it from the outputs of some of the target's layers.
    """

    name = "dflash"

    tapped_layers: Sequence[int] = ()  # the target's, whose outputs are joined in this order

    def context(self) -> Program:
        """One product gives the keys and values of all layers."""
        g = self.tracer()
        features = g.input(FEATURES, len(self.tapped_layers) * self.hidden)
        joined, width = g.linear("fc", features, self.hidden), self.cache_values_per_token
        stacked = g.linear("context_kv", joined, width, norm=g.gains("hidden_norm", joined))
        parts = g.split(stacked, self.layers)
        for layer in g.layers(self.layers):
            shape = self.attention_shape(layer.index)._replace(heads=0)
            layer.attention(parts[layer.index], shape, self.rope)
        return g.finish(None)


@dataclass(frozen=True)
class HeadConfig:
    architecture: DFlash
    block_size: int
    mask_id: int
    target_layers: int
    fingerprint: str | None = None  # of the target's weights, if `remask adapt` trained it

    @property
    def taps(self) -> Sequence[int]:
        return self.architecture.tapped_layers

    @classmethod
    def read(cls, config: Mapping[str, Any], model: str) -> "HeadConfig":
        if variant := _unsupported_variant(config):
            raise ModelError(f"{model} is {variant}, which is unsupported: use a plain DFlash head")
        merged = {**config, **config["dflash_config"]}
        architecture = DFlash.from_config(config)

        def integer(key: str, least: int, most: int) -> int:
            if not isinstance(value := merged.get(key), int) or not least <= value <= most:
                raise ModelError(
                    f"{model} needs an integer from {least} to {most} for {key}, not {value!r}"
                )
            return value

        taps = merged.get("target_layer_ids")
        if not isinstance(taps, list) or not taps or not all(isinstance(n, int) for n in taps):
            raise ModelError(f"{model} needs a list of layers for target_layer_ids, not {taps!r}")
        return cls(
            replace(architecture, tapped_layers=taps, optional=QK_NORMS),
            integer("block_size", 2, SPARE_POSITIONS),
            integer("mask_token_id", 0, architecture.vocab - 1),
            integer("num_target_layers", 2, 1 << 16),
            config.get(_FINGERPRINT_KEY),
        )

    def fitted_to(self, target: Architecture, fingerprint: str, names: str) -> "HeadConfig":
        """With the target's context length and tying. `names` starts the error for a mismatch."""
        own = self.architecture
        compared = (
            ("hidden size", own.hidden, target.hidden),
            ("vocabulary size", own.vocab, target.vocab),
            ("number of target layers", self.target_layers, target.layers),
            ("fingerprint of the target's weights", self.fingerprint or fingerprint, fingerprint),
        )
        problems = [f"its {what} is {a}, not {b}" for what, a, b in compared if a != b]
        # For the last layer, transformers gives the final norm's output instead of the residual.
        problems += [
            f"it taps layer {tap}, outside 0 to {target.layers - 2}"
            for tap in self.taps
            if not 0 <= tap < target.layers - 1
        ]
        if problems:
            raise ModelError(f"{names}: {'; '.join(problems)}")
        fitted = replace(own, max_positions=target.max_positions, tied=target.tied)
        return replace(self, architecture=fitted)

    def published(self) -> dict[str, Any]:
        """What `read` takes, for a head with plain rope."""
        a = self.architecture
        return {
            "architectures": [_ARCHITECTURE],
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


def is_head(config: Mapping[str, Any]) -> bool:
    """Of any format, supported or not."""
    is_named = re.search("dflash|dspark", str(config.get("architectures")), re.IGNORECASE)
    return bool(is_named or config.get("dflash_config") or config.get("speculators_model_type"))


def _unsupported_variant(config: Mapping[str, Any]) -> str | None:
    names, own = config.get("architectures"), config.get("dflash_config")
    if kind := config.get("speculators_model_type"):
        return f"a {kind} head in the speculators format"
    if "dspark" in str(names).lower():
        return "a head in DeepSpec's format"
    if names != [_ARCHITECTURE]:
        return f"a head of the architecture {names}"
    if not isinstance(own, dict):
        return "a head without a dflash_config"
    if own.get("causal_head"):
        return "a JetSpec head (causal_head)"
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        return "a head with sliding-window layers"
    for key, value in (*config.items(), *own.items()):
        if key in _NEUTRAL and value not in (None, _NEUTRAL[key]):
            return f"a head with {key} = {value!r}"
        if value and re.search("sink|gating", key):  # MiMo's and Laguna's attention
            return f"a head with {key}"
    if unknown := [k for k, value in own.items() if value and k not in (*_READ_KEYS, *_NEUTRAL)]:
        return f"a head with dflash_config.{unknown[0]}"
    return None
