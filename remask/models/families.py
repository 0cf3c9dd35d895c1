"""The table of model families: everything that differs between checkpoints is data here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Tensors = Mapping[str, tuple[str, ...]]

DFLASH = "dflash"  # the family of a draft head's bundle, which is no model by itself


@dataclass(frozen=True)
class Decoding:
    """How a family decodes, with its authors' defaults. A bundle's manifest has a copy."""

    strategies: tuple[str, ...]  # the first is the default
    # What committed text sees: earlier tokens, its own block as well, or the whole sequence.
    attention: Literal["causal", "block", "full"]
    # Blocks start where the prompt ends. Otherwise they are counted from position 0, and the
    # prompt's tail shares the first block with the answer.
    blocks_follow_prompt: bool = True
    shifted: bool = False  # a mask's token is read from the output before it
    seeded: bool = False  # a block's first token comes from the commit of the one before
    whole_blocks: bool = True  # otherwise the last block ends at `max_tokens`
    block_size: int = 32
    sub_block_size: int | None = None
    threshold: float = 0.9
    mask_id: int | None = None  # None where an adapter supplies the masks
    # The settings of `entropy_bound`, under the names of generation_config.json, which wins.
    renoising: dict[str, float] = field(default_factory=dict)


def standard_tensors(body: str = "model", head: str = "lm_head") -> Tensors:
    """Our name for a weight, and the tensors that are stacked to make it.

    The first `{}` is the layer, and the second the expert. A final `$` means no `.weight`.
    """
    attention, mlp = f"{body}.layers.{{}}.self_attn", f"{body}.layers.{{}}.mlp"
    return {
        "embedding": (f"{body}.embed_tokens",),
        "norm": (f"{body}.norm",),
        "head": (head,),
        "attention_norm": (f"{body}.layers.{{}}.input_layernorm",),
        "qkv": (f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj"),
        "q_norm": (f"{attention}.q_norm",),
        "k_norm": (f"{attention}.k_norm",),
        "out": (f"{attention}.o_proj",),
        "mlp_norm": (f"{body}.layers.{{}}.post_attention_layernorm",),
        "gate_up": (f"{mlp}.gate_proj", f"{mlp}.up_proj"),
        "down": (f"{mlp}.down_proj",),
    }


def mlp_tensors(prefix: str, mlp: str) -> Tensors:
    gate, up, down = (f"{mlp}.{part}_proj" for part in ("gate", "up", "down"))
    return {f"{prefix}gate_up": (gate, up), f"{prefix}down": (down,)}


@dataclass(frozen=True)
class Family:
    name: str
    architectures: tuple[str, ...]
    decoding: Decoding
    model: str = "llama"  # the `Architecture` that it runs on
    name_hint: str = ""  # in the model's name, where families have the same files
    tensors: Tensors = field(default_factory=standard_tensors)
    config_keys: Mapping[str, str] = field(default_factory=dict)  # the usual key: this family's
    config_flags: Mapping[str, Any] = field(default_factory=dict)  # the only values that we build
    mask_tokens: tuple[str, ...] = ()  # looked up if the config has no id, before `mask_id`
    has_mask: bool = True
    stop_tokens: tuple[str, ...] = ()  # besides the config's and the tokenizer's
    trusts_generation_config: bool = True  # for more stop ids
    template_options: Mapping[str, Any] = field(default_factory=dict)
    draft_lora: str | None = None  # a folder that the checkpoint may have
    config_section: str | None = None  # that has the text model's settings
    config_values: Mapping[str, Any] = field(default_factory=dict)  # that its config leaves unsaid
    skipped_tensors: str | None = None  # a regular expression
    # Where a version has the same files but another default strategy: that, by a part of its name.
    default_by_name: Mapping[str, str] = field(default_factory=dict)


_BY_BLOCK = ("threshold", "low_confidence")
_FULL = Decoding(("low_confidence", "threshold", "threshold_dual_cache", "entropy"), "full")
_SDAR = Decoding(_BY_BLOCK, "block", blocks_follow_prompt=False, block_size=4, mask_id=151669)
_A2D: dict[str, Any] = {
    "architectures": ("A2DQwen3LMHeadModel", "A2DQwen2LMHeadModel"),
    "mask_tokens": ("<|mask|>",),
    "stop_tokens": ("<|im_end|>",),
    "trusts_generation_config": False,
    "template_options": {"enable_thinking": False},
}
_LLADA_BLOCK = "model.transformer.blocks.{}"
LAYER, _GEMMA = "model.layers.{}", "model.decoder"
_SPARSE = {
    **standard_tensors(),
    "router": (f"{LAYER}.mlp.gate",),
    **mlp_tensors("expert_", f"{LAYER}.mlp.experts.{{}}"),
    **mlp_tensors("shared_", f"{LAYER}.mlp"),
}

TEXT_ONLY: dict[str, Any] = {
    "config_section": "text_config",
    "skipped_tensors": "vision_tower|multi_modal_projector",
}
CAUSAL = Family(
    "causal",
    (),
    Decoding(("self_speculation", "autoregressive", "threshold"), "causal", shifted=True),
    has_mask=False,
)


# For a model that can't take an adapter's masks.
WITHOUT_MASKS = replace(CAUSAL.decoding, strategies=("self_speculation", "autoregressive"))


def causal(architecture: str, **changes: Any) -> Family:
    """A row for a model's own `layouts`."""
    return replace(CAUSAL, architectures=(architecture,), **changes)


