"""A checkpoint's safetensors files, checked against its architecture and read piece by piece."""

import hashlib
import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from remask_export.architecture import Architecture
from remask_export.errors import ModelError
from remask_export.families import Family
from remask_export.files import read_json

log = logging.getLogger(__name__)

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_VALUES_A_PIECE = 1 << 22

# Our name, the checkpoint's names, the shape, and whether the weight must be there.
Expected = tuple[str, list[str], tuple[int, ...], bool]


class _Stored(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str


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


class Weights:
    """Weights under our names, such as `layers.3.qkv.weight`. Matrices are [out, in]."""

    def __init__(
        self,
        folder: Path,
        family: Family,
        architecture: Architecture,
        expected: Iterable[Expected] = (),
    ) -> None:
        """`expected` replaces the weights of a whole model."""
        self.folder, self._stored = folder, _list_tensors(folder)
        self._parts: dict[str, list[str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        expected = list(expected or expected_weights(family, architecture))
        # An optional weight that one layer has, every layer must have.
        present = {
            _kind(name) for name, parts, _, _ in expected if any(p in self._stored for p in parts)
        }
        for name, parts, shape, required in expected:
            if required or _kind(name) in present:
                self._claim(name, parts, shape)
        claimed = {part for parts in self._parts.values() for part in parts}
        unused = [n for n in self._stored if n not in claimed and not n.endswith(".inv_freq")]
        if unused:
            raise ModelError(f"the checkpoint has tensors that Remask can't use: {unused[:3]}")
        self.head = "embedding.weight" if architecture.tied else "head.weight"
        if architecture.tied and "head.weight" in self:
            pairs = zip(self.pieces("head.weight"), self.pieces(self.head), strict=True)
            if not all(np.array_equal(*pair) for pair in pairs):
                log.warning("The stored head differs from the tied embedding, and is left out")
            del self.shapes["head.weight"]

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def dtype(self, name: str) -> str:
        """Safetensors' name for a type that holds all of the weight's parts."""
        dtypes = {self._stored[part].dtype for part in self._parts[name]}
        return dtypes.pop() if len(dtypes) == 1 else "F32"

    def pieces(self, name: str) -> Iterator[np.ndarray]:
        """The weight in fp32, some rows at a time, so that memory use stays small."""
        for part in self._parts[name]:
            rows, *others = self._stored[part].shape
            step = max(1, _VALUES_A_PIECE // math.prod(others))
            for start in range(0, rows, step):
                piece = self._rows(part, start, start + step)
                if not np.isfinite(piece).all():
                    raise ModelError(f"tensor {part} holds NaN or infinity")
                yield piece

    def parts(self, name: str) -> dict[str, slice]:
        """The checkpoint's tensors that make up a weight, and the rows that each gives."""
        parts = self._parts[name]
        ends = [0, *accumulate(self._stored[part].shape[0] for part in parts)]
        return {part: slice(*ends[at : at + 2]) for at, part in enumerate(parts)}

    def read(self, name: str) -> np.ndarray:
        return np.concatenate(list(self.pieces(name)))

    def fingerprint(self) -> str:
        """Tells models apart wherever they are stored, by the first row of every tensor."""
        digest = hashlib.sha256()
        for parts in self._parts.values():
            for part in parts:
                digest.update(self._rows(part, 0, 1).tobytes())
        return digest.hexdigest()[:16]

    def _rows(self, part: str, start: int, stop: int) -> np.ndarray:
        stored = self._stored[part]
        with open_safetensors(stored.file) as file:
            return file.get_slice(part)[start : min(stop, stored.shape[0])].astype(np.float32)

    def _claim(self, name: str, parts: list[str], shape: tuple[int, ...]) -> None:
        for part in parts:
            if part not in self._stored:
                raise ModelError(f"the checkpoint lacks the tensor {part}")
        found = [self._stored[part].shape for part in parts]
        if any(not s or s[1:] != shape[1:] for s in found) or sum(s[0] for s in found) != shape[0]:
            raise ModelError(
                f"{' + '.join(parts)}: shape {' + '.join(map(str, found))}, "
                f"where config.json implies {shape}"
            )
        self._parts[name], self.shapes[name] = parts, shape


def _kind(name: str) -> tuple[str, ...]:
    return tuple(name.split(".")[-2:])


def _list_tensors(folder: Path) -> dict[str, _Stored]:
    stored = {}
    for path in (folder / name for name in shard_names(folder)):
        if not path.is_file():
            raise ModelError(
                f"{path} is missing: the checkpoint is half downloaded, or is not in "
                "safetensors format (pickled .bin and .pt files are never read)"
            )
        with open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                tensor = file.get_slice(name)
                if tensor.get_dtype() not in ("BF16", "F16", "F32"):
                    raise ModelError(f"tensor {name} has the unsupported type {tensor.get_dtype()}")
                stored[name] = _Stored(path, tuple(tensor.get_shape()), tensor.get_dtype())
    return stored


def expected_weights(family: Family, a: Architecture) -> Iterator[Expected]:
    top = [
        ("embedding", "weight", (a.vocab, a.hidden), True),
        ("norm", "weight", (a.hidden,), True),
        ("head", "weight", (a.vocab, a.hidden), not a.tied),
    ]
    layer: list[tuple[str, str, tuple[int, ...], bool]] = [
        ("attention_norm", "weight", (a.hidden,), True),
        ("mlp_norm", "weight", (a.hidden,), True),
        ("q_norm", "weight", (a.head_dim,), False),
        ("k_norm", "weight", (a.head_dim,), False),
    ]
    for module, shape in a.projections.items():
        layer += [(module, "weight", shape, True), (module, "bias", shape[:1], False)]
    for index in (None, *range(a.layers)):
        prefix = "" if index is None else f"layers.{index}."
        for module, kind, dims, required in top if index is None else layer:
            parts = [f"{part.format(index)}.{kind}" for part in family.tensors.get(module, ())]
            yield f"{prefix}{module}.{kind}", parts, dims, required
