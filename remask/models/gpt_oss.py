"""gpt-oss: experts with biases and a clamped SwiGLU, and attention with sinks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from remask.models.architecture import Architecture, Config, Fields, read_windows, size
from remask.models.families import LAYER, WITHOUT_MASKS, Family, causal, standard_tensors
from remask.models.moe import read_experts
from remask.program import blocks
from remask.program.ops import CLAMP_LIMIT, CLAMP_SLOPE, Routing, Value
from remask.program.rope import read_rope
from remask.program.tracer import Tracer


@dataclass(frozen=True, kw_only=True)
class GptOss(Architecture):
    name = "gpt-oss"
    layouts: ClassVar[Mapping[str, Family]] = {
        "gpt_oss": causal(
            "GptOssForCausalLM",
            decoding=WITHOUT_MASKS,
            tensors={
                **standard_tensors(),
                "sinks": (f"{LAYER}.self_attn.sinks$",),
                "router": (f"{LAYER}.mlp.router",),
                "expert_gate_up": (f"{LAYER}.mlp.experts.{{}}.gate_up_proj",),
                "expert_down": (f"{LAYER}.mlp.experts.{{}}.down_proj",),
            },
            config_flags={"swiglu_limit": CLAMP_LIMIT, "swiglu_alpha": CLAMP_SLOPE},
            config_values={"torch_dtype": "bfloat16"},
            stop_tokens=("<|return|>", "<|call|>"),  # `<|end|>` only separates an answer's messages
        )
    }
    defaults: ClassVar[Config] = {"head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150000.0}
    required = ("sinks.weight", "router.bias")

    routing: dict[str, Any]  # the fields of `Routing`

    def forward(self, g: Tracer) -> Value:
        x, routing = g.embed(self.vocab, self.hidden), Routing(**self.routing)
        gates_first = np.arange(2 * routing.width).reshape(-1, 2).T.ravel()  # they alternate
        for layer in g.layers(self.layers):
            x = blocks.attention(layer, x, self.attention_shape(layer.index), self.rope, add=x)
            normed = layer.norm(layer.gains("mlp_norm", x), x)
            logits = layer.linear("router", normed, routing.count, is_exact=True)
            y = layer.experts(normed, logits, routing, "clamped", biases=True, order=gates_first)
            x = layer.pointwise("add", x, y)
        return blocks.head(g, x, self.vocab, self.tied)

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        # A softmax over the chosen experts equals one over all, normalised among the chosen.
        experts = {**config, "moe_intermediate_size": sizes["mlp"], "norm_topk_prob": True}
        window = size(config, "sliding_window", 128)
        return {
            "rope": read_rope(config),
            "windows": read_windows(config, sizes["layers"], window, full_every=2),
            "routing": read_experts(experts)["routing"],
        }
