"""A checkpoint's own LoRA, from PEFT's files. It is not merged, since only draft passes use it."""

import math
from pathlib import Path

import numpy as np

from remask.bundle.files import read_json
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.models.families import Family
from remask_export.checkpoint.tensors import open_safetensors

CONFIG_FILE, TENSOR_FILE = "adapter_config.json", "adapter_model.safetensors"


def read_draft_lora(
    folder: Path, family: Family, architecture: Architecture
) -> dict[str, np.ndarray]:
    """Its tensors under an adapter's names, with the scale folded in."""
    config = read_json(folder / CONFIG_FILE)
    if not (folder / TENSOR_FILE).is_file():
        raise ModelError(f"{folder / TENSOR_FILE} is missing: pass --no-adapter to do without it")
    with open_safetensors(folder / TENSOR_FILE) as file:
        names = file.keys()
        # What PEFT puts before `layers` depends on which module it wrapped.
        stored = {_tail(name): file.get_tensor(name).astype(np.float32) for name in names}
    tensors = {}
    for name, shape in architecture.layer_matrices.items():
        weight = architecture.program.weights[f"{name}.weight"]
        first, *others = (_tail(p.format(*weight.numbers)) for p in family.tensors[weight.source])
        keys = [f"{first}.lora_{side}.weight" for side in "AB"]
        if others or not all(key in stored for key in keys):
            continue
        a, b = map(stored.pop, keys)
        if (a.shape, b.shape) != ((len(a), shape[1]), (shape[0], len(a))):
            raise ModelError(f"{folder} doesn't fit the model at {first}")
        divisor = math.sqrt(len(a)) if config.get("use_rslora") else len(a)
        tensors[f"{name}.a"], tensors[f"{name}.b"] = a, b * (config.get("lora_alpha", 8) / divisor)
    if stored:
        raise ModelError(
            f"{folder} has tensors that Remask can't use, such as {min(stored)}: "
            "pass --no-adapter to do without it"
        )
    return tensors


def _tail(name: str) -> str:
    return name.rpartition("layers.")[2].replace(".default.", ".")
