"""How each kind of transformer differs from Llama, as fields of `Architecture`.

Several kinds have Llama's tensor names and other arithmetic, so only the config tells them apart.
"""

from collections.abc import Callable, Mapping
from typing import Any

from remask_export.errors import ModelError
from remask_export.rope import read_rope

Config = Mapping[str, Any]
Fields = dict[str, Any]

SLIDING_REFUSAL = "sliding-window attention is unsupported in this family"

_QWEN = (["Qwen2ForCausalLM"], ["Qwen3ForCausalLM"])
_NO_ROPE = {"rope_type": "proportional", "rope_theta": 1.0, "partial_rotary_factor": 0}
# What transformers assumes where a config is silent, as those of Gemma 3 mostly are.
DEFAULTS: dict[str, Fields] = {
    "mistral": {"sliding_window": 4096},
    "smollm3": {"tie_word_embeddings": True, "no_rope_layer_interval": 4, "rope_theta": 2e6},
    "gemma3_text": {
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
    },
}


def read_body(config: Config, usual: Fields) -> Fields:
    """`usual` has the sizes that every config gives in the same way."""
    read = _BODIES.get(str(config.get("model_type")), _llama)
    try:
        own = read(config, usual)
    except KeyError as error:
        raise ModelError(f"config.json needs {error}") from None
    built = "gelu_pytorch_tanh" if own.get("gelu") else "silu"
    if (given := config.get("hidden_activation") or config.get("hidden_act") or built) != built:
        raise ModelError(f"unsupported activation {given}: only {built} is built")
    return usual | own


def _llama(config: Config, usual: Fields) -> Fields:
    rope = read_rope(config, may_be_partial=bool(usual["experts"]))
    return {"rope": rope, "windows": _qwen_windows(config, usual["layers"])}


def _mistral(config: Config, usual: Fields) -> Fields:
    window = config.get("sliding_window") or 0
    window *= window < usual["max_positions"]
    return {"rope": read_rope(config), "windows": _windows(config, usual, window, every=0)}


def _phi3(config: Config, usual: Fields) -> Fields:
    """Past its first trained length, longrope turns all earlier tokens anew, which no cache can."""
    rope = read_rope(config, may_be_partial=True)
    if rope["rope_type"] == "longrope":
        trained = config.get("original_max_position_embeddings")
        trained = rope["original_max_position_embeddings"] = (
            trained or rope["original_max_position_embeddings"]
        )
        rope.setdefault("factor", usual["max_positions"] / trained)
        usual = usual | {"max_positions": min(trained, usual["max_positions"])}
    window = config.get("sliding_window") or 0
    window *= window < usual["max_positions"]
    return usual | {"rope": rope, "windows": _windows(config, usual, window, every=0)}


def _smollm3(config: Config, usual: Fields) -> Fields:
    layers, every = range(usual["layers"]), config["no_rope_layer_interval"]
    turns = config.get("no_rope_layers") or [(layer + 1) % every for layer in layers]
    unturned = [layer for layer in layers if not turns[layer]]
    window = (config.get("use_sliding_window") and config.get("sliding_window")) or 0
    kinds = ["sliding_attention" if n in unturned else "full_attention" for n in layers]
    return {
        "rope": read_rope(config),
        "windows": _windows({"layer_types": config.get("layer_types") or kinds}, usual, window, 0),
        "other_layers": _other_layers(usual, unturned, _NO_ROPE),
    }


def _granite(config: Config, usual: Fields) -> Fields:
    """Its factor on each block's output becomes the unit of the residual stream."""
    unit = config.get("residual_multiplier", 1)
    return {
        "rope": read_rope(config),
        "embedding_scale": config.get("embedding_multiplier", 1) / unit,
        "eps": usual["eps"] / unit**2,
        "attention_scale": config.get("attention_multiplier", 1),
        "logit_scale": 1 / config.get("logits_scaling", 1),
    }


