"""Tells a checkpoint's family and shape from its small files, before any weight is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from remask_export.architecture import Architecture
from remask_export.bodies import KNOWN_MODEL_TYPES, SLIDING_REFUSAL
from remask_export.dflash_config import IsDraftHead, is_head
from remask_export.errors import ModelError
from remask_export.families import CAUSAL, CAUSAL_LAYOUTS, FAMILIES, Family
from remask_export.files import read_json
from remask_export.linear import PRECISIONS, keeps_packed
from remask_export.overrides import overridden
from remask_export.quantised_checkpoints import Quantisation, read_quantisation

FAMILY_KEY = "remask_family"  # in the config of a fine-tuned model, whose name may not say
BASE_NAME_KEY = "remask_base_name"  # there too: the name that gives its block size and strategy
LOOPED_MODEL_FILE = "alodlm_config.json"  # its config.json claims to be a plain Qwen3
QUANTISATION_KEY = "remask_quantisation"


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
        if not (self.quantisation and keeps_packed(precision)):
            return a.parameters * size
        return (a.parameters - ends) * self.quantisation.bytes_a_weight + ends * size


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
    if found is CAUSAL:
        found = CAUSAL_LAYOUTS.get(str(config.get("model_type")), CAUSAL)
    if found.config_section:
        config = {**(section := config.get(found.config_section) or {}), **config}
        config["model_type"] = section.get("model_type")
    for key, built in found.config_flags.items():
        if config.get(key) not in (None, built):
            raise ModelError(f"unsupported {found.name} variant: {key} is {config[key]!r}")
    config |= {usual: config[own] for usual, own in found.config_keys.items() if config.get(own)}
    config |= {key: value for key, value in found.config_values.items() if config.get(key) is None}
    config[QUANTISATION_KEY] = read_quantisation(folder)
    if found.name == CAUSAL.name:
        _check_known(config, architecture)
    elif not found.config_section and config.get("model_type") not in ("qwen2", "qwen3"):
        config["model_type"] = (
            None  # a diffusion model's can be its parent's, with other arithmetic
        )
    shape = Architecture.from_config(config)
    if shape.windows and found.name != CAUSAL.name and not shape.self_conditioning:
        raise ModelError(SLIDING_REFUSAL)
    if shape.experts and "router" not in found.tensors:
        raise ModelError(f"config.json has experts, but {found.name} is a dense family")
    return Recognised(found, shape, config)


def _check_known(config: Mapping[str, Any], architecture: str) -> None:
    """Another model may have the same tensors and other arithmetic, and would be silently wrong."""
    kind = config.get("model_type")
    is_plain = architecture.startswith(("Llama", "Qwen2For", "Qwen3For")) or any(
        architecture in family.architectures for family in FAMILIES if family is not CAUSAL
    )
    if kind not in KNOWN_MODEL_TYPES and not is_plain:
        causal = ", ".join(each for each in KNOWN_MODEL_TYPES if "diffusion" not in each)
        raise ModelError(
            f"unsupported model_type {kind}: the causal family has {causal}. "
            "If its arithmetic is that of one of these, say so in a copy of config.json"
        )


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
    candidates = [family for family in FAMILIES if architecture in family.architectures]
    if not candidates:
        known = ", ".join(dict.fromkeys(name for f in FAMILIES for name in f.architectures))
        raise ModelError(f"unsupported architecture {architecture}; Remask runs {known}")
    hinted = [family for family in candidates if family.name_hint in short_name(model)]
    if len(hinted) != 1:
        choices = " or ".join(family.name for family in candidates)
        raise ModelError(f"the files of {model} don't say its family: pass --family {choices}")
    return hinted[0]
