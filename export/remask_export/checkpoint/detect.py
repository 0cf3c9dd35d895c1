"""Tells a checkpoint's family and shape from its small files, before any weight is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from remask.bundle.files import read_json
from remask.bundle.precisions import PRECISIONS, keeps_packed
from remask.errors import ModelError
from remask.models import causal_layouts, models
from remask.models.architecture import Architecture
from remask.models.families import CAUSAL, FAMILIES, Family
from remask.models.head_config import IsDraftHead, is_head
from remask.models.llama import SLIDING_REFUSAL
from remask.models.moe import count_experts
from remask_export.checkpoint.nearest import nearest_model
from remask_export.checkpoint.quantised import Quantisation, read_quantisation

FAMILY_KEY = "remask_family"  # in the config of a fine-tuned model, whose name may not say
BASE_NAME_KEY = "remask_base_name"  # there too: the name that gives its block size and strategy
LOOPED_MODEL_FILE = "alodlm_config.json"  # its config.json claims to be a plain Qwen3
QUANTISATION_KEY = "remask_quantisation"
_NOT_OF_THE_SCALING = ("rope_theta", "partial_rotary_factor")


class Recognised(NamedTuple):
    family: Family
    architecture: Architecture
    config: dict[str, Any]  # under the usual keys

    @property
    def quantisation(self) -> Quantisation | None:
        return self.config.get(QUANTISATION_KEY)

    def bytes_in(self, precision: str) -> float:
        """Its weights in a bundle. Floats keep the checkpoint's own size, if that is smaller."""
        a, kind = self.architecture, PRECISIONS[precision]
        stored = self.config.get("dtype") or self.config.get("torch_dtype")
        size = min(kind.bytes_a_weight, 2 if stored in ("bfloat16", "float16") else 4)
        ends = a.vocab * a.hidden * (1 if a.tied else 2)
        if precision == "fp8":  # the embedding and the head stay in bf16
            return (a.parameters - ends) * size + ends * 2
        if self.quantisation and self.quantisation.method == "gguf":  # only Q4_0 keeps its size
            kept = min(self.quantisation.shares.get("Q4_0", 0) * a.parameters, a.parameters - ends)
            return kept * self.quantisation.bytes_a_weight + (a.parameters - kept) * size
        if not (self.quantisation and keeps_packed(precision)):
            return a.parameters * size
        kept = a.expert_parameters if self.quantisation.method == "mxfp4" else a.parameters - ends
        return kept * self.quantisation.bytes_a_weight + (a.parameters - kept) * size


def recognise(
    folder: Path, model: str, family: str | None = None, overrides: Mapping[str, Any] | None = None
) -> Recognised:
    """`model` is the name that the user gave, and `family` overrides what the files suggest."""
    config = overridden(read_json(folder / "config.json"), overrides or {})
    if is_head(config):
        raise IsDraftHead(model)
    names = config.get("architectures")
    # `model_type` would mislead: several diffusion models give their parent's.
    architecture = str(names[0]) if isinstance(names, list) and names else "(none given)"
    if (folder / LOOPED_MODEL_FILE).exists():
        raise ModelError("ALoDLM loops over its layers, which is unsupported")
    family = family or config.get(FAMILY_KEY)
    found = _named(family) if family else _by_architecture(architecture, model)
    kind = models()[found.model]
    if found.name == CAUSAL.name:
        kind, found = _causal_layout(str(config.get("model_type")), architecture)
    if found.config_section:
        config = {**(section := config.get(found.config_section) or {}), **config}
        config["model_type"] = section.get("model_type")
    for key, built in found.config_flags.items():
        if config.get(key) not in (None, built):
            raise ModelError(f"unsupported {found.name} variant: {key} is {config[key]!r}")
    config |= {usual: config[own] for usual, own in found.config_keys.items() if config.get(own)}
    config |= {key: value for key, value in found.config_values.items() if config.get(key) is None}
    config[QUANTISATION_KEY] = read_quantisation(folder)
    if found.name != CAUSAL.name:  # its `model_type` can be its parent's, with other arithmetic
        config["model_type"] = None
    elif found.config_section:
        _causal_layout(str(config["model_type"]), architecture)
    if count_experts(config) and "router" not in found.tensors:
        raise ModelError(f"config.json has experts, but {found.name} is a dense family")
    shape = kind.from_config(config)
    if shape.windows and found.name != CAUSAL.name and not shape.self_conditioning:
        raise ModelError(SLIDING_REFUSAL)
    return Recognised(found, shape, config)


def _causal_layout(model_type: str, architecture: str) -> tuple[type[Architecture], Family]:
    """Another model may have the same tensors and other arithmetic, and would be silently wrong."""
    layouts = causal_layouts()
    is_plain = architecture.startswith(("Llama", "Qwen2For", "Qwen3For")) or any(
        architecture in family.architectures for family in FAMILIES
    )
    if model_type not in layouts and not is_plain:
        raise ModelError(
            f"unsupported model_type {model_type}. {nearest_model(model_type)}. The causal family "
            f"has {', '.join(layouts)}: if its arithmetic is that of one of these, say so in a "
            "copy of config.json"
        )
    return layouts.get(model_type, layouts["llama"])


def short_name(model: str) -> str:
    """In lower case. In a hub cache's path, the repository's name is two folders up."""
    parts = Path(model).parts
    return (parts[-3] if parts[-2:-1] == ("snapshots",) and parts[2:] else parts[-1]).lower()


def _named(name: str) -> Family:
    for family in FAMILIES:
        if family.name == name:
            return family
    raise ModelError(f"unknown family {name}: use {', '.join(f.name for f in FAMILIES)}")


def _by_architecture(architecture: str, model: str) -> Family:
    every = [*(layout for _, layout in causal_layouts().values()), *FAMILIES]
    candidates = [family for family in every if architecture in family.architectures]
    if not candidates:
        raise ModelError(
            f"unsupported architecture {architecture}. {nearest_model(architecture)}. "
            "docs/models.md lists them all"
        )
    hinted = [family for family in candidates if family.name_hint in short_name(model)]
    if len(hinted) != 1:
        choices = " or ".join(family.name for family in candidates)
        raise ModelError(f"the files of {model} don't say its family: pass --family {choices}")
    return hinted[0]


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As vLLM's --hf-overrides. Objects are merged, except `rope_scaling`, which is replaced."""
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
