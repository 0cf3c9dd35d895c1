"""Reads and writes PEFT's LoRA files, which have a module for each part of a fused matrix."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from remask.bundle.files import read_json, replacing
from remask.bundle.loras import LowRank
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.models.families import Family
from remask.program.ops import Attention, Linear
from remask_export.checkpoint.tensors import open_safetensors

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"

_WRAPPER = "base_model.model."
# What PEFT puts before a layer's number depends on which class it wrapped.
_IN_A_LAYER = re.compile(r"(?!.*(?:vision|visual|audio|mtp)).*?(?:layers|blocks)\.(\d+\..+)")
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")
# With these settings, an adapter does more than add a product to a matrix.
_UNAPPLIED = ("use_dora", "use_qalora", "layer_replication", "alora_invocation_tokens")
_CHANGES_BASE = re.compile("pissa|olora|corda|loftq|lora_ga")


def read_lora(folder: Path, a: Architecture, layouts: Iterable[Family]) -> dict[str, LowRank]:
    """By our matrices' names, with the scale folded in. `layouts` may have named its modules."""
    modules, factors = _read_modules(folder), {}
    in_layers = (op for op in a.program.ops if isinstance(op, Linear) and "layers." in op.name)
    for op in in_layers:
        weight, found = a.program.weights[f"{op.name}.weight"], {}
        for parts in {each.tensors.get(weight.source, ()) for each in layouts} - {()}:
            for part, rows in zip(parts, _rows_of_parts(a, op, len(parts)), strict=True):
                if (module := _tail(part.format(*weight.numbers))) in modules:
                    found[rows] = module
        if found:
            own = {rows: modules[name] for rows, name in sorted(found.items(), key=_first_row)}
            for rows, (_, down, up) in own.items():
                if (shape := (len(up), down.shape[1])) != (len(rows), op.shape[1]):
                    raise ModelError(
                        f"{folder} is for another model: its {own[rows][0]} has the shape {shape}, "
                        f"where this model's has {len(rows), op.shape[1]}"
                    )
            down, up = _fused(own, op.shape[0])
            factors[op.name] = LowRank(down, up if weight.order is None else up[weight.order])
        for name in set(found.values()):
            del modules[name]
    for name, *_ in modules.values():
        if int(str(_tail(name)).partition(".")[0]) >= a.layers:
            raise ModelError(f"{folder} is for another model: this one has no {name}")
    if modules:
        raise _unapplied(folder, min(name for name, *_ in modules.values()))
    return factors


def write_lora(folder: Path, modules: Mapping[str, LowRank], config: Mapping[str, Any]) -> None:
    """`modules` goes by a checkpoint's names, and all have one rank."""
    tensors = {
        f"{_WRAPPER}{name}.lora_{side}.weight": np.ascontiguousarray(factor)
        for name, factors in modules.items()
        for side, factor in zip("AB", factors, strict=True)
    }
    rank = len(next(iter(modules.values())).a)
    own = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(modules)}
    folder.mkdir(exist_ok=True)
    with replacing(folder / TENSOR_FILE) as partial:
        save_file(tensors, partial, metadata={"format": "pt"})
        partial.chmod(0o644)  # the library makes it private to its owner
    with replacing(folder / CONFIG_FILE) as partial:
        partial.write_text(json.dumps({**config, **own}, indent=2) + "\n", encoding="utf-8")


_Module = tuple[str, np.ndarray, np.ndarray]  # its whole name, its A, and its B times its scale


def _read_modules(folder: Path) -> dict[str | None, _Module]:
    """By their names from the layer's number on."""
    config = _read_config(folder)
    if not (folder / TENSOR_FILE).is_file():
        raise ModelError(f"{folder} has no {TENSOR_FILE}, and a pickled .bin file is never read")
    pairs: dict[str, dict[str, np.ndarray]] = {}
    with open_safetensors(folder / TENSOR_FILE) as file:
        for name in sorted(file.keys()):
            if not (match := _FACTOR.fullmatch(name.removeprefix(_WRAPPER))):
                raise _unapplied(folder, name.removeprefix(_WRAPPER))
            pairs.setdefault(match[1], {})[match[2]] = file.get_tensor(name).astype(np.float32)
    if not pairs:
        raise ModelError(f"{folder / TENSOR_FILE} has no tensors")
    modules: dict[str | None, _Module] = {}
    for name, pair in pairs.items():
        if not (tail := _tail(name)) or tail in modules:
            raise _unapplied(folder, name)
        down, up = (pair.get(side, np.zeros(0)) for side in "AB")
        if down.ndim != 2 or not len(down) or up.shape[1:] != (len(down),):
            raise ModelError(f"{folder} is damaged: the A and B of {name} don't fit each other")
        up = up * np.float32(_scale(folder, config, name, len(down)))
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise ModelError(f"{folder} is damaged: {name} holds NaN or infinity")
        modules[tail] = name, down, up
    return modules


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / CONFIG_FILE)
    if str(kind := config.get("peft_type") or "LORA").upper() != "LORA":
        raise ModelError(f"{folder} is of the type {kind}, and Remask applies only LORA")
    for key in filter(config.get, _UNAPPLIED):
        raise _unapplied(folder, key)
    if _CHANGES_BASE.match(start := str(config.get("init_lora_weights"))):
        raise ModelError(
            f"{folder} was initialised by {start}, which changes the base's weights too: "
            "have PEFT convert it to a plain LoRA, or merge it"
        )
    return config


def _scale(folder: Path, config: Mapping[str, Any], module: str, rank: int) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = float(next(own, config.get("lora_alpha", 8)))
    except (AttributeError, TypeError, ValueError, re.error) as error:
        message = f"{folder / CONFIG_FILE} has no usable lora_alpha or alpha_pattern: {error}"
        raise ModelError(message) from None
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _rows_of_parts(a: Architecture, op: Linear, parts: int) -> list[range]:
    """Three parts are queries, keys and values. Any others are of equal size."""
    sizes = [op.shape[0] // parts] * parts
    if parts == 3:
        later = a.program.ops[a.program.ops.index(op) :]
        width = next(each.cache.width for each in later if isinstance(each, Attention))
        sizes = [op.shape[0] - 2 * width, width, width]
    return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]


def _fused(parts: Mapping[range, _Module], outputs: int) -> LowRank:
    """The As one below the other, with each B in its own rows. Parts with one A share it."""
    downs = {down.tobytes(): down for _, down, _ in parts.values()}
    ends = dict(zip(downs, accumulate(map(len, downs.values())), strict=True))
    ups = np.zeros((outputs, max(ends.values())), np.float32)
    for rows, (_, down, up) in parts.items():
        end = ends[down.tobytes()]
        ups[rows, end - len(down) : end] = up
    return LowRank(np.concatenate(list(downs.values())), ups)


def _first_row(entry: tuple[range, object]) -> int:
    return entry[0].start


def _tail(module: str) -> str | None:
    return match[1] if (match := _IN_A_LAYER.fullmatch(module)) else None


def _unapplied(folder: Path, part: str) -> ModelError:
    return ModelError(
        f"{folder} has {part}, which Remask doesn't apply. It applies a plain LoRA to the matrices "
        "of the text model's layers, but not to experts. Merge this one into its base with PEFT"
    )
