"""DiffusionGemma: Gemma with experts beside each MLP, and with self-conditioning.

One set of weights both encodes committed text and denoises a canvas. The batch's `gate` says which.
"""

from dataclasses import dataclass
from typing import Any

from remask.models.architecture import Architecture, Config, Fields, read_windows
from remask.models.moe import read_experts
from remask.program import blocks
from remask.program.ops import CONDITIONING, Routing, Value
from remask.program.rope import read_rope
from remask.program.tracer import Tracer


@dataclass(frozen=True, kw_only=True)
class DiffusionGemma(Architecture):
    name, activation = "diffusion_gemma", "gelu_pytorch_tanh"

    # The layers with no window have their own heads and rope.
    full_kv_heads: int
    full_head_dim: int
    full_rope: dict[str, Any]
    routing: dict[str, Any]  # the fields of `Routing`
    logit_cap: float | None

    def forward(self, g: Tracer) -> Value:
        x = self._embed(g)
        for layer in g.layers(self.layers):
            y = self._attend(layer, x)
            x = layer.norm(layer.gains("attended_norm", y), y, add=x)
            y = self._feed_forward(layer, x)
            x = layer.norm(layer.gains("sum_norm", y), y, add=x)
            x = layer.pointwise("gate_gains", x, weight=layer.weight("output_gains", (2,)))
        return blocks.head(g, x, self.vocab, self.tied, cap=self.logit_cap)

    def _embed(self, g: Tracer) -> Value:
        """A position that is being denoised adds an MLP of the last pass's mean embedding."""
        scale = self.hidden**0.5
        x = g.embed(self.vocab, self.hidden, scale)
        earlier = g.pointwise(
            "scale", g.input(CONDITIONING, self.hidden, is_fp32=True), constant=scale
        )
        own = g.scope("conditioning", "conditioning_")
        both = blocks.mlp(own, earlier, self.mlp, add=x, norm="norm", activation="gelu")
        return g.pointwise("select", g.norm(None, both), x)

    def _attend(self, layer: Tracer, x: Value) -> Value:
        shape = self.attention_shape(layer.index, scale=1)._replace(value_norm=True)
        if shape.window:
            return blocks.attention(layer, x, shape, self.rope, add=None)
        shape = shape._replace(kv_heads=self.full_kv_heads, size=self.full_head_dim)
        return blocks.attention(
            layer, x, shape, self.full_rope, add=None, rope_name="rope.other.", source="full_qkv"
        )

    def _feed_forward(self, layer: Tracer, x: Value) -> Value:
        routing, norm = Routing(**self.routing), layer.gains("router_norm", x, self.hidden**-0.5)
        logits = layer.linear("router", x, routing.count, norm=norm, is_exact=True)
        normed = layer.norm(layer.gains("experts_norm", x), x)
        routed = layer.experts(normed, logits, routing, "gelu", gains=True)
        routed = layer.norm(layer.gains("routed_norm", routed), routed)
        shared = blocks.mlp(layer, x, self.mlp, add=None, activation="gelu")
        return layer.norm(layer.gains("shared_norm", shared), shared, add=routed)

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        """A config that transformers has saved again has the full layers' sizes layer by layer."""
        saved: Config = next(iter((config.get("per_layer_config") or {}).values()), {})
        kv_heads = saved.get("num_key_value_heads") or config.get("num_global_key_value_heads")
        ropes = config["rope_parameters"]
        return {
            "rope": read_rope({"rope_parameters": ropes["sliding_attention"]}),
            "windows": read_windows(config, sizes["layers"], config["sliding_window"]),
            "full_kv_heads": kv_heads or sizes["kv_heads"],
            "full_head_dim": saved.get("head_dim")
            or config.get("global_head_dim")
            or sizes["head_dim"],
            "full_rope": read_rope({"rope_parameters": ropes["full_attention"]}),
            "routing": read_experts(config)["routing"],
            "logit_cap": config.get("final_logit_softcapping", 30.0),
        }
