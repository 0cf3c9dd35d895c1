"""The table of GGUF architectures, and the `config.json` that a file's metadata stands for."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from remask.errors import ModelError
from remask_export.checkpoint.gguf.header import Tensor, Type
from remask_export.checkpoint.nearest import nearest_model

Config = dict[str, Any]
Tensors = Mapping[str, Tensor]

# A config's keys, and the metadata's without the architecture's name.
_REQUIRED = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_KEYS = _REQUIRED | {
    "intermediate_size": "feed_forward_length",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
    "num_dense_layers": "leading_dense_block_count",
    "no_rope_layers": "attention.rope_pattern",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "conv_L_cache": "shortconv.l_cache",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "llama_4_scaling_beta": "attention.temperature_scale",
}
_FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
_LONGEST_CONTEXT = 1 << 24
_LARGEST_GEMMA_3 = 62  # layers. Only this size scales its scores by another number than head_dim


def _mistral3(config: Config, own: Config, tensors: Tensors) -> Config:
    return {"rope_parameters": config["rope_parameters"] | {"mscale": 1.0}}


def _phi3(config: Config, own: Config, tensors: Tensors) -> Config:
    """The context ends where longrope's short factors do, as it does for a checkpoint."""
    trained = own.get("rope.scaling.original_context_length") or own["context_length"]
    rope = config["rope_parameters"] | {"rope_type": "default"}
    return {"max_position_embeddings": trained, "rope_parameters": rope}


def _gemma3(config: Config, own: Config, tensors: Tensors) -> Config:
    width = config["hidden_size"] // config["num_attention_heads"]
    is_largest = config["num_hidden_layers"] == _LARGEST_GEMMA_3
    sliding = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 1e4)}
    pattern = own.get("attention.sliding_window_pattern", 6)
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(config["num_hidden_layers"])]
    return {
        "query_pre_attn_scalar": width if is_largest else config["head_dim"],
        "sliding_window": own.get("attention.sliding_window", 0),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in pattern],
        "rope_parameters": {
            "sliding_attention": sliding,
            "full_attention": config["rope_parameters"],
        },
    }


def _gemma4(config: Config, own: Config, tensors: Tensors) -> Config:
    """The file stops a full layer's last dimensions from turning by dividing them by 1e30."""
    found, widths = _gemma3(config, own, tensors), own["feed_forward_length"]
    full, factors = (
        found["layer_types"].index("full_attention"),
        tensors["rope_freqs.weight"].read(),
    )
    share = {"rope_type": "proportional", "partial_rotary_factor": float((factors < 1e20).mean())}
    found["rope_parameters"]["full_attention"] |= share
    kv_heads = own["attention.head_count_kv"]
    if not isinstance(kv_heads, list):
        kv_heads = [kv_heads] * config["num_hidden_layers"]
    return found | {
        "head_dim": own["attention.key_length_swa"],
        "global_head_dim": own["attention.key_length"],
        "num_key_value_heads": kv_heads[found["layer_types"].index("sliding_attention")],
        "num_global_key_value_heads": kv_heads[full],
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in tensors,
        "use_double_wide_mlp": isinstance(widths, list) and widths[-1] > widths[0],
        "enable_moe_block": bool(config.get("num_experts")),
        "top_k_experts": config.get("num_experts_per_tok"),
        "vocab_size_per_layer_input": config["vocab_size"],
    }


def _lfm2(config: Config, own: Config, tensors: Tensors) -> Config:
    kv_heads = own["attention.head_count_kv"]
    return {
        "layer_types": ["full_attention" if each else "conv" for each in kv_heads],
        "num_key_value_heads": max(kv_heads),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
        "use_expert_bias": any("exp_probs_b" in name for name in tensors),
    }


def _qwen35(config: Config, own: Config, tensors: Tensors) -> Config:
    is_linear = (f"blk.{n}.ssm_a" in tensors for n in range(config["num_hidden_layers"]))
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_linear],
        "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
    }


class Row(NamedTuple):
    """What a checkpoint calls the architecture, and what llama.cpp's converter did to it."""

    architecture: str
    model_type: str
    own_keys: Callable[[Config, Config, Tensors], Config] = lambda config, own, tensors: {}
    pairs_neighbours: bool = False  # its rope pairs dimensions 2j and 2j + 1 of queries and keys
    adds_one: bool = False  # to the gains of its norms
    normalises_experts: bool = False  # the chosen experts' shares add up to 1