def gemma_tensors(body: str, head: str = "lm_head") -> Tensors:
    layer = f"{body}.layers.{{}}"
    return {
        **standard_tensors(body, head),
        "attended_norm": (f"{layer}.post_attention_layernorm",),
        "mlp_norm": (f"{layer}.pre_feedforward_layernorm",),
        "sum_norm": (f"{layer}.post_feedforward_layernorm",),
    }


def gemma4_tensors(body: str) -> Tensors:
    layer = f"{body}.layers.{{}}"
    return {
        **gemma_tensors(body),
        # In these layers the values come from the keys' projection.
        "full_qkv": tuple(f"{layer}.self_attn.{part}_proj" for part in "qkk"),
        "query": (f"{layer}.self_attn.q_proj",),
        "shared_norm": (f"{layer}.post_feedforward_layernorm_1",),
        "experts_norm": (f"{layer}.pre_feedforward_layernorm_2",),
        "routed_norm": (f"{layer}.post_feedforward_layernorm_2",),
        "router": (f"{layer}.router.proj",),
        "router_norm": (f"{layer}.router.scale$",),
        "router_gains": (f"{layer}.router.per_expert_scale$",),
        **mlp_tensors("expert_", f"{layer}.experts.{{}}"),
        "output_gains": (f"{layer}.layer_scalar$",) * 2,
        "layer_embedding": (f"{body}.embed_tokens_per_layer",),
        "layer_inputs": (f"{body}.per_layer_model_projection",),
        "layer_inputs_norm": (f"{body}.per_layer_projection_norm",),
        "input_gate": (f"{layer}.per_layer_input_gate",),
        "input_out": (f"{layer}.per_layer_projection",),
        "input_norm": (f"{layer}.post_per_layer_input_norm",),
    }


