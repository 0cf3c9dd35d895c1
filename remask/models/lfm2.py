"""LFM2 and LFM2.5: most layers have a short gated convolution in place of attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from remask.models.architecture import Architecture, Config, Fields, attention_layers, size
from remask.models.families import LAYER, WITHOUT_MASKS, causal, standard_tensors
from remask.models.moe import count_experts, read_experts
from remask.program import blocks
from remask.program.ops import Routing, Value
from remask.program.rope import read_rope
from remask.program.tracer import Tracer

_EXPERT = f"{LAYER}.feed_forward.experts.{{}}"
_TENSORS = {
    **standard_tensors(),
    "norm": ("model.embedding_norm",),  # the final norm, despite its name
    "attention_norm": (f"{LAYER}.operator_norm",),
    "q_norm": (f"{LAYER}.self_attn.q_layernorm",),
    "k_norm": (f"{LAYER}.self_attn.k_layernorm",),
    "out": (f"{LAYER}.self_attn.out_proj",),
    "conv_in": (f"{LAYER}.conv.in_proj",),
    "conv": (f"{LAYER}.conv.conv",),
    "conv_out": (f"{LAYER}.conv.out_proj",),
    "mlp_norm": (f"{LAYER}.ffn_norm",),
    "gate_up": (f"{LAYER}.feed_forward.w1", f"{LAYER}.feed_forward.w3"),
    "down": (f"{LAYER}.feed_forward.w2",),
    "router": (f"{LAYER}.feed_forward.gate",),
    "router_bias": (f"{LAYER}.feed_forward.expert_bias$",),
    "expert_gate_up": (f"{_EXPERT}.w1", f"{_EXPERT}.w3"),
    "expert_down": (f"{_EXPERT}.w2",),
}
_LAYOUT: dict[str, Any] = {
    "decoding": WITHOUT_MASKS,
    "tensors": _TENSORS,
    "config_keys": {"rms_norm_eps": "norm_eps"},
    "config_flags": {"conv_bias": False},
}


@dataclass(frozen=True, kw_only=True)
class Lfm2(Architecture):
    name = "lfm2"
    layouts: ClassVar = {
        "lfm2": causal("Lfm2ForCausalLM", **_LAYOUT),
        "lfm2_moe": causal("Lfm2MoeForCausalLM", **_LAYOUT),
    }
    defaults: ClassVar = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3}

    attention_layers: Sequence[int]
    taps: int
    routing: dict[str, Any] | None = None  # the fields of `Routing`
    dense: int = 0  # the first layers have an MLP in place of experts

    def forward(self, g: Tracer) -> Value:
        x = g.embed(self.vocab, self.hidden)
        for layer in g.layers(self.layers):
            if layer.index in self.attention_layers:
                x = blocks.attention(layer, x, self.attention_shape(layer.index), self.rope, add=x)
            else:
                norm = layer.gains("attention_norm", x)
                before, after, h = layer.split(
                    layer.linear("conv_in", x, 3 * x.width, norm=norm), 3
                )
                mixed = layer.conv("conv", layer.pointwise("mul", before, h), self.taps)
                x = layer.linear("conv_out", layer.pointwise("mul", after, mixed), x.width, add=x)
            if self.routing and layer.index >= self.dense:
                normed = layer.norm(layer.gains("mlp_norm", x), x)
                x = layer.pointwise(
                    "add", x, blocks.experts(layer, normed, Routing(**self.routing))
                )
            else:
                x = blocks.mlp(layer, x, self.mlp, add=x)
        return blocks.head(g, x, self.vocab, self.tied)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        tied = config.get("tie_embedding", config.get("tie_word_embeddings", True))
        given = {"intermediate_size": _mlp_width(config), "tie_word_embeddings": tied}
        return super().from_config({**config, **given})

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        layers = config.get("full_attn_idxs") or list(range(sizes["layers"]))
        if config.get("layer_types"):
            layers = attention_layers(config, sizes["layers"], "conv")
        fields = {"rope": read_rope(config), "taps": size(config, "conv_L_cache")}
        if count_experts(config):
            dense = config.get("num_dense_layers", 2)
            scores = {"score_function": "sigmoid", "norm_topk_prob": True}
            fields |= {"routing": read_experts({**scores, **config})["routing"], "dense": dense}
        return fields | {"attention_layers": layers}


def _mlp_width(config: Config) -> int:
    """By default two thirds of the width that the config gives, scaled and rounded up."""
    width = size(config, "block_ff_dim", config.get("intermediate_size"))
    if not config.get("block_auto_adjust_ff_dim", True) or count_experts(config):
        return width
    width, multiple = 2 * width // 3, size(config, "block_multiple_of", 256)
    if (factor := config.get("block_ffn_dim_multiplier", 1)) is None:
        return width
    return -(-int(factor * width) // multiple) * multiple
