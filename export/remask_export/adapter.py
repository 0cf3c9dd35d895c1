"""The adapter's file format: a mask embedding, low-rank weights and token pairs, as safetensors."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from remask.bundle.bundle import Origin
from remask.bundle.files import replacing
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask_export.checkpoint.tensors import open_safetensors

ADAPTER_FILE = "adapter.safetensors"
FORMAT_VERSION = 1
PAIRS = "pairs"  # int32 rows of (token, next token, count), from the answers that it learned from


@dataclass(frozen=True)
class Adapter:
    """Holds `mask_embedding`, and for each projection `layers.N.qkv.a` and `.b`: y += x aᵀ bᵀ."""

    path: Path
    base: Origin
    masks: int  # the most masks in a block that it was trained on

    @classmethod
    def open(cls, path: str | Path) -> "Adapter":
        path = Path(path).expanduser()
        path = path / ADAPTER_FILE if path.is_dir() else path
        if not path.is_file():
            raise ModelError(f"no adapter at {path}: `remask adapt` makes one")
        with open_safetensors(path) as file:
            header = json.loads((file.metadata() or {}).get("remask", "{}"))
        if "format_version" not in header:
            raise ModelError(f"{path} is not an adapter made by `remask adapt`")
        if header["format_version"] > FORMAT_VERSION:
            raise ModelError(f"{path} was written by a newer Remask: upgrade to open it")
        return cls(path, Origin(**header["base"]), header["masks"])

    def write(self, tensors: dict[str, np.ndarray], pairs: np.ndarray) -> None:
        header = {"format_version": FORMAT_VERSION, "base": asdict(self.base), "masks": self.masks}
        halved = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
        with replacing(self.path) as partial:
            save_file(
                halved | {PAIRS: pairs.astype(np.int32)},
                partial,
                metadata={"remask": json.dumps(header)},
            )
            partial.chmod(0o644)  # the library makes it private to its owner

    def digest(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()[:16]

    def pairs(self) -> np.ndarray:
        with open_safetensors(self.path) as file:
            return file.get_tensor(PAIRS)

    def read(self, architecture: Architecture) -> dict[str, np.ndarray]:
        with open_safetensors(self.path) as file:
            names = sorted(set(file.keys()) - {PAIRS})
            tensors = {name: file.get_tensor(name).astype(np.float32) for name in names}
        rank = len(tensors.get("layers.0.qkv.a", ()))
        if {name: t.shape for name, t in tensors.items()} != adapter_shapes(architecture, rank):
            raise ModelError(f"{self.path} was made for {self.base.model}, of another shape")
        return tensors


def adapter_shapes(architecture: Architecture, rank: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {"mask_embedding": (architecture.hidden,)}
    for name, (outputs, inputs) in architecture.layer_matrices.items():
        shapes[f"{name}.a"], shapes[f"{name}.b"] = (rank, inputs), (outputs, rank)
    return shapes
