"""Cuts a program into the pieces that TensorRT compiles, and keeps their engines in one file."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import IO, NamedTuple

from remask.errors import ModelError
from remask.program.ops import (
    FEATURES,
    Attention,
    Conv,
    Embed,
    Experts,
    GatedDelta,
    LogitRows,
    Op,
    Program,
)


class BuildError(ModelError):
    """An engine could not be built, or was rejected."""


class Piece(NamedTuple):
    program: Program  # its inputs and outputs are the values that cross its two ends
    is_engine: bool  # otherwise our kernels run it


def cut(program: Program) -> list[Piece]:
    """TensorRT can't update a cache in place, or size the experts' work inside a CUDA graph.

    A draft head's features are joined outside the engines too, so the same engines serve any head.
    So is Gemma 4's table of per-layer inputs, which exceeds TensorRT's largest tensor.
    An embedding that takes images reads buffers of the runtime's own.
    """

    def fits_an_engine(op: Op) -> bool:
        if isinstance(op, Embed):
            return op is program.ops[0] and not op.takes_images
        is_ours = isinstance(op, Attention | Conv | GatedDelta | Experts)
        return not is_ours and names.get(op.out) != FEATURES

    pieces, end, names = [], 0, {value: name for name, value in program.outputs.items()}
    for is_engine, run in groupby(program.ops, fits_an_engine):
        ops = tuple(run)
        made, end = [op.out for op in ops], end + len(ops)
        inputs = dict.fromkeys(value for op in ops for value in op.inputs if value not in made)
        last = [op.inputs[0] for op in ops if isinstance(op, LogitRows)]  # which a head may read
        live = [value for value in made if program.last_uses.get(value, 0) >= end or value in last]
        outputs = {names.get(value, value.name): value for value in live}
        piece = replace(program, ops=ops, inputs=tuple(inputs), outputs=outputs)
        pieces.append(Piece(piece, is_engine))
    return pieces


@contextmanager
def writing_pieces(path: Path) -> Iterator[Callable[[], IO[bytes]]]:
    """Yield a function that opens the next engine's entry in an uncompressed zip file."""
    with zipfile.ZipFile(path, "w") as archive:
        yield lambda: archive.open(f"{len(archive.namelist())}.engine", "w", force_zip64=True)


def read_pieces(path: Path) -> Iterator[bytes]:
    """The serialised engines in order, one at a time."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
    except zipfile.BadZipFile as error:
        raise BuildError(f"{path} is damaged ({error}): run `remask build --rebuild`") from None
