"""Changes to a checkpoint's config.json that the user asks for, as with vLLM's --hf-overrides."""

from collections.abc import Mapping
from typing import Any

from remask.errors import ModelError

_NOT_OF_THE_SCALING = ("rope_theta", "partial_rotary_factor")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An object is merged into the config's own, except `rope_scaling`, which is replaced."""
    if "quantization_config" in overrides:
        raise ModelError("quantization_config can't be overridden: it describes the stored weights")
    merged = dict(config)
    if config.get("rope_parameters") and overrides.keys() & {"rope_theta", "rope_scaling"}:
        merged["rope_parameters"] = _without_replaced(config["rope_parameters"], overrides)
    for key, value in overrides.items():
        own = merged.get(key)
        is_merged = isinstance(own, dict) and isinstance(value, dict) and key != "rope_scaling"
        merged[key] = overridden(merged[key], value) if is_merged else value
    return merged


def _without_replaced(rope: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A config's `rope_parameters` would win over an override in the older spelling."""
    if any(isinstance(value, dict) for value in rope.values()):
        raise ModelError("this model has a rope for each kind of layer: override rope_parameters")
    kept = rope.keys() & _NOT_OF_THE_SCALING if "rope_scaling" in overrides else rope.keys()
    return {key: rope[key] for key in rope if key in kept and key not in overrides}
