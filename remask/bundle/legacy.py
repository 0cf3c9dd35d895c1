"""Opens bundles of formats 1 and 2, in memory: nothing is written, so they still open in 0.1.

Their weights have today's names. Their ONNX graph is the only index of those weights, and their
manifest has one set of fields for all models.
"""

from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import onnx_ir as ir

from remask.errors import ModelError
from remask.models import models
from remask.models.architecture import OPTIONAL_WEIGHTS


def read_index(folder: Path, graphs: Collection[str]) -> dict[str, list[Any]]:
    """As today's index has it. A name with a colon is a constant of the graph, and no weight."""
    try:
        values = [v for name in graphs for v in ir.load(folder / name).graph.initializers.values()]
    except Exception as error:  # protobuf's, or the system's
        raise ModelError(f"can't load {folder}: {error}") from None
    tensors = (value.const_value for value in values if ":" not in str(value.name))
    return {
        str(each.name): [each.dtype.name, list(each.shape.numpy()), each.offset or 0]
        for each in tensors
        if isinstance(each, ir.ExternalTensor)
    }


def read_model(manifest: dict[str, Any], weights: Collection[str]) -> tuple[str, dict[str, Any]]:
    """The name of the model, and its fields."""
    old = manifest["architecture"]
    other, experts = old.get("other_layers") or {}, dict(old.get("experts") or {})
    signs = {
        "dflash": manifest.get("taps"),
        "diffusion_gemma": old.get("self_conditioning"),
        "gemma3": old.get("gelu"),
        "moe": experts,
        "smollm3": other,
        "granite": old.get("attention_scale"),
        "llama": True,
    }
    name = next(name for name, sign in signs.items() if sign)
    kinds = {".".join(weight.split(".")[-2:]) for weight in weights}
    new = old | {
        "optional": sorted(kinds.intersection(OPTIONAL_WEIGHTS)),
        "tapped_layers": manifest.get("taps"),
        "no_rope_layers": other.get("layers"),
        "full_rope": other.get("rope", old["rope"]),
        "full_kv_heads": other.get("kv_heads", old["kv_heads"]),
        "full_head_dim": other.get("head_dim", old["head_dim"]),
        "shared_width": experts.pop("shared_width", 0),
        "dense_layers": experts.pop("dense_layers", ()),
        "routing": experts,
    }
    return name, {each.name: new[each.name] for each in fields(models()[name]) if each.name in new}
