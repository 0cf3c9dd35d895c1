"""Tells whether a cached file still has the bytes that were written, without slowing each start.

A large file is read whole when it is written, and again whenever the file system says that it has
changed or was copied. At other starts only a sample is read, which takes in both of its ends.
"""

import hashlib
import zlib
from contextlib import suppress
from pathlib import Path

from remask.bundle.files import home

_LARGE = 64 << 20  # bytes
_BLOCK = 1 << 16
_SAMPLES = 128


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
