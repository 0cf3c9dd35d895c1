"""Tells a checkpoint's family and shape from its small files, before any weight is read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from remask_export.architecture import SLIDING_REFUSAL, Architecture
from remask_export.dflash_config import IsDraftHead, is_head
from remask_export.errors import ModelError
from remask_export.families import CAUSAL, FAMILIES, Family
from remask_export.files import read_json

FAMILY_KEY = "remask_family"  # in the config of a fine-tuned model, whose name may not say
LOOPED_MODEL_FILE = "alodlm_config.json"  # its config.json claims to be a plain Qwen3

_SPARSE_MODELS = {
    "llada2": "LLaDA2",
    "diffusion_?gemma": "DiffusionGemma",
    "llada": "LLaDA-MoE",
    "sdar": "SDAR-MoE",
}


class Recognised(NamedTuple):
    family: Family
    architecture: Architecture
    config: dict[str, Any]  # under the usual keys


def recognise(folder: Path, model: str, family: str | None = None) -> Recognised:
    """`model` is the name that the user gave, and `family` overrides what the files suggest."""
    config = read_json(folder / "config.json")
    if is_head(config):
        raise IsDraftHead(model)
    names = config.get("architectures")
    # `model_type` would mislead: several diffusion models give their parent's.
    architecture = str(names[0]) if isinstance(names, list) and names else "(none given)"
    _refuse_sparse(config, architecture)
    if (folder / LOOPED_MODEL_FILE).exists():
        raise ModelError("ALoDLM loops over its layers, which is unsupported")
    family = family or config.get(FAMILY_KEY)
    found = _named(family) if family else _by_architecture(architecture, model)
    for key, built in found.config_flags.items():
        if config.get(key) not in (None, built):
            raise ModelError(f"unsupported {found.name} variant: {key} is {config[key]!r}")
    config |= {usual: config[own] for usual, own in found.config_keys.items() if config.get(own)}
    shape = Architecture.from_config(config)
    if shape.windows and found is not CAUSAL:
        raise ModelError(SLIDING_REFUSAL)
    return Recognised(found, shape, config)


def _refuse_sparse(config: Mapping[str, Any], architecture: str) -> None:
    label = f"{architecture} {config.get('model_type')}".lower()
    has_experts = any(config.get(key) for key in ("num_experts", "num_local_experts"))
    if has_experts or re.search("moe|diffusion_?gemma", label):
        known = (name for pattern, name in _SPARSE_MODELS.items() if re.search(pattern, label))
        raise ModelError(
            f"{next(known, architecture)} is a sparse mixture-of-experts model, which is "
            "unsupported: Remask runs dense models only"
        )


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
    # In a hub cache's path, the repository's name is two folders up.
    parts = Path(model).parts
    name = (parts[-3] if parts[-2:-1] == ("snapshots",) and parts[2:] else parts[-1]).lower()
    hinted = [family for family in candidates if family.name_hint in name]
    if len(hinted) != 1:
        choices = " or ".join(family.name for family in candidates)
        raise ModelError(f"the files of {model} don't say its family: pass --family {choices}")
    return hinted[0]