FAMILIES = (
    CAUSAL,
    Family(
        "nemotron",
        ("NemotronLabsDiffusionModel",),
        Decoding(
            ("self_speculation", "autoregressive", *_BY_BLOCK), "causal", seeded=True, mask_id=100
        ),
        tensors=standard_tensors("encoder", "diffusion_head"),
        config_flags={"sliding_window": None},
        draft_lora="linear_spec_lora",
    ),
    Family(
        "sdar",
        ("SDARForCausalLM",),
        _SDAR,
        config_flags={"use_regular_causal": False},  # set by I-DLM, which borrows this class
        mask_tokens=("<|MASK|>", "<MASK>"),
        stop_tokens=("<|im_end|>",),
    ),
    Family(
        "stable-diffcoder",
        ("StableDiffcoderForCausalLM",),
        replace(_SDAR, threshold=0.95, mask_id=5),
    ),
    Family(
        "fast-dllm-v2",
        ("Fast_dLLM_QwenForCausalLM",),
        replace(_SDAR, shifted=True, seeded=True, block_size=32, sub_block_size=8, mask_id=151665),
        config_keys={"block_size": "bd_size"},
        mask_tokens=("|<MASK>|",),
        trusts_generation_config=False,
    ),
    Family(
        "a2d-bd3lm",
        decoding=Decoding(("low_confidence", "threshold"), "block", whole_blocks=False),
        name_hint="bd3lm",
        **_A2D,
    ),
    Family("a2d-mdlm", decoding=_FULL, name_hint="mdlm", **_A2D),
    Family(
        "dream",
        ("DreamModel",),
        Decoding(
            ("entropy", "low_confidence", "threshold", "threshold_dual_cache"), "full", shifted=True
        ),
        mask_tokens=("<|mask|>",),
        stop_tokens=("<|im_end|>", "<|dlm_pad|>"),
    ),
    Family(
        "llada",
        ("LLaDAModelLM",),
        _FULL,
        tensors={
            "embedding": ("model.transformer.wte",),
            "norm": ("model.transformer.ln_f",),
            "head": ("model.transformer.ff_out",),
            "attention_norm": (f"{_LLADA_BLOCK}.attn_norm",),
            "qkv": tuple(f"{_LLADA_BLOCK}.{part}_proj" for part in "qkv"),
            "out": (f"{_LLADA_BLOCK}.attn_out",),
            "mlp_norm": (f"{_LLADA_BLOCK}.ff_norm",),
            "gate_up": (f"{_LLADA_BLOCK}.ff_proj", f"{_LLADA_BLOCK}.up_proj"),
            "down": (f"{_LLADA_BLOCK}.ff_out",),
        },
        config_keys={
            "hidden_size": "d_model",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "num_key_value_heads": "n_kv_heads",
            "intermediate_size": "mlp_hidden_size",
            "vocab_size": "embedding_size",
            "max_position_embeddings": "max_sequence_length",
            "tie_word_embeddings": "weight_tying",
            "hidden_act": "activation_type",
        },
        config_flags={
            "block_type": "llama",
            "layer_norm_type": "rms",
            "rope": True,
            "alibi": False,
            "clip_qkv": None,
            "attention_layer_norm": False,
            "input_emb_norm": False,
            "scale_logits": False,
        },
        mask_tokens=("<|mdm_mask|>",),
        stop_tokens=("<|eot_id|>",),
    ),
    Family(
        "qwen3-moe",
        ("Qwen3MoeForCausalLM",),
        WITHOUT_MASKS,
        model="moe",
        tensors=_SPARSE,
        has_mask=False,
    ),
    Family(
        "sdar-moe",
        ("SDARMoeForCausalLM",),
        _SDAR,
        model="moe",
        tensors=_SPARSE,
        mask_tokens=("<|MASK|>", "<MASK>"),
        stop_tokens=("<|im_end|>",),
    ),
    Family(
        "llada-moe",
        ("LLaDAMoEModel", "LLaDAMoEModelLM"),
        replace(_FULL, mask_id=156895),
        model="moe",
        tensors=_SPARSE,
        config_keys={
            "moe_intermediate_size": "expert_intermediate_size",
            "intermediate_size": "dense_intermediate_size",
        },
        config_values={"norm_topk_prob": False},
        config_flags={
            "moe_router_score_function": "softmax",
            "moe_router_enable_expert_bias": False,
            "shared_expert_intermediate_size": None,
            "clip_qkv": None,
        },
        mask_tokens=("<|mask|>",),
        stop_tokens=("<|role_end|>",),
    ),
    Family(
        "llada2",
        ("LLaDA2MoeModelLM",),
        replace(
            _SDAR,
            strategies=("threshold", "threshold_edit", "low_confidence"),
            block_size=32,
            threshold=0.95,
            mask_id=156895,
        ),
        model="moe",
        tensors={
            **_SPARSE,
            "embedding": ("model.word_embeddings",),
            "qkv": (f"{LAYER}.attention.query_key_value",),
            "q_norm": (f"{LAYER}.attention.query_layernorm",),
            "k_norm": (f"{LAYER}.attention.key_layernorm",),
            "out": (f"{LAYER}.attention.dense",),
            "router_bias": (f"{LAYER}.mlp.gate.expert_bias$",),
            **mlp_tensors("shared_", f"{LAYER}.mlp.shared_experts"),
        },
        config_values={"score_function": "sigmoid", "norm_topk_prob": True},
        # LLaDA2.2 has a capacity: it limits each block's experts, and inserts and deletes tokens.
        config_flags={"expert_capacity": None, "norm_head": False, "score_function": "sigmoid"},
        mask_tokens=("<|mask|>",),
        stop_tokens=("<|role_end|>", "<|endoftext|>"),
        default_by_name={"2.1": "threshold_edit"},
    ),
    Family(
        "diffusion-gemma",
        ("DiffusionGemmaForBlockDiffusion",),
        Decoding(
            ("entropy_bound",),
            "causal",
            block_size=256,
            renoising={
                "max_denoising_steps": 48,
                "entropy_bound": 0.1,
                "t_min": 0.4,
                "t_max": 0.8,
                "stability_threshold": 1,
                "confidence_threshold": 0.005,
            },
        ),
        model="diffusion_gemma",
        tensors={
            **gemma4_tensors(_GEMMA),
            "output_gains": (
                "model.encoder.language_model.layers.{}.layer_scalar$",
                f"{_GEMMA}.layers.{{}}.layer_scalar$",
            ),
            "conditioning_norm": (f"{_GEMMA}.self_conditioning.pre_norm",),
            **mlp_tensors("conditioning_", f"{_GEMMA}.self_conditioning"),
        },
        config_section="text_config",
        config_keys={
            "block_size": "canvas_length",
            "num_experts_per_tok": "top_k_experts",
        },
        config_values={
            "norm_topk_prob": True,
            "tie_word_embeddings": True,
        },
        config_flags={"use_bidirectional_attention": "vision"},
        has_mask=False,
        skipped_tensors="vision",
    ),
)
