"""Granite: Llama with a factor on the embedding, the scores, each block and the logits."""

from dataclasses import dataclass
from typing import ClassVar

from remask.models.architecture import Architecture, Config, Fields
from remask.models.families import causal
from remask.program import blocks
from remask.program.ops import Value
from remask.program.rope import read_rope
from remask.program.tracer import Tracer


@dataclass(frozen=True, kw_only=True)
class Granite(Architecture):
    name = "granite"
    layouts: ClassVar = {"granite": causal("GraniteForCausalLM")}

    embedding_scale: float
    attention_scale: float
    logit_scale: float

    def forward(self, g: Tracer) -> Value:
        x = g.embed(self.vocab, self.hidden, self.embedding_scale)
        for layer in g.layers(self.layers):
            shape = self.attention_shape(layer.index, self.attention_scale)
            x = blocks.attention(layer, x, shape, self.rope, add=x)
            x = blocks.mlp(layer, x, self.mlp, add=x)
        return blocks.head(g, x, self.vocab, self.tied, self.logit_scale)

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        """Granite scales each block's output by r. Dividing the embedding by r and eps by r² gives
        the same logits without that multiply."""
        r = config.get("residual_multiplier", 1)
        return {
            "rope": read_rope(config),
            "embedding_scale": config.get("embedding_multiplier", 1) / r,
            "eps": sizes["eps"] / r**2,
            "attention_scale": config.get("attention_multiplier", 1),
            "logit_scale": 1 / config.get("logits_scaling", 1),
        }
