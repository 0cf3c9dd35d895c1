"""Gemma 3: a norm after each block as well as before it, and mostly sliding-window layers."""

from dataclasses import dataclass
from typing import Any, ClassVar

from remask.errors import ModelError
from remask.models.architecture import Architecture, Config, Fields, read_windows
from remask.models.families import TEXT_ONLY, causal, gemma_tensors
from remask.program import blocks
from remask.program.ops import Value
from remask.program.rope import read_rope
from remask.program.tracer import Tracer


@dataclass(frozen=True, kw_only=True)
class Gemma3(Architecture):
    name, activation, norm_offset = "gemma3", "gelu_pytorch_tanh", 1
    layouts: ClassVar = {
        "gemma3_text": causal(
            "Gemma3ForCausalLM", tensors=gemma_tensors("model"), stop_tokens=("<end_of_turn>",)
        ),
        "gemma3": causal(
            "Gemma3ForConditionalGeneration",
            tensors=gemma_tensors("language_model.model", "language_model.lm_head"),
            stop_tokens=("<end_of_turn>",),
            config_values={"model_type": "gemma3_text"},
            **TEXT_ONLY,
        ),
    }
    defaults: ClassVar = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }

    full_rope: dict[str, Any]  # of the layers with no window
    attention_scale: float
    logit_cap: float | None

    def forward(self, g: Tracer) -> Value:
        x = g.embed(self.vocab, self.hidden, self.hidden**0.5)
        for layer in g.layers(self.layers):
            shape = self.attention_shape(layer.index, self.attention_scale)
            rope, name = (self.rope, "rope.") if shape.window else (self.full_rope, "rope.other.")
            y = blocks.attention(layer, x, shape, rope, add=None, rope_name=name)
            x = layer.norm(layer.gains("attended_norm", y), y, add=x)
            y = blocks.mlp(layer, x, self.mlp, add=None, activation="gelu")
            x = layer.norm(layer.gains("sum_norm", y), y, add=x)
        return blocks.head(g, x, self.vocab, self.tied, cap=self.logit_cap)

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
            if config.get(key):
                raise ModelError(f"unsupported Gemma 3 variant: {key} is {config[key]!r}")
        given = config.get("rope_parameters") or {}
        sliding = {
            "rope_theta": config["rope_local_base_freq"],
            **given.get("sliding_attention", {}),
        }
        full = {**(config.get("rope_scaling") or {}), **(given.get("full_attention") or {})}
        window, full_every = config["sliding_window"], config["sliding_window_pattern"]
        return {
            "rope": read_rope({"rope_parameters": sliding}),
            "full_rope": read_rope({**config, "rope_parameters": full}),
            "windows": read_windows(config, sizes["layers"], window, full_every),
            "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
            "logit_cap": config.get("final_logit_softcapping"),
        }
