"""Gemma 4: dense, with experts beside each MLP, or the E series.

The E series gives each layer an input of its own, and its last layers share earlier KV caches.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from remask.errors import ModelError
from remask.models.architecture import Architecture, Config, Fields, read_windows
from remask.models.families import Family, causal, gemma4_tensors
from remask.models.moe import read_experts
from remask.program import blocks
from remask.program.ops import AttentionShape, Routing, Value
from remask.program.rope import Rope, read_rope
from remask.program.tracer import Tracer


def _layout(architecture: str, body: str) -> Family:
    return causal(
        architecture,
        tensors=gemma4_tensors(body),
        config_section=None if body == "model" else "text_config",
        config_keys={"num_experts_per_tok": "top_k_experts"},
        config_values={"norm_topk_prob": True, "tie_word_embeddings": True},
        config_flags={"use_bidirectional_attention": "vision"},
        stop_tokens=("<turn|>",),
        # Some files have key and value weights for the layers that share another's cache.
        skipped_tensors=r"vision|audio|self_attn\.[kv]_(proj|norm)",
    )


@dataclass(frozen=True, kw_only=True)
class Gemma4(Architecture):
    name, activation = "gemma4", "gelu_pytorch_tanh"
    layouts: ClassVar = {
        "gemma4": _layout("Gemma4ForConditionalGeneration", "model.language_model"),
        "gemma4_text": _layout("Gemma4ForCausalLM", "model"),
        "gemma4_unified": _layout("Gemma4UnifiedForConditionalGeneration", "model.language_model"),
        "gemma4_unified_text": _layout("Gemma4UnifiedForCausalLM", "model"),
    }
    defaults: ClassVar[Config] = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 512}

    # The layers with no window have their own heads and rope.
    full_kv_heads: int
    full_head_dim: int
    full_rope: dict[str, Any]
    routing: dict[str, Any] | None  # the fields of `Routing`
    logit_cap: float | None
    keys_are_values: bool = True  # in those layers, before their norms and rope
    layer_input: int = 0  # the width of each layer's own input
    shared_layers: int = 0  # the last ones, which read the KV cache of an earlier layer
    shared_mlp: int = 0  # the width of their MLPs

    def forward(self, g: Tracer) -> Value:
        x = self.body(g, self.embed(g))
        return blocks.head(g, x, self.vocab, self.tied, cap=self.logit_cap)

    def body(self, g: Tracer, x: Value) -> Value:
        inputs = self._layer_inputs(g, x) if self.layer_input else None
        for layer in g.layers(self.layers):
            is_shared = layer.index >= self.layers - self.shared_layers
            y = self._attend(layer, x, is_shared)
            x = layer.norm(layer.gains("attended_norm", y), y, add=x)
            y = self._feed_forward(layer, x, self.shared_mlp if is_shared else self.mlp)
            x = layer.norm(layer.gains("sum_norm", y), y, add=x)
            if inputs:
                own = layer.columns(inputs, layer.index * self.layer_input, self.layer_input)
                y = layer.gated(own, "gelu", layer.linear("input_gate", x, own.width))
                y = layer.linear("input_out", y, x.width)
                x = layer.norm(layer.gains("input_norm", y), y, add=x)
            x = layer.pointwise("gate_gains", x, weight=layer.weight("output_gains", (2,)))
        return x

    def embed(self, g: Tracer) -> Value:
        return g.embed(self.vocab, self.hidden, self.hidden**0.5)

    def _layer_inputs(self, g: Tracer, x: Value) -> Value:
        """All layers' side by side: a projection of `x` plus the token's row, over root two."""
        size, width = self.layer_input, self.layers * self.layer_input
        rows = g.embed(self.vocab, width, (size / 2) ** 0.5, "layer_embedding")
        gains = g.weight("layer_inputs_norm", (size,), factor=0.5**0.5)
        return g.norm(gains, g.linear("layer_inputs", x, width), rows, self.hidden**-0.5)

    def heads_of(self, window: int) -> tuple[AttentionShape, Rope, str]:
        """The shape, the rope and the rope's name of a layer with this window."""
        if window:
            shape = AttentionShape(self.heads, self.kv_heads, self.head_dim, 1, window, True)
            return shape, self.rope, "rope."
        shape = AttentionShape(self.heads, self.full_kv_heads, self.full_head_dim, 1, 0, True)
        return shape, self.full_rope, "rope.other."

    def shared_cache(self, window: int) -> int:
        """The last layer with this window that has a KV cache of its own."""
        own = self.windows[: self.layers - self.shared_layers]
        return max(index for index, each in enumerate(own) if each == window)

    def _attend(self, layer: Tracer, x: Value, is_shared: bool) -> Value:
        window = self.attention_shape(layer.index).window
        shape, rope, name = self.heads_of(window)
        if not is_shared:
            source = "full_qkv" if self.keys_are_values and not window else "qkv"
            return blocks.attention(layer, x, shape, rope, add=None, rope_name=name, source=source)
        norm = layer.gains("attention_norm", x)
        queries = layer.linear("query", x, shape.heads * shape.size, norm=norm)
        attended = layer.attention(queries, shape, rope, name, self.shared_cache(window))
        return layer.linear("out", attended, x.width)

    def _feed_forward(self, layer: Tracer, x: Value, width: int) -> Value:
        if not self.routing:
            return blocks.mlp(layer, x, width, add=None, activation="gelu")
        routing, norm = Routing(**self.routing), layer.gains("router_norm", x, self.hidden**-0.5)
        logits = layer.linear("router", x, routing.count, norm=norm, is_exact=True)
        normed = layer.norm(layer.gains("experts_norm", x), x)
        routed = layer.experts(normed, logits, routing, "gelu", gains=True)
        routed = layer.norm(layer.gains("routed_norm", routed), routed)
        shared = blocks.mlp(layer, x, width, add=None, activation="gelu")
        return layer.norm(layer.gains("shared_norm", shared), shared, add=routed)

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        """A config that transformers has saved again has the full layers' sizes layer by layer."""
        saved: Config = next(iter((config.get("per_layer_config") or {}).values()), {})
        are_same, ropes = bool(config.get("attention_k_eq_v")), config["rope_parameters"]
        kv_heads = config.get("num_global_key_value_heads") if are_same else None
        windows = read_windows(config, sizes["layers"], config["sliding_window"], full_every=6)
        shared = config.get("num_kv_shared_layers") or 0
        if shared and not (windows and set(windows[:-shared]) == set(windows)):
            raise ModelError(f"num_kv_shared_layers is {shared}, which leaves no cache to share")
        return {
            "rope": read_rope({"rope_parameters": ropes["sliding_attention"]}),
            "windows": windows,
            "full_kv_heads": saved.get("num_key_value_heads") or kv_heads or sizes["kv_heads"],
            "full_head_dim": saved.get("head_dim")
            or config.get("global_head_dim")
            or sizes["head_dim"],
            "full_rope": read_rope({"rope_parameters": ropes["full_attention"]}),
            "routing": read_experts(config)["routing"] if config.get("enable_moe_block") else None,
            "logit_cap": config.get("final_logit_softcapping"),
            "keys_are_values": are_same,
            "layer_input": config.get("hidden_size_per_layer_input") or 0,
            "shared_layers": shared,
            "shared_mlp": shared and sizes["mlp"] * (2 if config.get("use_double_wide_mlp") else 1),
        }
