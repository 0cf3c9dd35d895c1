"""Where Remask keeps its files, and how it reads and replaces them."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from remask.errors import ModelError


def home() -> Path:
    return Path(os.environ.get("REMASK_HOME") or "~/.cache/remask").expanduser().absolute()


def slug(model: str) -> str:
    """A readable folder name for a hub id or a path."""
    return Path(model).name.lower()


def unique_slug(model: str) -> str:
    """Unlike `slug`, it differs between a/model and b/model."""
    return f"{slug(model)}-{hashlib.sha256(os.fsencode(model)).hexdigest()[:8]}"


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise ModelError(f"{path} is missing") from None
    except (OSError, UnicodeError) as error:
        raise ModelError(f"can't read {path}: {error}") from None


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON (half downloaded?): {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only once it is whole."""
    partial = path.with_name(path.name + ".partial")
    yield partial
    move_durably(partial, path)


def move_durably(source: Path, target: Path) -> None:
    """Move a file or a flat folder so that, after a power cut, `target` is absent or whole."""
    for path in (*(source.iterdir() if source.is_dir() else ()), source):
        _sync(path)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    # Some systems can't do this for a folder.
    with suppress(OSError) if path.is_dir() else nullcontext():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
