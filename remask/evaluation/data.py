"""A task's rows: from a path, or from their publisher."""

import logging
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import TypeVar

from remask.bundle.checksums import checksum, is_intact
from remask.bundle.files import home, replacing
from remask.text.input_files.prompt_file import read_rows
from remask.text.input_files.rows import Row
from remask_client import InvalidRequest

log = logging.getLogger(__name__)

T = TypeVar("T")

PUBLISHER = "https://raw.githubusercontent.com/openai"


def download(name: str) -> Path:
    """`name` is the file's place at the publisher. It is kept in `REMASK_HOME`."""
    path, url = home() / "data" / Path(name).name, f"{PUBLISHER}/{name}"
    summed = path.with_name(f"{path.name}.checksum")
    if not _is_usable(path, summed):
        log.info("Downloading %s", url)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with urllib.request.urlopen(url, timeout=60) as response, replacing(path) as partial:
                partial.write_bytes(response.read())
                read_rows(partial)
                summed.write_text(checksum(partial), "utf-8")
        except (OSError, HTTPException, InvalidRequest) as error:
            raise InvalidRequest(f"can't download {url} ({error}): give --data") from None
    return path


def _is_usable(path: Path, summed: Path) -> bool:
    """Release 0.1 wrote no checksum, and neither does a user who puts the file there."""
    if summed.exists():
        return is_intact(path, summed.read_text("utf-8", "replace"))
    try:
        return not any(row.fault for row in read_rows(path))
    except InvalidRequest:
        return False


def read(
    path: Path, convert: Callable[[Row], T], limit: int | None, encoding: str | None = None
) -> list[T]:
    """Every row is checked. With a `limit`, those that are kept are spread over the file."""
    converted = []
    for row in read_rows(path, encoding):
        try:
            if row.fault or not isinstance(row.value, dict):
                raise InvalidRequest(row.fault or "expected a JSON object")
            converted.append(convert(row))
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}, line {row.line}: {error}") from None
    count = min(limit or len(converted), len(converted))
    return [converted[n * len(converted) // count] for n in range(count)]
