"""A checkpoint, from a folder or the hub. None of its code is run, and no pickle is read."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from remask.bundle.bundle import Origin, Vocabulary
from remask.bundle.files import read_json
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.models.families import Decoding, Family
from remask_export.checkpoint.detect import BASE_NAME_KEY, Recognised, recognise, short_name
from remask_export.checkpoint.hub import VetDownload, check_files, download, gguf_refusal
from remask_export.checkpoint.vocabulary import read_vocabulary
from remask_export.checkpoint.weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    origin: Origin
    family: Family
    architecture: Architecture
    decoding: Decoding  # the family's, with this checkpoint's block size and mask
    vocabulary: Vocabulary
    weights: Weights
    draft_lora: Path | None

    @classmethod
    def open(
        cls,
        model: str | Path,
        revision: str | None = None,
        family: str | None = None,
        vet: Callable[[Recognised], None] = lambda recognised: None,
        vet_download: VetDownload = lambda recognised, download: None,
        overrides: Mapping[str, Any] | None = None,
    ) -> "Checkpoint":
        """Both `vet`s can refuse the model, by raising, before any weights are downloaded."""

        def inspect(small_files: Path, name: str) -> Recognised:
            vet(recognised := recognise(small_files, name, family, overrides))
            return recognised

        folder, recognised, name, revision = locate(model, revision, inspect, vet_download)
        found, architecture, config = recognised
        weights = Weights(folder, found, architecture)
        vocabulary = read_vocabulary(folder, recognised)
        base_name = str(config.get(BASE_NAME_KEY) or name)
        block_size = config.get("block_size") or _block_size_in(base_name, found)
        decoding = replace(found.decoding, block_size=block_size, mask_id=vocabulary.mask_id)
        decoding = _with_own_defaults(decoding, found, folder, base_name)
        lora = folder / found.draft_lora if found.draft_lora else None
        origin = Origin(name, revision, weights.fingerprint())
        lora = lora if lora and lora.is_dir() else None
        return cls(origin, found, weights.architecture, decoding, vocabulary, weights, lora)


def locate(
    model: str | Path,
    revision: str | None,
    inspect: Callable[[Path, str], Recognised],
    vet_download: VetDownload = lambda recognised, download: None,
) -> tuple[Path, Recognised, str, str]:
    """The model's folder, what `inspect` made of its small files, its name and its revision."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision:
            raise ModelError(f"a revision applies to a hub id, and {model} is a folder")
        files = (path for depth in ("*", "*/*", "*/*/config.json") for path in folder.glob(depth))
        check_files(str(folder), [path.relative_to(folder).as_posix() for path in files], folder)
        vet_download(recognised := inspect(folder, name := str(folder.resolve())), {})
        return folder, recognised, name, _folder_revision(folder, recognised.family)
    if folder.suffix.lower() == ".gguf":
        raise gguf_refusal(str(model))
    if folder.exists():
        raise ModelError(f"{model} is a file: name the folder that holds config.json")
    folder, recognised = download(
        str(model), revision, lambda small: inspect(small, str(model)), vet_download
    )
    return folder, recognised, str(model), folder.name


def _block_size_in(name: str, family: Family) -> int:
    """SDAR's checkpoints for other blocks than 4 may say so only by a name that ends in -b32."""
    named = re.search(r"[-_]b([1-9]\d?)(?![\da-z.])", short_name(name))
    usual = family.decoding
    return int(named[1]) if named and usual.attention == "block" else usual.block_size


def _with_own_defaults(decoding: Decoding, family: Family, folder: Path, name: str) -> Decoding:
    named = [own for hint, own in family.default_by_name.items() if hint in short_name(name)]
    decoding = replace(decoding, strategies=tuple(dict.fromkeys([*named, *decoding.strategies])))
    if not decoding.renoising:
        return decoding
    given = read_json(folder / "generation_config.json", required=False)
    given |= given.get("sampler_config") or {}
    own = {key: given[key] for key in decoding.renoising if given.get(key) is not None}
    return replace(decoding, renoising=decoding.renoising | own)


def _folder_revision(folder: Path, family: Family) -> str:
    paths = [
        *folder.iterdir(),
        *(folder.glob(f"{family.draft_lora}/*") if family.draft_lora else ()),
    ]
    files = sorted(path for path in paths if path.is_file())
    state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]
