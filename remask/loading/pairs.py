"""Looks up the drafters that are published for a model, or for a quantised copy of it."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from remask.models.architecture import Architecture
from remask.models.qwen3_5 import Qwen35

MTP = "mtp"  # as a drafter's name, the layer that comes with the model

# What a copy adds to a model's name. Any other word makes it another model.
_SUFFIX = (
    r"gguf|awq|bnb|unsloth|gptq|autoround|modelopt|quantized|dynamic|static|block|ud|i1|imatrix|qat|mtp"
    r"|(nv|mx)?fp\d+(_moe)?|b?f\d+|int\d|\d-?bits?|w\d+a\d+|g\d+|\d+g|"
    r"[it]?q\d(_(\d|[kmsl]|xx?[sl]|nl))*|\d{5}-of-\d{5}"
)


class Pair(NamedTuple):
    heads: Sequence[str] = ()
    built_in: str | None = None


_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
PAIRS = {target: Pair(**row) for target, row in _TABLE.items()}


def pair_of(model: str) -> Pair:
    return next((pair for target, pair in PAIRS.items() if is_copy_of(model, target)), Pair())


def is_copy_of(model: str, target: str) -> bool:
    """`model` is a hub id, with or without a GGUF tag, or the path of a folder or a GGUF file."""
    name = Path(model if Path(model).is_absolute() else model.partition(":")[0]).name
    if in_hub_cache := re.search(r"/models--[^/]+?--([^/]+)/snapshots/", model):
        name = in_hub_cache[1]
    owner, _, own = map(re.escape, target.rpartition("/"))
    prefix = rf"({owner}(_|\.|--))?(meta-)?"  # Llama 3.1 was first named Meta-Llama-3.1
    return bool(re.fullmatch(rf"{prefix}{own}([-_.]({_SUFFIX}))*", name, re.IGNORECASE))


def automatic_drafters(model: str, architecture: Architecture) -> list[str]:
    """What is tried with no flag, in order."""
    heads, built_in = pair_of(model)
    if isinstance(architecture, Qwen35) and architecture.has_mtp:
        built_in = MTP
    return [*heads[:1], *filter(None, [built_in])]
