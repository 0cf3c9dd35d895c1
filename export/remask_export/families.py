"""The table of model families: everything that differs between checkpoints is data here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from remask_export.errors import ModelError

# Our name for a weight, and the tensors that are stacked to make it. `{}` is the layer.
STANDARD_TENSORS = {
    "embedding": ("model.embed_tokens",),
    "norm": ("model.norm",),
    "head": ("lm_head",),
    "attention_norm": ("model.layers.{}.input_layernorm",),
    "qkv": tuple(f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "q_norm": ("model.layers.{}.self_attn.q_norm",),
    "k_norm": ("model.layers.{}.self_attn.k_norm",),
    "out": ("model.layers.{}.self_attn.o_proj",),
    "mlp_norm": ("model.layers.{}.post_attention_layernorm",),
    "gate_up": ("model.layers.{}.mlp.gate_proj", "model.layers.{}.mlp.up_proj"),
    "down": ("model.layers.{}.mlp.down_proj",),
}


@dataclass(frozen=True)
class Family:
    name: str
    architectures: tuple[str, ...]
    tensors: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: STANDARD_TENSORS)


FAMILIES = (Family("causal", ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")),)


def recognise(config: Mapping[str, Any]) -> Family:
    """Go by `architectures`: several diffusion models give their parent's `model_type`."""
    architecture = (config.get("architectures") or ["(none given)"])[0]
    for family in FAMILIES:
        if architecture in family.architectures:
            return family
    known = ", ".join(name for family in FAMILIES for name in family.architectures)
    raise ModelError(f"unsupported architecture {architecture}; Remask runs {known}")
