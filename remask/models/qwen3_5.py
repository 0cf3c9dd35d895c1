"""Qwen3.5, 3.6 and 3.8: three Gated DeltaNet layers for each layer of gated attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from remask.errors import ModelError
from remask.models.architecture import Architecture, Config, Fields, attention_layers, size
from remask.models.families import (
    WITHOUT_MASKS,
    Family,
    Tensors,
    causal,
    mlp_tensors,
    standard_tensors,
)
from remask.models.moe import count_experts, read_experts
from remask.program import blocks
from remask.program.caches import StateShape
from remask.program.ops import Routing, Value
from remask.program.rope import read_rope
from remask.program.tracer import Tracer

_DELTA_SIZES = {
    "key_heads": "linear_num_key_heads",
    "heads": "linear_num_value_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}


def qwen35_tensors(body: str) -> Tensors:
    delta, mlp = f"{body}.layers.{{}}.linear_attn", f"{body}.layers.{{}}.mlp"
    return {
        **standard_tensors(body),
        "delta_qkv": (f"{delta}.in_proj_qkv",),
        "delta_gates": (f"{delta}.in_proj_b", f"{delta}.in_proj_a"),
        "conv": (f"{delta}.conv1d",),
        "rates": (f"{delta}.A_log$",),
        "rate_bias": (f"{delta}.dt_bias$",),
        "delta_norm": (f"{delta}.norm",),
        "delta_z": (f"{delta}.in_proj_z",),
        "delta_out": (f"{delta}.out_proj",),
        "router": (f"{mlp}.gate",),
        **mlp_tensors("expert_", f"{mlp}.experts.{{}}"),
        **mlp_tensors("shared_", f"{mlp}.shared_expert"),
        "shared_gate": (f"{mlp}.shared_expert_gate",),
    }


def _layout(architecture: str, body: str) -> Family:
    return causal(
        architecture,
        decoding=WITHOUT_MASKS,
        tensors=qwen35_tensors(body),
        config_section=None if body == "model" else "text_config",
        config_flags={"attn_output_gate": True},
        stop_tokens=("<|im_end|>",),
        skipped_tensors=r"^(model\.)?(visual|mtp)\.",
    )


@dataclass(frozen=True, kw_only=True)
class Qwen35(Architecture):
    name, norm_offset = "qwen3_5", 1
    layouts: ClassVar = {
        "qwen3_5": _layout("Qwen3_5ForConditionalGeneration", "model.language_model"),
        "qwen3_5_text": _layout("Qwen3_5ForCausalLM", "model"),
        "qwen3_5_moe": _layout("Qwen3_5MoeForConditionalGeneration", "model.language_model"),
        "qwen3_5_moe_text": _layout("Qwen3_5MoeForCausalLM", "model"),
    }
    defaults: ClassVar = {"head_dim": 256, "partial_rotary_factor": 0.25}

    attention_layers: Sequence[int]
    delta: dict[str, int]  # the fields of `StateShape`
    routing: dict[str, Any] | None  # the fields of `Routing`. `mlp` is then the shared expert's
    has_mtp: bool = False  # its checkpoint also has a layer that drafts

    def forward(self, g: Tracer) -> Value:
        x = g.embed(self.vocab, self.hidden)
        for layer in g.layers(self.layers):
            if layer.index in self.attention_layers:
                shape = self.attention_shape(layer.index)
                x = blocks.attention(layer, x, shape, self.rope, add=x, is_gated=True)
            else:
                x = self._delta(layer, x)
            x = self.feed_forward(layer, x)
        return blocks.head(g, x, self.vocab, self.tied)

    def _delta(self, layer: Tracer, x: Value) -> Value:
        shape, normed = StateShape(**self.delta), layer.norm(layer.gains("attention_norm", x), x)
        gates = layer.linear("delta_gates", normed, 2 * shape.heads, is_exact=True)
        z = layer.linear("delta_z", normed, shape.heads * shape.value_size)
        y = layer.gated_delta(layer.linear("delta_qkv", normed, shape.channels), gates, shape)
        y = layer.norm(layer.weight("delta_norm", (shape.value_size,)), y)  # the one without 1 +
        return layer.linear("delta_out", layer.gated(y, "silu", z), x.width, add=x)

    def feed_forward(self, layer: Tracer, x: Value) -> Value:
        if not self.routing:
            return blocks.mlp(layer, x, self.mlp, add=x)
        normed = layer.norm(layer.gains("mlp_norm", x), x)
        routed = blocks.experts(layer, normed, Routing(**self.routing))
        y = blocks.mlp(layer, normed, self.mlp, add=None, norm=None, source_prefix="shared_")
        y = layer.gated(y, "sigmoid", layer.linear("shared_gate", normed, 1, is_exact=True))
        return layer.pointwise("add", x, layer.pointwise("add", routed, y))

    @classmethod
    def from_config(cls, config: Config) -> Self:
        if count_experts(config):
            width = size(config, "shared_expert_intermediate_size")
            config = {**config, "intermediate_size": width, "norm_topk_prob": True}
        return super().from_config(config)

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        if (gate := config.get("output_gate_type")) not in (None, "swish", "silu"):
            raise ModelError(f"unsupported output_gate_type {gate}: only swish is built")
        layers, every = sizes["layers"], size(config, "full_attention_interval", 4)
        kinds = ["linear_attention" if (n + 1) % every else "full_attention" for n in range(layers)]
        given = {"layer_types": config.get("layer_types") or kinds}
        full = attention_layers(given, layers, "linear_attention")
        delta = {field: size(config, key) for field, key in _DELTA_SIZES.items()}
        if delta["heads"] % delta["key_heads"]:
            raise ModelError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return {
            "rope": read_rope(config, may_be_partial=True),
            "attention_layers": full,
            "has_mtp": bool(config.get("mtp_num_hidden_layers")),
            "delta": delta | {"layers": layers - len(full)},
            "routing": read_experts(config)["routing"] if count_experts(config) else None,
        }
