"""Finds the LoRAs of `lora_modules`, and checks that each was made for the model."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from remask.bundle.bundle import Bundle, Origin
from remask.bundle.files import read_json, read_text
from remask.config import EngineConfig, SettingError, named_loras
from remask.errors import ModelError
from remask.loading.pairs import is_copy_of
from remask.models.families import FAMILIES
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.hub import cached_snapshot, download_lora
from remask_export.checkpoint.peft import CONFIG_FILE, read_lora
from remask_export.merging import FINGERPRINT_FILE, LORA_FOLDER

log = logging.getLogger(__name__)


def with_lora_folders(config: EngineConfig) -> EngineConfig:
    """With each LoRA's absolute path. Those on the hub are downloaded."""
    folders = {}
    for name, given in named_loras(config.lora_modules or ()).items():
        try:
            folders[name] = str(_folder_of(given))
        except ModelError as error:
            raise SettingError(f"LoRA {name}: {error}") from None
    return replace(config, lora_modules=folders or None)


def with_loras(bundle: Bundle, folders: Mapping[str, str]) -> Bundle:
    a, loras = bundle.architecture, {}
    layouts = [*a.layouts.values(), *(each for each in FAMILIES if each.name == bundle.family)]
    for name, folder in folders.items():
        try:
            loras[name] = read_lora(Path(folder), a, layouts)
            _check_base(Path(folder), bundle.recipe.origin)
        except ModelError as error:
            raise SettingError(f"LoRA {name}: {error}") from None
    return replace(bundle, loras=loras) if loras else bundle


def _folder_of(given: str) -> Path:
    path = Path(given).expanduser()
    if not path.exists():
        path = download_lora(given)
    # One of its files, the folder itself, or the output of `remask finetune`.
    for folder in (
        [path.parent] if path.match("adapter_*") and path.is_file() else (path, path / LORA_FOLDER)
    ):
        if (folder / CONFIG_FILE).is_file():
            return folder.absolute()
    raise ModelError(
        f"{given} has no {CONFIG_FILE}: name a LoRA that PEFT or `remask finetune` wrote"
    )


def _check_base(folder: Path, origin: Origin) -> None:
    """A quantised copy has the base's name, and a renamed copy has its weights."""
    base = str(read_json(folder / CONFIG_FILE).get("base_model_name_or_path") or "")
    is_path = base.startswith((".", "/", "~")) or base.count("/") != 1
    fingerprint = _fingerprint(folder, base, is_path)
    if fingerprint == origin.fingerprint:
        return
    is_named_alike = is_copy_of(origin.model, base) or is_copy_of(base, origin.model)
    are_both_folders = is_path and Path(origin.model).is_dir()
    if is_named_alike and not (
        fingerprint and are_both_folders and _name(base) == _name(origin.model)
    ):
        return
    if fingerprint or not (is_path or Path(origin.model).is_absolute()):
        raise ModelError(
            f"it was trained on {base}, and not on {origin.model}. To use it anyway, remove "
            f"base_model_name_or_path from a copy of its {CONFIG_FILE}"
        )
    log.warning(
        "Only the shapes show that %s fits: its base, %s, is not here", folder, base or "unnamed"
    )


def _fingerprint(folder: Path, base: str, is_path: bool) -> str | None:
    """That of the base's weights, if this machine can tell."""
    if not base:
        return None
    if (folder / FINGERPRINT_FILE).is_file():
        return read_text(folder / FINGERPRINT_FILE).strip()
    try:
        path: Path | None = Path(base).expanduser()
        if not (is_path or Path(base).exists()):
            path = cached_snapshot(base, None)
        return Checkpoint.open(path).origin.fingerprint if path and path.exists() else None
    except (ModelError, OSError, ValueError):
        return None


def _name(model: str) -> str:
    return Path(model).name