def _gemma3(config: Config, usual: Fields) -> Fields:
    for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if config.get(key):
            raise ModelError(f"unsupported Gemma 3 variant: {key} is {config[key]!r}")
    given = config.get("rope_parameters") or {}
    sliding = {"rope_theta": config["rope_local_base_freq"], **given.get("sliding_attention", {})}
    full = {**(config.get("rope_scaling") or {}), **(given.get("full_attention") or {})}
    windows = _windows(config, usual, config["sliding_window"], config["sliding_window_pattern"])
    whole = [layer for layer in range(usual["layers"]) if not (windows and windows[layer])]
    return {
        "rope": read_rope({"rope_parameters": sliding}),
        "windows": windows,
        "other_layers": _other_layers(usual, whole, read_rope({**config, "rope_parameters": full})),
        "gelu": True,
        "norm_offset": 1.0,
        "embedding_scale": usual["hidden"] ** 0.5,
        "attention_scale": config["query_pre_attn_scalar"] ** -0.5,
        "logit_cap": config.get("final_logit_softcapping"),
    }


def _diffusion_gemma(config: Config, usual: Fields) -> Fields:
    """A config that transformers has saved again has the full layers' sizes layer by layer."""
    saved: Config = next(iter((config.get("per_layer_config") or {}).values()), {})
    sliding, full = (
        read_rope({"rope_parameters": config["rope_parameters"][kind]})
        for kind in ("sliding_attention", "full_attention")
    )
    whole = [layer for layer, kind in enumerate(config["layer_types"]) if kind == "full_attention"]
    heads = {
        "kv_heads": saved.get("num_key_value_heads") or config.get("num_global_key_value_heads"),
        "head_dim": saved.get("head_dim") or config.get("global_head_dim"),
    }
    return {
        "rope": sliding,
        "windows": _windows(config, usual, config["sliding_window"], every=0),
        "other_layers": _other_layers(usual | {k: v for k, v in heads.items() if v}, whole, full),
        "embedding_scale": usual["hidden"] ** 0.5,
        "attention_scale": 1.0,
        "logit_cap": config.get("final_logit_softcapping", 30.0),
        **dict.fromkeys(("gelu", "value_norm", "self_conditioning"), True),
    }


def _other_layers(sizes: Fields, layers: list[int], rope: Fields) -> Fields | None:
    own = {"kv_heads": sizes["kv_heads"], "head_dim": sizes["head_dim"], "rope": rope}
    return {"layers": layers, **own} if layers else None


def _windows(config: Config, usual: Fields, window: int, every: int) -> tuple[int, ...]:
    """By `layer_types`, or else in all layers but each `every`-th."""
    count = usual["layers"]
    slides = [not every or bool((layer + 1) % every) for layer in range(count)]
    if kinds := config.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in kinds]
        if sum(slides) + kinds.count("full_attention") != count or len(kinds) != count:
            raise ModelError(
                f"config.json needs full_attention or sliding_attention for each of its {count} "
                "layers in layer_types"
            )
    return tuple(window * each for each in slides) if window and any(slides) else ()


def _qwen_windows(config: Config, layers: int) -> tuple[int, ...]:
    """As in transformers, `layer_types` takes precedence over `max_window_layers`."""
    kinds, is_enabled = config.get("layer_types"), config.get("use_sliding_window")
    if not is_enabled and "sliding_attention" not in (kinds or ()):
        return ()
    if config.get("architectures") not in _QWEN:
        raise ModelError(SLIDING_REFUSAL)
    window, first = config.get("sliding_window", 4096), config.get("max_window_layers", 28)
    if kinds is None:
        if not isinstance(first, int):
            raise ModelError(f"config.json needs an integer for max_window_layers, not {first!r}")
        slides = (window is not None and layer >= first for layer in range(layers))
        kinds = ["sliding_attention" if each else "full_attention" for each in slides]
    if not (pattern := _windows({"layer_types": kinds}, {"layers": layers}, 1, 0)):
        return ()
    if not is_enabled or not isinstance(window, int) or window <= 0:
        raise ModelError(
            "config.json has sliding-window layers, so it needs use_sliding_window and a positive "
            "integer for sliding_window"
        )
    return tuple(window * each for each in pattern)


_BODIES: dict[str, Callable[[Config, Fields], Fields]] = {
    **dict.fromkeys(("llama", "qwen2", "qwen3"), _llama),
    **dict.fromkeys(("mistral", "ministral3"), _mistral),
    "smollm3": _smollm3,
    "granite": _granite,
    "gemma3_text": _gemma3,
    "phi3": _phi3,
    "diffusion_gemma_text": _diffusion_gemma,
}
KNOWN_MODEL_TYPES = tuple(_BODIES)
