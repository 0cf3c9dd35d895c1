"""SmolLM3: Llama with no rope in some layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from remask.models.architecture import Architecture, Config, Fields, read_windows
from remask.models.families import causal
from remask.program import blocks
from remask.program.ops import Value
from remask.program.rope import read_rope
from remask.program.tracer import Tracer

_NO_ROPE = {"rope_type": "proportional", "rope_theta": 1.0, "partial_rotary_factor": 0}


@dataclass(frozen=True, kw_only=True)
class SmolLM3(Architecture):
    name = "smollm3"
    layouts: ClassVar = {"smollm3": causal("SmolLM3ForCausalLM")}
    defaults: ClassVar = {
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        "rope_theta": 2e6,
    }

    no_rope_layers: Sequence[int]

    def forward(self, g: Tracer) -> Value:
        x = g.embed(self.vocab, self.hidden)
        for layer in g.layers(self.layers):
            is_plain = layer.index in self.no_rope_layers
            rope, name = (_NO_ROPE, "rope.other.") if is_plain else (self.rope, "rope.")
            shape = self.attention_shape(layer.index)
            x = blocks.attention(layer, x, shape, rope, add=x, rope_name=name)
            x = blocks.mlp(layer, x, self.mlp, add=x)
        return blocks.head(g, x, self.vocab, self.tied)

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        layers, every = range(sizes["layers"]), config["no_rope_layer_interval"]
        rotates = config.get("no_rope_layers") or [(layer + 1) % every for layer in layers]
        window = (config.get("use_sliding_window") and config.get("sliding_window")) or 0
        kinds = ["full_attention" if rotates[n] else "sliding_attention" for n in layers]
        given = {"layer_types": config.get("layer_types") or kinds}
        return {
            "rope": read_rope(config),
            "windows": read_windows(given, len(layers), window),
            "no_rope_layers": [layer for layer in layers if not rotates[layer]],
        }
