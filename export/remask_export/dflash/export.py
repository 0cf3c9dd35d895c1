"""Exports a published DFlash head as a bundle for one target."""

import hashlib
import logging
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from remask_export.bundle import (
    CONTEXT_GRAPH_FILE,
    EXPORTER_VERSION,
    Bundle,
    Recipe,
    write_manifest,
    write_once,
)
from remask_export.checkpoint import Checkpoint, Origin, locate
from remask_export.dflash.graphs import build_context_graph
from remask_export.dflash.weights import FAMILY, open_weights
from remask_export.dflash_config import HeadConfig
from remask_export.files import home, read_json, slug
from remask_export.graph import GRAPH_FILE, WEIGHTS_FILE, build_graph
from remask_export.recognition import Recognised
from remask_export.weights_writer import WeightsWriter

log = logging.getLogger(__name__)

_ROWS_A_PIECE = 4096


def export_head(model: str | Path, target: Bundle, precision: str) -> Bundle:
    """A head for another target is refused before its weights are downloaded."""
    base = target.recipe.origin

    def read(folder: Path) -> HeadConfig:
        head = HeadConfig.read(read_json(folder / "config.json"), str(model))
        names = f"the drafter {model} was made for another target than {base.model}"
        return head.fitted_to(target.architecture, base.fingerprint, names)

    source, _, name, revision = locate(
        model, None, lambda folder, _: Recognised(FAMILY, read(folder).architecture, {})
    )
    head = read(source)
    weights = open_weights(source, head)
    origin = Origin(name, revision, weights.fingerprint())
    decoding = replace(FAMILY.decoding, block_size=head.block_size, mask_id=head.mask_id)
    checkpoint = Checkpoint(
        origin, FAMILY, head.architecture, decoding, target.vocabulary(), weights, None
    )
    recipe = Recipe(origin, precision, None, None, False)
    key = hashlib.sha256(repr((EXPORTER_VERSION, astuple(recipe), base)).encode()).hexdigest()[:12]
    folder = home() / "heads" / f"{slug(name)}-{precision}-{key}"
    return write_once(folder, recipe, partial(_write_files, recipe, checkpoint, head, target))


def _write_files(
    recipe: Recipe, checkpoint: Checkpoint, head: HeadConfig, target: Bundle, folder: Path
) -> None:
    log.info("Exporting %s in %s", recipe.origin.model, recipe.precision)
    with (folder / WEIGHTS_FILE).open("wb") as file:
        writer = _HeadWriter(file, checkpoint, recipe.precision, target)
        block = build_graph(head.architecture, recipe.precision, writer)
        context = build_context_graph(head, recipe.precision, writer)
    ir.save(block, folder / GRAPH_FILE)
    ir.save(context, folder / CONTEXT_GRAPH_FILE)
    link = {"taps": head.taps, "target_fingerprint": target.recipe.origin.fingerprint}
    write_manifest(folder, recipe, checkpoint, 0, link)


class _HeadWriter(WeightsWriter):
    """Copies the target's embedding and LM head as they are stored, and writes no weight twice."""

    def __init__(self, file: BinaryIO, head: Checkpoint, precision: str, target: Bundle) -> None:
        super().__init__(file, head, {}, precision)
        self._borrowed = {
            n: x for n, x in target.tensors() if n.startswith(("embedding.", "head."))
        }
        self._written: dict[str, ir.TensorProtocol] = {}

    def __getitem__(self, name: str) -> ir.TensorProtocol:
        if name not in self._written:
            is_borrowed = name in self._borrowed
            self._written[name] = self._copy(name) if is_borrowed else super().__getitem__(name)
        return self._written[name]

    def _copy(self, name: str) -> ir.TensorProtocol:
        array = self._borrowed[name]
        pieces = np.array_split(array, -(-len(array) // _ROWS_A_PIECE))
        return self._write(name, array.shape, pieces, ir.DataType.from_numpy(array.dtype))
