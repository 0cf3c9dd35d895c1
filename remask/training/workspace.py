"""What a training run keeps on disk, so that it can resume after being killed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from safetensors.torch import load_file, save_file
from torch import Tensor

from remask.bundle.files import read_json, replacing
from remask.errors import ModelError
from remask.training.corpus import Example
from remask_export.checkpoint.tensors import open_safetensors

WORK_FOLDER = "work"
SAVE_EVERY_SECONDS = 60


@dataclass
class Tally:
    """How far training has come."""

    seconds: float = 0.0
    steps: int = 0
    masks: int = 0


class Workspace:
    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        """`identity` is what must stay the same for a run to be continued."""
        self._folder = folder
        self._state = folder / "state.safetensors"
        record = folder / "run.json"
        earlier = read_json(record, required=False) or identity
        if changed := [key for key in identity if earlier.get(key) != identity[key]]:
            raise ModelError(
                f"{folder.parent} holds a run with other {' and '.join(changed)}: "
                "remove it, or choose another folder with --output"
            )
        self._write(record, identity)
        batches = [read_json(path) for path in sorted(folder.glob("answers-*.json"))]
        self.examples = [Example(*pair) for batch in batches for pair in batch["examples"]]
        self.writing_seconds: float = sum(batch["seconds"] for batch in batches)

    @classmethod
    @contextmanager
    def claim(cls, output: Path, identity: dict[str, Any]) -> Iterator[Self]:
        try:
            lock = FileLock(output / WORK_FOLDER / "lock").acquire(blocking=False)
        except Timeout:
            raise ModelError(f"another run is writing to {output}") from None
        with lock:
            yield cls(output / WORK_FOLDER, identity)

    def add_examples(self, examples: list[Example], seconds: float) -> None:
        path = self._folder / f"answers-{len(self.examples):08d}.json"
        self._write(path, {"seconds": seconds, "examples": examples})
        self.examples += examples
        self.writing_seconds += seconds

    def save_state(self, tensors: dict[str, Tensor], tally: Tally) -> None:
        with replacing(self._state) as partial:
            save_file(tensors, partial, metadata={"tally": json.dumps(asdict(tally))})

    def load_state(self) -> tuple[dict[str, Tensor], Tally]:
        if not self._state.exists():
            return {}, Tally()
        with open_safetensors(self._state) as file:
            tally = Tally(**json.loads(file.metadata()["tally"]))
        return load_file(self._state), tally

    @staticmethod
    def _write(path: Path, value: Any) -> None:
        with replacing(path) as partial:
            partial.write_text(json.dumps(value), encoding="utf-8")
