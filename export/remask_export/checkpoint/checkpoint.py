"""A checkpoint, from the disk or the hub. None of its code is run, and no pickle is read."""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from remask.bundle.bundle import Origin, Vocabulary
from remask.bundle.files import read_json
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.models.families import Decoding, Family
from remask_export.checkpoint.detect import BASE_NAME_KEY, Recognised, recognise, short_name
from remask_export.checkpoint.gguf.names import has_only_gguf, is_gguf, models_in, shards_of
from remask_export.checkpoint.hub import VetDownload, check_files, download
from remask_export.checkpoint.vocabulary import read_vocabulary
from remask_export.checkpoint.weights import Weights

if TYPE_CHECKING:
    from remask_export.checkpoint.gguf_model import GgufModel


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
        if folder.is_file():
            weights, vocabulary = _open_gguf(folder).read(recognised)
        else:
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
    """The model's folder or first GGUF file, what `inspect` made of it, its name and revision."""

    def look_at(path: Path, name: str) -> Recognised:
        if path.is_file():
            return _open_gguf(path).recognise(lambda small_files: inspect(small_files, name))
        return inspect(path, name)

    path = Path(model).expanduser()
    if not path.exists():
        if path.suffix.lower() == ".gguf" and ":" not in path.name:
            raise ModelError(f"{model} doesn't exist. For a file on the hub, write owner/name:FILE")
        path, recognised, revision = download(
            str(model), revision, lambda found: look_at(found, str(model)), vet_download
        )
        return path, recognised, str(model), revision
    if revision:
        kind = "folder" if path.is_dir() else "file"
        raise ModelError(f"a revision applies to a hub id, and {model} is a {kind}")
    path = _model_at(path)
    # In the hub's cache a file is a link to one with another name.
    name = str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    vet_download(recognised := look_at(path, name), {})
    return path, recognised, name, _local_revision(path, recognised.family)


def _model_at(path: Path) -> Path:
    """A checkpoint's folder, or the first file of a GGUF model."""
    if is_gguf(path):
        first = path.with_name(shards_of(path.name)[0])
        return first if first.exists() else path
    if not path.is_dir():
        raise ModelError(
            f"{path} is a file: name the folder that holds config.json, or a GGUF file"
        )
    found = (each for depth in ("*", "*/*", "*/*/config.json") for each in path.glob(depth))
    if not has_only_gguf(files := [each.relative_to(path).as_posix() for each in found]):
        check_files(str(path), files, path)
        return path
    if len(models := models_in(files)) > 1:
        raise ModelError(f"{path} has several GGUF models: name one of {', '.join(models)}")
    return _model_at(next(path / name for name in shards_of(models[0]) if name in files))


def _open_gguf(first_file: Path) -> "GgufModel":
    """Imported here, so that other checkpoints open without the `gguf` package."""
    from remask_export.checkpoint.gguf_model import GgufModel

    return GgufModel(first_file)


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


def _local_revision(model: Path, family: Family) -> str:
    paths = [
        *(model.iterdir() if model.is_dir() else map(model.with_name, shards_of(model.name))),
        *(model.glob(f"{family.draft_lora}/*") if family.draft_lora else ()),
    ]
    files = sorted(path for path in paths if path.is_file())
    state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]
