"""Llama, and the models with its arithmetic: Qwen2, Qwen3, Mistral and Phi-3."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from remask.errors import ModelError
from remask.models.architecture import Architecture, Config, Fields, read_windows
from remask.models.families import LAYER, TEXT_ONLY, Family, causal, standard_tensors
from remask.program import blocks
from remask.program.ops import Value
from remask.program.rope import read_rope
from remask.program.tracer import Tracer

SLIDING_REFUSAL = "sliding-window attention is unsupported in this family"

_QWEN = (["Qwen2ForCausalLM"], ["Qwen3ForCausalLM"])


def _smolvlm(architecture: str) -> Family:
    return causal(
        architecture,
        tensors=standard_tensors("model.text_model"),
        config_section="text_config",
        # Its configs leave out what equals transformers' default for Llama.
        config_values={"model_type": "llama", "num_attention_heads": 32},
        skipped_tensors=r"^model\.(vision_model|connector)\.",
    )


@dataclass(frozen=True, kw_only=True)
class Llama(Architecture):
    name = "llama"
    layouts: ClassVar[Mapping[str, Family]] = {
        "llama": causal("LlamaForCausalLM"),
        "qwen2": causal("Qwen2ForCausalLM"),
        "qwen3": causal("Qwen3ForCausalLM"),
        "mistral": causal("MistralForCausalLM"),
        "ministral3": causal("Ministral3ForCausalLM"),
        "mistral3": causal(
            "Mistral3ForConditionalGeneration",
            tensors=standard_tensors("language_model.model", "language_model.lm_head"),
            config_values={"model_type": "mistral", "tie_word_embeddings": True},
            **TEXT_ONLY,
        ),
        "idefics3": _smolvlm("Idefics3ForConditionalGeneration"),
        "smolvlm": _smolvlm("SmolVLMForConditionalGeneration"),
        "phi3": causal(
            "Phi3ForCausalLM",
            tensors={
                **standard_tensors(),
                "qkv": (f"{LAYER}.self_attn.qkv_proj",),
                "gate_up": (f"{LAYER}.mlp.gate_up_proj",),
            },
            stop_tokens=("<|end|>",),
        ),
    }

    def forward(self, g: Tracer) -> Value:
        x = g.embed(self.vocab, self.hidden)
        for layer in g.layers(self.layers):
            x = blocks.attention(layer, x, self.attention_shape(layer.index), self.rope, add=x)
            x = blocks.mlp(layer, x, self.mlp, add=x)
        return blocks.head(g, x, self.vocab, self.tied)

    @classmethod
    def own_fields(cls, config: Config, sizes: Fields) -> Fields:
        if read := _VARIANTS.get(str(config.get("model_type"))):
            return read(config, sizes)
        return {"rope": read_rope(config), "windows": qwen_windows(config, sizes["layers"])}


def _mistral(config: Config, sizes: Fields) -> Fields:
    usual = 4096 if config["model_type"] == "mistral" else None
    windows = _uniform_windows({"sliding_window": usual, **config}, sizes)
    return {"rope": read_rope(config), "windows": windows}


def _phi3(config: Config, sizes: Fields) -> Fields:
    """Past its first trained length, longrope rotates all earlier tokens anew, which no KV cache
    can do. So the context ends there."""
    rope, longest = read_rope(config, may_be_partial=True), sizes["max_positions"]
    if rope["rope_type"] == "longrope":
        key = "original_max_position_embeddings"
        trained = rope[key] = config.get(key) or rope[key]
        rope.setdefault("factor", longest / trained)
        longest = min(trained, longest)
    windows = _uniform_windows(config, sizes | {"max_positions": longest})
    return {"rope": rope, "max_positions": longest, "windows": windows}


def _uniform_windows(config: Config, sizes: Fields) -> list[int]:
    window = config.get("sliding_window") or 0
    return read_windows(config, sizes["layers"], window if window < sizes["max_positions"] else 0)


def qwen_windows(config: Config, layers: int) -> list[int]:
    """As in transformers, `layer_types` takes precedence over `max_window_layers`."""
    kinds, is_enabled = config.get("layer_types"), config.get("use_sliding_window")
    if not is_enabled and "sliding_attention" not in (kinds or ()):
        return []
    if config.get("architectures") not in _QWEN:
        raise ModelError(SLIDING_REFUSAL)
    window, first = config.get("sliding_window", 4096), config.get("max_window_layers", 28)
    if kinds is None:
        if not isinstance(first, int):
            raise ModelError(f"config.json needs an integer for max_window_layers, not {first!r}")
        slides = (window is not None and layer >= first for layer in range(layers))
        kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    pattern = read_windows({"layer_types": kinds}, layers, 1)
    if pattern and not (is_enabled and isinstance(window, int) and window > 0):
        raise ModelError(
            "config.json has sliding-window layers, so it needs use_sliding_window and a positive "
            "integer for sliding_window"
        )
    return [window * each for each in pattern]


_VARIANTS: dict[str, Callable[[Config, Fields], Fields]] = {
    "mistral": _mistral,
    "ministral3": _mistral,
    "phi3": _phi3,
}
