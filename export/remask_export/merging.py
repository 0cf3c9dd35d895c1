"""Writes a checkpoint again with low-rank changes added to its matrices, and the changes alone."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from remask.bundle.files import read_json, replacing
from remask.bundle.loras import LowRank
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.detect import BASE_NAME_KEY, FAMILY_KEY, short_name
from remask_export.checkpoint.peft import write_lora
from remask_export.checkpoint.tensors import open_safetensors, shard_names

CONFIG_FILE, LORA_FOLDER = "config.json", "lora"
FINGERPRINT_FILE = "base_fingerprint.txt"  # beside the LoRA

_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "LICENSE*")


def write_merged(checkpoint: Checkpoint, lora: Mapping[str, np.ndarray], folder: Path) -> None:
    """In the same layout and types, a shard at a time. The config comes last, once it is whole.

    `lora` has `layers.N.qkv.a` and `.b`, and so on: W += b a.
    """
    source, factors = checkpoint.weights.folder, {}
    for module in {name.removesuffix(".a") for name in lora if name.endswith(".a")}:
        name, b = f"{module}.weight", lora[f"{module}.b"]
        if (order := checkpoint.architecture.program.weights[name].order) is not None:
            b = b[order.argsort()]  # it was trained on the rows in our order
        for part, rows in checkpoint.weights.parts(name).items():
            factors[part] = LowRank(lora[f"{module}.a"], b[rows])
    modules = {part.removesuffix(".weight"): each for part, each in sorted(factors.items())}
    write_lora(folder / LORA_FOLDER, modules, {"base_model_name_or_path": checkpoint.origin.model})
    (folder / LORA_FOLDER / FINGERPRINT_FILE).write_text(checkpoint.origin.fingerprint, "ascii")
    for shard in shard_names(source):
        with open_safetensors(source / shard) as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        for name in tensors.keys() & factors.keys():
            changed = tensors[name].astype(np.float32) + factors[name].b @ factors[name].a
            tensors[name] = changed.astype(tensors[name].dtype)
        with replacing(folder / Path(shard).name) as partial:
            save_file(tensors, partial, metadata={"format": "pt"})
            partial.chmod(0o644)  # the library makes it private to its owner
    for path in (path for pattern in _SMALL_FILES for path in source.glob(pattern)):
        if path.name != CONFIG_FILE and path.is_file():
            shutil.copyfile(path, folder / path.name)
    if draft := checkpoint.draft_lora:
        shutil.copytree(
            draft, folder / draft.name, copy_function=shutil.copyfile, dirs_exist_ok=True
        )
    config = read_json(source / CONFIG_FILE) | {FAMILY_KEY: checkpoint.family.name}
    config.setdefault(BASE_NAME_KEY, short_name(checkpoint.origin.model))
    with replacing(folder / CONFIG_FILE) as partial:
        partial.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
