"""Cuts the graph at each attention, and keeps the pieces' engines together in one file.

Piece N runs from layer N - 1's attention to layer N's QKV projection. The first piece starts at
the embedding, and the last ends at the logits. None has the KV cache as an input. A layer with
experts is cut once more, around them.
"""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import onnx_ir as ir

from remask_build.errors import BuildError


def cut(model: ir.Model, layers: int) -> Iterator[ir.Model]:
    names, inputs = {value.name for node in model.graph for value in node.outputs}, list[str]()

    def piece(outputs: list[str]) -> ir.Model:
        graph = ir.convenience.extract(model.graph, [*model.graph.inputs, *inputs], outputs)
        for value in [value for value in graph.inputs if not value.uses()]:
            graph.inputs.remove(value)
        return ir.Model(graph, ir_version=model.ir_version, producer_name=model.producer_name)

    for layer in range(layers):
        yield piece([f"residual.{layer}", f"qkv.{layer}"])
        inputs = [f"residual.{layer}", f"attended.{layer}"]
        if f"routed.{layer}" in names:
            yield piece([f"middle.{layer}", f"expert_input.{layer}", f"router.{layer}"])
            inputs = [f"middle.{layer}", f"expert_input.{layer}", f"routed.{layer}"]
    yield piece(["logits"])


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
