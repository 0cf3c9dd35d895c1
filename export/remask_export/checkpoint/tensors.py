"""The tensors in a checkpoint's safetensors files, which are read a few rows at a time."""

import json
import math
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from remask.bundle.files import read_json
from remask.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

FLOAT_TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
_INTEGER_TYPES = {"U8": np.uint8, "I32": np.int32, "I64": np.int64}
_TYPES = FLOAT_TYPES | _INTEGER_TYPES | {"F8_E4M3": ml_dtypes.float8_e4m3fn}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:\.weight)?")
_GPT_OSS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:_(bias|blocks|scales))?")


class Stored(NamedTuple):
    name: str
    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str
    is_transposed: bool = False  # the file has the matrix column by column

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Read rows by their byte offset, because safetensors can't return FP8 arrays to NumPy."""
        if self.dtype not in _TYPES:
            raise ModelError(f"tensor {self.name} has the unsupported type {self.dtype}")
        (rows, *others), dtype = self.shape or (1,), np.dtype(_TYPES[self.dtype])
        if self.is_transposed:
            columns = np.memmap(self.file, dtype, "r", self.offset, self.shape[::-1])
            return np.array(columns.T[start:stop], order="C")
        count, width = len(range(rows)[start:stop]), math.prod(others)
        offset = self.offset + start * width * dtype.itemsize
        return np.fromfile(self.file, dtype, count * width, offset=offset).reshape(count, *others)


def shard_names(folder: Path) -> list[str]:
    """Only these files hold the model: others beside them can be adapters or copies."""
    weight_map = read_json(folder / INDEX_FILE, required=False).get("weight_map")
    return sorted(set(weight_map.values())) if weight_map else [SINGLE_FILE]


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise ModelError(f"{path} is damaged or half downloaded: {error}") from None


def list_tensors(folder: Path) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for path in (folder / name for name in shard_names(folder)):
        if not path.is_file():
            raise ModelError(
                f"{path} is missing: the checkpoint is half downloaded, or is not in "
                "safetensors format (pickled .bin and .pt files are never read)"
            )
        with open_safetensors(path), path.open("rb") as file:  # the first checks the header
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                offset = file.tell() + entry["data_offsets"][0]
                stored[name] = Stored(name, path, offset, tuple(entry["shape"]), entry["dtype"])
    return {each.name: each for whole in stored.values() for each in _unstacked(whole, stored)}


def _unstacked(whole: Stored, names: Container[str]) -> Iterator[Stored]:
    """Experts that are saved as one tensor appear as they do when each is saved by itself."""
    match = _GPT_OSS.fullmatch(whole.name)
    if match and f"{match[1]}.{match[2]}_bias" in names and whole.shape and whole.dtype in _TYPES:
        kind, shape = match[3] or "weight", whole.shape[1:]
        size = math.prod(shape) * np.dtype(_TYPES[whole.dtype]).itemsize
        is_transposed = kind == "weight"  # only gpt-oss has such biases, and it stores [in, out]
        shape = shape[::-1] if is_transposed else shape
        for index in range(whole.shape[0]):
            name, offset = f"{match[1]}.{index}.{match[2]}.{kind}", whole.offset + index * size
            yield Stored(name, whole.file, offset, shape, whole.dtype, is_transposed)
        return
    match = _STACKED.fullmatch(whole.name)
    if not match or len(whole.shape) != 3 or whole.dtype not in FLOAT_TYPES:
        yield whole
        return
    modules = ["down_proj"] if match[2] == "down_proj" else ["gate_proj", "up_proj"]
    shape = whole.shape[1] // len(modules), whole.shape[2]
    size = math.prod(shape) * np.dtype(FLOAT_TYPES[whole.dtype]).itemsize
    for index in range(whole.shape[0] * len(modules)):
        name = f"{match[1]}.{index // len(modules)}.{modules[index % len(modules)]}.weight"
        yield Stored(name, whole.file, whole.offset + index * size, shape, whole.dtype)
