"""Finds a GGUF model's files by their names. It does not need the `gguf` package."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from remask.errors import ModelError

DEFAULT_TAG = "Q4_K_M"  # as in llama-server

_SHARD = re.compile(r"(.*)-\d{5}(-of-(\d{5})\.gguf)", re.IGNORECASE)
# Image encoders, importance matrices and drafting heads, which are published beside the models.
_NO_MODEL = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^mtp-|^\.", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """By its name, or by its first bytes, since Ollama's files have no suffix."""
    if not path.is_file() or path.suffix.lower() == ".gguf":
        return path.is_file()
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def shards_of(name: str) -> list[str]:
    """All files of the model that this file is a part of."""
    if not (match := _SHARD.fullmatch(name)) or not int(match[3]):
        return [name]
    return [f"{match[1]}-{n + 1:05}{match[2]}" for n in range(int(match[3]))]


def models_in(files: Collection[str]) -> list[str]:
    """The first file of each GGUF model."""
    own = (name for name in files if not _NO_MODEL.search(PurePosixPath(name).name))
    return sorted({shards_of(name)[0] for name in own if name.lower().endswith(".gguf")})


def has_only_gguf(files: Collection[str]) -> bool:
    """Whether these relative paths have a GGUF model, and no checkpoint at the top."""
    has_weights = any(name.endswith(".safetensors") and "/" not in name for name in files)
    return bool(models_in(files)) and not has_weights


def choose(repository: str, files: Collection[str], tag: str) -> str:
    """The model whose name has `tag` as a word. With no tag, the only one, or the default type."""
    models = models_in(files)
    if len(models) == 1 and not tag:
        return models[0]
    wanted = tag or DEFAULT_TAG
    word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?=[.-]|$)", re.IGNORECASE)
    found = [name for name in models if name == wanted] or list(filter(word.search, models))
    if len(found) == 1:
        return found[0]
    if not models:
        raise ModelError(f"{repository} has no GGUF model: leave out :{tag}")
    raise ModelError(
        f"{repository} has {'several files' if found else 'no file'} in {wanted}: after a colon, "
        f"give the type or the name of one of {', '.join(found or models)}"
    )
