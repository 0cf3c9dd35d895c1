"""A checkpoint, from a folder or the hub. None of its code is run, and no pickle is read."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from remask_export.architecture import Architecture
from remask_export.errors import ModelError
from remask_export.families import Family, recognise
from remask_export.files import read_json
from remask_export.hub import download
from remask_export.vocabulary import Vocabulary
from remask_export.weights import Weights


@dataclass(frozen=True)
class Origin:
    model: str  # a hub id, or a folder's absolute path
    revision: str  # a hub commit, or a digest of the folder's file sizes and times
    fingerprint: str  # of the weights: what an adapter is matched by


@dataclass(frozen=True)
class Checkpoint:
    origin: Origin
    family: Family
    architecture: Architecture
    vocabulary: Vocabulary
    weights: Weights

    @classmethod
    def open(cls, model: str | Path, revision: str | None = None) -> "Checkpoint":
        folder = Path(model).expanduser()
        if folder.is_dir():
            if revision:
                raise ModelError(f"a revision applies to a hub id, and {model} is a folder")
            name, revision = str(folder.resolve()), _folder_revision(folder)
        elif folder.exists():
            raise ModelError(f"{model} is a file: name the folder that holds config.json")
        else:
            folder = download(str(model), revision)
            name, revision = str(model), folder.name
        config = read_json(folder / "config.json")
        family = recognise(config)
        architecture = Architecture.from_config(config)
        weights = Weights(folder, family, architecture)
        vocabulary = Vocabulary.from_checkpoint(folder, config)
        origin = Origin(name, revision, weights.fingerprint())
        return cls(origin, family, architecture, vocabulary, weights)


def _folder_revision(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.is_file())
    state = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]
