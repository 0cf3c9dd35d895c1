"""Where Remask keeps its files, and how it reads, replaces and checks them."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from remask.errors import ModelError

_LARGE = 64 << 20  # bytes
_BLOCK = 1 << 16
_SAMPLES = 128


def home() -> Path:
    return Path(os.environ.get("REMASK_HOME") or "~/.cache/remask").expanduser().absolute()


def slug(model: str) -> str:
    """A readable folder name for a hub id or a path."""
    return Path(model).name.lower().replace(":", "-")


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


def checksum(path: Path) -> str:
    """Two CRC-32s: of the whole file, and of its sample."""
    size = path.stat().st_size
    found = _crc(path, range(0, size, _BLOCK)) + _crc_of_sample(path, size)
    if size > _LARGE:
        with suppress(OSError):  # then it is read whole again next time
            (note := _note_of(path, found)).parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    return found


def is_intact(path: Path, expected: str) -> bool:
    """A large file is read whole only if the file system says that it has changed or was copied.
    At other starts only a sample is read, which takes in both of its ends."""
    try:
        if _note_of(path, expected).exists():
            return expected.endswith(_crc_of_sample(path, path.stat().st_size))
        return checksum(path) == expected
    except OSError:
        return False


def _note_of(path: Path, found: str) -> Path:
    """An empty file, which says that `path` in its present state had this checksum."""
    s = path.stat()
    state = repr((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns, found))
    return home() / "checked" / hashlib.sha256(state.encode()).hexdigest()[:16]


def _crc_of_sample(path: Path, size: int) -> str:
    last = max(size - _BLOCK, 0)
    step = max(last // _SAMPLES, _BLOCK)
    return _crc(path, [*range(0, last, step), last])


def _crc(path: Path, starts: range | list[int]) -> str:
    crc = 0
    with path.open("rb", buffering=0) as file:
        for start in starts:
            file.seek(start)
            crc = zlib.crc32(file.read(_BLOCK), crc)
    return f"{crc:08x}"