ARCHITECTURES = {
    "llama": Row("LlamaForCausalLM", "llama", pairs_neighbours=True),
    "mistral3": Row("Ministral3ForCausalLM", "ministral3", _mistral3, pairs_neighbours=True),
    "smollm3": Row("SmolLM3ForCausalLM", "smollm3", pairs_neighbours=True),
    "granite": Row("GraniteForCausalLM", "granite", pairs_neighbours=True),
    "phi3": Row("Phi3ForCausalLM", "phi3", _phi3),
    "qwen2": Row("Qwen2ForCausalLM", "qwen2"),
    "qwen3": Row("Qwen3ForCausalLM", "qwen3"),
    "qwen3moe": Row("Qwen3MoeForCausalLM", "qwen3_moe", normalises_experts=True),
    "qwen35": Row("Qwen3_5ForCausalLM", "qwen3_5_text", _qwen35, adds_one=True),
    "qwen35moe": Row("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", _qwen35, adds_one=True),
    "gemma3": Row("Gemma3ForCausalLM", "gemma3_text", _gemma3, adds_one=True),
    "gemma4": Row("Gemma4ForCausalLM", "gemma4_text", _gemma4),
    "lfm2": Row("Lfm2ForCausalLM", "lfm2", _lfm2),
    "lfm2moe": Row("Lfm2MoeForCausalLM", "lfm2_moe", _lfm2, normalises_experts=True),
    "dream": Row("DreamModel", "Dream"),
    "llada": Row("LLaDAModelLM", "llada", pairs_neighbours=True),
    "llada-moe": Row("LLaDAMoEModel", "llada"),
}


def row_of(metadata: Config) -> Row:
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ModelError(f"this GGUF file has the type {kind}: name the file of a whole model")
    if (name := metadata.get("general.architecture")) not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ModelError(
            f"unsupported GGUF architecture {name}. {nearest_model(str(name))}. Remask has {known}"
        )
    return ARCHITECTURES[name]


def config_of(metadata: Config, tensors: Tensors) -> Config:
    row, prefix = row_of(metadata), f"{metadata['general.architecture']}."
    own = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    vocab = tensors["token_embd.weight"].shape[0]
    config = {key: own[name] for key, name in _KEYS.items() if name in own or key in _REQUIRED}
    for key in ("intermediate_size", "num_key_value_heads", "num_attention_heads"):
        if isinstance(config.get(key), list):  # one for each layer
            config[key] = config[key][0]
    _check_sizes(config, tensors)
    config["num_hidden_layers"] -= own.get("nextn_predict_layers", 0)
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    rope = {key: own[name] for key, name in _ROPE_KEYS.items() if name in own}
    if rope.get("rope_type", "none") == "none":
        rope["rope_type"] = "default"
    if own.get("rope.dimension_count", math.inf) < config["head_dim"]:
        rope["partial_rotary_factor"] = own["rope.dimension_count"] / config["head_dim"]
    config |= {
        "architectures": [row.architecture],
        "model_type": row.model_type,
        "vocab_size": vocab,
        "tie_word_embeddings": "output.weight" not in tensors,
        "mask_token_id": metadata.get("tokenizer.ggml.mask_token_id"),
        "rope_parameters": rope,
        **({"norm_topk_prob": True} if row.normalises_experts else {}),
        **_storage(tensors),
    }
    return config | row.own_keys(config, own, tensors)


def _check_sizes(config: Config, tensors: Tensors) -> None:
    """Tracing a model with a damaged size could take all memory before any shape is compared."""
    largest = max(len(tensors), *(max(each.shape) for each in tensors.values()))
    for key, value in config.items():
        is_length = key in ("max_position_embeddings", "sliding_window")
        if isinstance(value, int) and value > (_LONGEST_CONTEXT if is_length else largest):
            raise ValueError(f"{_KEYS[key]} is {value}")


def _storage(tensors: Tensors) -> Config:
    """The types of the matrices, with the share of the weights that each has."""
    counts = Counter[Type]()
    for tensor in tensors.values():
        counts[tensor.type] += math.prod(tensor.shape) * (len(tensor.shape) > 1)
    if counts.keys() <= _FLOATS.keys():
        return {"dtype": _FLOATS[counts.most_common()[0][0]]}
    shares = {kind.name: count / counts.total() for kind, count in counts.most_common()}
    return {"quantization_config": {"quant_method": "gguf", "shares": shares}}
