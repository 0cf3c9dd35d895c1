"""A bundle's weights, packed for this machine's kernels once, and memory-mapped from then on."""

import hashlib
import json
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from remask.bundle.bundle import WEIGHTS_FILE, Bundle
from remask.bundle.checksums import checksum, is_intact
from remask.bundle.files import home, replacing
from remask.bundle.packed import PACKED_KINDS, Packed
from remask.bundle.precisions import PRECISIONS
from remask.errors import ModelError
from remask.models.transitional import FC
from remask.runtimes.native import layout, packing

_PACKING_VERSION = 2
_ALIGNMENT = 64


class PackedWeights:
    """Matrices and vectors by the graph's names. They are valid for as long as this object is."""

    def __init__(self, bundle: Bundle, lanes: int, has_bf16_dot: bool) -> None:
        in_pairs = has_bf16_dot and bundle.recipe.precision == "bf16"
        source = bundle.path / WEIGHTS_FILE
        key = repr((_PACKING_VERSION, lanes, in_pairs, str(source), _stamp(source)))
        path = home() / "packed" / hashlib.sha256(key.encode()).hexdigest()[:16]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.parent / ".lock"):
                index = _read_index(path)
                if not (index and is_intact(path, index.get("checksum", ""))):
                    index = _write(path, bundle, lanes, in_pairs)
                with path.open("rb") as file:
                    self._memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise ModelError(f"can't keep the packed weights in {path.parent}: {error}") from None
        with suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        start = np.frombuffer(self._memory, np.uint8).ctypes.data
        self.vectors: dict[str, int] = {name: start + at for name, at in index["vectors"].items()}
        self.matrices = {
            name: layout.Matrix(start + at, *fields, groups=self.vectors.get(f"{name}.groups"))
            for name, (at, *fields) in index["matrices"].items()
        }


def _stamp(source: Path) -> list[int]:
    return [source.stat().st_size, source.stat().st_mtime_ns] if source.exists() else []


def _read_index(path: Path) -> dict[str, Any] | None:
    """None unless the packed file has its size, and its bundle is still there and unchanged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        index = json.loads(path.with_suffix(".json").read_bytes())
        if (index["size"], index["stamp"]) == (path.stat().st_size, _stamp(Path(index["source"]))):
            return index
    return None


def _write(path: Path, bundle: Bundle, lanes: int, in_pairs: bool) -> dict[str, Any]:
    for other in path.parent.glob("?" * len(path.name)):
        if other == path or not _read_index(other):
            other.unlink()
            other.with_suffix(".json").unlink(missing_ok=True)
    source = bundle.path / WEIGHTS_FILE
    with path.open("wb") as file:
        index = _write_tensors(file, bundle, lanes, in_pairs)
        index |= {"size": file.tell(), "source": str(source), "stamp": _stamp(source)}
        file.flush()
        os.fsync(file.fileno())  # before the index, which says that the file is whole
    index["checksum"] = checksum(path)
    with replacing(path.with_suffix(".json")) as partial:
        partial.write_text(json.dumps(index), encoding="utf-8")
    return index


def _write_tensors(file: BinaryIO, bundle: Bundle, lanes: int, in_pairs: bool) -> dict[str, Any]:
    a, vectors, matrices, codes = bundle.architecture, {}, {}, {}
    tensors = dict(bundle.tensors())
    for name, array in tensors.items():
        stem, _, ending = name.rpartition(".")
        group_count = 0
        if ending in PACKED_KINDS and ending != "packed":
            continue
        if name == "embedding.weight" and (PRECISIONS[bundle.recipe.precision].bits or not a.tied):
            continue  # only its rows are read, from the bundle itself
        if ".gate_up." in name and ending not in ("a", "packed"):
            array = packing.interleave(array, lanes)
        if ending == "codes":
            codes[stem] = array
            continue
        if ending == "packed":
            name, matrix = stem, Packed.from_tensors(tensors, stem)
            if ".gate_up." in name:
                by_row = (
                    each if each is None else packing.interleave(each, lanes) for each in matrix[:3]
                )
                matrix = Packed._make([*by_row, matrix.groups])
            array, packed = matrix.codes, packing.pack_codes(matrix, lanes)
            inputs, group_count = array.shape[1], matrix.scales.shape[1]
            vectors[f"{name}.groups"] = _append(file, [matrix.groups])
        elif ending == "scales":
            name, packed = stem, packing.pack_integers(codes.pop(stem), array, lanes)
            _, inputs = a.layer_matrices.get(name.removesuffix(".weight"), (0, a.hidden))
            inputs = a.mlp if name == "conditioning.down.weight" else inputs
            inputs *= len(bundle.taps) if name == FC else 1
        elif array.ndim == 2 and not name.startswith("rope."):
            is_exact, inputs = name.startswith("adapter.") or ".router." in name, array.shape[1]
            packed = packing.pack_floats(array, lanes, in_pairs and not is_exact)
        else:  # with room for a whole panel to be read at its end
            vectors[name] = _append(file, [array.astype(np.float32), np.zeros(2 * lanes, "f")])
            continue
        start = _append(file, packed.pieces)
        panel_bytes = (file.tell() - start) // -(-len(array) // (2 * lanes))
        matrices[name] = [start, panel_bytes, packed.kind, inputs, len(array), group_count]
    return {"vectors": vectors, "matrices": matrices}


def _append(file: BinaryIO, pieces: Iterable[np.ndarray]) -> int:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    start = file.tell()
    for piece in pieces:
        file.write(piece.tobytes())
    return start
