"""Tells from its file names that a repository or a folder is no checkpoint, and what it is."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from remask.bundle.files import read_json
from remask.errors import ModelError

LORA_FILE = "adapter_config.json"


def gguf_refusal(model: str) -> ModelError:
    return ModelError(
        f"{model} is in GGUF, which is llama.cpp's format: name the safetensors checkpoint that it "
        "was made from, and add --precision int8 or int4 for a similar size"
    )


def check_files(model: str, files: Collection[str], small_files: Path) -> None:
    """`files` are relative paths, and `small_files` is a folder with the JSON ones at the top."""
    top = [name for name in files if "/" not in name]
    has_weights = any(
        name.endswith(".safetensors") and not name.startswith("adapter") for name in top
    )
    if "config.json" in top and has_weights:
        return
    if LORA_FILE in top:
        base = read_json(small_files / LORA_FILE).get("base_model_name_or_path") or "its base model"
        raise ModelError(
            f"{model} is a LoRA without its base: merge it into {base} with PEFT's "
            "merge_and_unload, and name the folder that you save"
        )
    if not has_weights and any(name.lower().endswith(".gguf") for name in files):
        raise gguf_refusal(model)
    inner = sorted(
        str(PurePosixPath(name).parent) for name in files if name.endswith("/config.json")
    )
    if inner and "config.json" not in top:
        remedy = f"name {Path(model, inner[0])}"
        if not Path(model).is_dir():
            command = f"hf download {model} --include '{inner[0]}/*' --local-dir DIR"
            remedy = f"run `{command}`, and name DIR/{inner[0]}"
        raise ModelError(
            f"{model} has its model in a sub-folder ({', '.join(inner[:5])}): {remedy}"
        )
    if any(name.endswith((".bin", ".pt", ".pth")) for name in top) and not has_weights:
        raise ModelError(
            f"{model} is not in safetensors format, and pickled .bin and .pt files are never "
            "read: convert it, or name a copy that is"
        )
