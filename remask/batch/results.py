"""The results file: OpenAI's batch output, which is also all the state that a resume needs."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from remask.batch.items import Item
from remask.bundle.files import replacing
from remask.gateway.apis.fields import Object
from remask_client import InvalidRequest

_START = b'{"id": "batch_req_'


class Results:
    def __init__(self, path: Path, items: Sequence[Item]) -> None:
        """Answers in the file are kept. Error rows are tried again."""
        self._path, self._items = path, items
        self.rows = {row["id"]: row for row in _read(path) if not row["error"]}
        if strangers := self.rows.keys() - {item.id for item in items}:
            raise InvalidRequest(
                f"{path} holds answers to other rows, or from another model or settings "
                f"({len(strangers)}): choose another --output"
            )
        self.tidy()

    @property
    def failures(self) -> int:
        return sum(bool(row["error"]) for row in self.rows.values())

    def add(self, item: Item, status: int, body: Object) -> None:
        error = body.get("error")
        self.rows[item.id] = row = {
            "id": item.id,
            "custom_id": item.custom_id,
            "line": item.line,
            "response": {"status_code": status, "request_id": item.id, "body": body},
            "error": error
            and {"code": error.get("code") or error.get("type"), "message": error["message"]},
        }
        with self._path.open("ab") as file:
            file.write(_encode(row))

    def tidy(self) -> None:
        """Atomically rewrite the file in the input's order."""
        with replacing(self._path) as partial, partial.open("wb") as file:
            for item in self._items:
                if row := self.rows.get(item.id):
                    file.write(_encode(row | {"line": item.line}))


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Lock the results file, since two runs on it would answer its rows twice."""
    if path.exists() and not path.is_file():
        raise InvalidRequest(f"--output must be a plain file, and {path} is not")
    lock = path.with_name(f"{path.name}.lock")
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise InvalidRequest(f"another run is writing {path}") from None
    try:
        with held:
            yield
    finally:
        lock.unlink(missing_ok=True)


def holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_START)) == _START


def _read(path: Path) -> Iterator[Object]:
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if isinstance(row, dict) and row.keys() >= {"id", "response", "error"}:
            yield row
        elif line.strip() and not (number == len(lines) and _START.startswith(line[: len(_START)])):
            # Only the last line may be broken, by a kill.
            raise InvalidRequest(f"{path}, line {number}, is no result: choose another --output")


def _encode(row: Object) -> bytes:
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
