"""Fields of other servers' APIs that would change the answer, and that Remask doesn't have."""

from collections.abc import Mapping
from typing import Any

from remask.gateway.errors import ApiError

# Each field with the values, besides null and an empty list or object, that ask for nothing.
Harmless = Mapping[str, tuple[Any, ...]]

_OPENAI: Harmless = {
    **dict.fromkeys(["functions", "audio", "moderation"], ()),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
}
_VLLM: Harmless = {
    **dict.fromkeys(["allowed_token_ids", "bad_words", "chat_template", "documents"], ()),
    **dict.fromkeys(["guided_grammar", "guided_whitespace_pattern", "structural_tag"], ()),
    **dict.fromkeys(["logits_processors", "prompt_embeds", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["thinking_token_budget", "repetition_detection", "vllm_xargs"], ()),
    **dict.fromkeys(["use_beam_search", "return_token_ids"], (False,)),
    **dict.fromkeys(["include_stop_str_in_output", "return_tokens_as_token_ids"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "include_reasoning"], (True,)),
    "length_penalty": (1,),
}
_LLAMA_SERVER: Harmless = {
    **dict.fromkeys(["grammar", "lora"], ("",)),
    **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
    **dict.fromkeys(["typical_p", "tfs_z"], (1,)),
    "n_probs": (0,),
    "top_n_sigma": (-1, 0),
}
EVERYWHERE: Harmless = {**_OPENAI, **_VLLM, **_LLAMA_SERVER}

# Fields that are ignored without a warning, because they change no answer.
_LABELS = {"store", "metadata", "client_metadata", "safety_identifier", "request_id"}
_CACHE_HINTS = {"prompt_cache_key", "prompt_cache_retention", "cache_control", "cache_prompt"}
_SCHEDULING_HINTS = {"service_tier", "id_slot", "t_max_prompt_ms"}
_MERCURY_HINTS = {"realtime", "nextEdit", "reasoning_summary", "reasoning_summary_wait"}
# Fields that `Body` reads before it is validated, and that need no warning either.
_READ_EARLY = {"extra_body", "structured_outputs", "n_predict", "best_of", "prompt_logprobs"}
NO_WARNING = _LABELS | _CACHE_HINTS | _SCHEDULING_HINTS | _MERCURY_HINTS | _READ_EARLY


def unsupported(param: str, message: str = "") -> ApiError:
    return ApiError(400, message or f"{param} is not supported", "unsupported_parameter", param)


def refuse_fields(given: Mapping[str, Any], fields: Harmless) -> None:
    for name in given.keys() & fields.keys():
        if given[name] not in (None, [], {}, *fields[name]):
            raise unsupported(name)
    if given.get("web_search_options") is not None:  # an empty object turns it on
        raise unsupported("web_search_options")
    if type(given.get("prompt_logprobs")) is int or given.get("prompt_logprobs"):  # 0 asks too
        advice = "use echo with logprobs on /v1/completions"
        raise unsupported("prompt_logprobs", f"prompt_logprobs is not supported: {advice}")
    if given.get("best_of") not in (None, 1, given.get("n")):
        raise unsupported("best_of", "best_of is not supported, unless it equals n")
