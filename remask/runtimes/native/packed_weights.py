"""A bundle's weights, packed for this machine's kernels once, and memory-mapped from then on."""

import hashlib
import json
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from remask.bundle.bundle import WEIGHTS_FILE, Bundle
from remask.bundle.files import checksum, home, is_intact, replacing
from remask.bundle.precisions import Packed
from remask.errors import ModelError
from remask.program import ops
from remask.runtimes.hardware import lazy_zeros
from remask.runtimes.native import packing
from remask.runtimes.native.library import address_of, ffi

_PACKING_VERSION = 6
_ALIGNMENT, _ARENA_BYTES = 64, 64 << 20


class PackedWeights:
    """Matrices and vectors by their names in the bundle. Pointers live as long as this object."""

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
        self._start, self._vectors = address_of(self._memory), index["vectors"]
        # The fields of each `Matrix` of ops.h.
        self.matrices = {
            name: [self._start + at, *sizes, self.vector(groups), is_fp16, self.vector(scales), run]
            for name, (at, *sizes, groups, is_fp16, scales, run) in index["matrices"].items()
        }
        self._lanes, self._low_ranks, self._owners = (
            lanes,
            bundle.low_ranks(),
            1 + len(bundle.loras),
        )
        self._kept, self._spare = list[Any](), np.zeros(0, np.uint8)

    def low_ranks(self, op: ops.Linear) -> dict[str, Any]:
        """Two fields of a `Linear`. They are small, and are packed anew at each start."""
        if op.name not in self._low_ranks:
            return {}
        array = ffi().new("LowRank[]", self._owners)
        for owner, (a, b) in self._low_ranks[op.name].items():
            b = packing.interleave(b, self._lanes) if op.activation else b
            arrays, rank = packing.pack_low_rank(a, b, self._lanes)
            array[owner] = *map(self._keep, arrays), rank
        self._kept.append(array)
        adapter, *loras = (each.rank for each in array)
        return {"low_ranks": array, "low_width": adapter + max(loras, default=0)}

    def _keep(self, array: np.ndarray) -> Any:
        """The address of a copy, in memory with huge pages."""
        size = array.nbytes + -array.nbytes % _ALIGNMENT
        if size > len(self._spare):
            self._spare = lazy_zeros([max(size, _ARENA_BYTES)], np.uint8, huge_pages=True)
            self._kept.append(self._spare)
        own, self._spare = self._spare[:size], self._spare[size:]
        own[: array.nbytes] = array.ravel().view(np.uint8)
        return address_of(own)

    def vector(self, name: str | None) -> Any:
        return self._start + self._vectors[name] if name else ffi().NULL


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
        packer = _Packer(file, bundle, lanes, in_pairs)
        for program in filter(None, (bundle.program(), bundle.context_program())):
            packer.add_program(program)
        index: dict[str, Any] = {"vectors": packer.vectors, "matrices": packer.matrices}
        index |= {"size": file.tell(), "source": str(source), "stamp": _stamp(source)}
        file.flush()
        os.fsync(file.fileno())  # before the index, which says that the file is whole
    index["checksum"] = checksum(path)
    with replacing(path.with_suffix(".json")) as staged:
        staged.write_text(json.dumps(index), encoding="utf-8")
    return index


class _Packer:
    """Appends weights to a file in the order of their use, and notes where each one is."""

    def __init__(self, file: BinaryIO, bundle: Bundle, lanes: int, in_pairs: bool) -> None:
        self._file, self._lanes, self._in_pairs = file, lanes, in_pairs
        self._tensors = dict(bundle.tensors())
        self.vectors: dict[str, int] = {}
        self.matrices: dict[str, list[Any]] = {}

    def add_program(self, program: ops.Program) -> None:
        for op in program.ops:
            if isinstance(op, ops.Linear):
                is_gated, inputs = bool(op.activation), op.shape[1]
                self._add_matrix(f"{op.name}.weight", inputs, is_gated, op.is_exact)
                if op.bias:
                    self._add_vector(op.bias, self._in_order(self._tensors[op.bias], is_gated))
            elif isinstance(op, ops.Experts):
                for name, (_, inputs) in op.matrices.items():
                    is_gated, bias = name.endswith(".gate_up"), f"{name}.bias"
                    self._add_matrix(f"{name}.weight", inputs, is_gated)
                    if op.has_biases:
                        self._add_vector(bias, self._in_order(self._tensors[bias], is_gated))
            elif isinstance(op, ops.Conv | ops.GatedDelta):
                self._add_vector(op.taps, self._tensors[op.taps].T)
        # These are read in the bundle.
        tables = {*program.tables, *(program.selection.weights if program.selection else ())}
        for name in (*program.weights, *program.ropes):
            if not (name in self.vectors or name in self.matrices or name in tables):
                self._add_vector(name, self._tensors[name])

    def _add_matrix(self, name: str, inputs: int, is_gated: bool, is_exact: bool = False) -> None:
        tensors, lanes, group_count, groups = self._tensors, self._lanes, 0, None
        in_order = partial(self._in_order, is_gated=is_gated)
        if f"{name}.codes" in tensors:
            rows = in_order(tensors[f"{name}.codes"])
            steps = in_order(tensors[f"{name}.steps"]) if f"{name}.steps" in tensors else None
            packed = packing.pack_integers(rows, in_order(tensors[f"{name}.scales"]), lanes, steps)
        elif f"{name}.packed" in tensors:
            codes, scales, zeros, by_input = Packed.from_tensors(tensors, name)
            rows, zeros = in_order(codes), None if zeros is None else in_order(zeros)
            packed = packing.pack_codes(Packed(rows, in_order(scales), zeros, by_input), lanes)
            group_count, groups = scales.shape[1], f"{name}.groups"
            self.vectors[groups] = self._append([by_input])
        else:
            rows = in_order(tensors[name])
            packed = packing.pack_floats(rows, lanes, self._in_pairs and not is_exact)
        if rotation := f"{name}.input_scales" in tensors and f"{name}.input_scales":
            self._add_vector(rotation, tensors[rotation])
        start = self._append(packed.pieces)
        panel_bytes = (self._file.tell() - start) // -(-len(rows) // (2 * lanes))
        sizes = [inputs, len(rows), group_count]
        run = rotation and inputs // tensors[f"{name}.scales"].shape[1]
        rest = groups, packed.fp16_scales, rotation, run
        self.matrices[name] = [start, panel_bytes, packed.kind, *sizes, *rest]

    def _add_vector(self, name: str, array: np.ndarray) -> None:
        padding = np.zeros(2 * self._lanes, np.float32)  # so that a whole panel can be read
        self.vectors[name] = self._append([array.astype(np.float32), padding])

    def _in_order(self, rows: np.ndarray, is_gated: bool) -> np.ndarray:
        return packing.interleave(rows, self._lanes) if is_gated else rows

    def _append(self, pieces: Iterable[np.ndarray]) -> int:
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        start = self._file.tell()
        for piece in pieces:
            self._file.write(piece.tobytes())
        return start
