"""Exports a draft head for its target, and writes a trained one in its published form."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
from safetensors.numpy import save_file

from remask.bundle.bundle import WEIGHTS_FILE, Bundle, Origin, Recipe, open_intact
from remask.bundle.files import home, read_json, replacing, slug
from remask.errors import ModelError
from remask.models.architecture import Head
from remask.models.head_config import HeadConfig, disputed
from remask.models.qwen3_5 import Qwen35
from remask.program.ops import Weight
from remask.program.tracer import SHIFT
from remask_export.checkpoint.checkpoint import Checkpoint, locate
from remask_export.checkpoint.detect import Recognised
from remask_export.checkpoint.heads import (
    CONTEXT_KV,
    HeadSource,
    block_family,
    embedding_scale,
    mtp_source,
    read_source,
    weights_of,
)
from remask_export.checkpoint.tensors import SINGLE_FILE, list_tensors
from remask_export.checkpoint.weights import tensors_of
from remask_export.weights_writer import WeightsWriter
from remask_export.writer import EXPORTER_VERSION, describe, write_once

log = logging.getLogger(__name__)

_ROWS_A_PIECE = 4096


def own_weights(head: HeadConfig) -> dict[str, Weight]:
    """Of a head that is being trained, which has the target's embedding and LM head."""
    every = weights_of(head.architecture).items()
    return {n: w for n, w in every if not n.startswith(("embedding.", "head.", CONTEXT_KV))}


def publish(folder: Path, head: HeadConfig, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a head in z-lab's format, from arrays under the names of `own_weights`."""
    a, tensors = head.architecture, dict[str, np.ndarray]()
    qkv_ends = np.cumsum([a.heads, a.kv_heads]) * a.head_dim
    for name, weight in own_weights(head).items():
        parts = tensors_of(block_family(head), name, weight)
        pieces = np.split(arrays[name], qkv_ends if ".qkv." in name else len(parts))
        tensors |= {p: x.astype(ml_dtypes.bfloat16) for p, x in zip(parts, pieces, strict=True)}
    with replacing(folder / SINGLE_FILE) as path:
        save_file(tensors, path, metadata={"format": "pt"})
    with replacing(folder / "config.json") as path:
        path.write_text(json.dumps(head.published(), indent=2) + "\n", encoding="utf-8")


def export_head(
    model: str | Path, target: Bundle, precision: str, flipped: Sequence[str] = ()
) -> Bundle:
    """A head for another target is refused before its weights are downloaded.

    `flipped` has those of its `disputed_points` that are to be read in the less usual way.
    """
    folder, name, revision = _locate(model, target)
    source = read_source(folder, str(model), target, flipped, list_tensors(folder))
    return _export(source, folder, Origin(name, revision, ""), target, precision, flipped)


def disputed_points(model: str | Path, target: Bundle) -> list[str]:
    config = read_json(_locate(model, target)[0] / "config.json")
    return disputed(config, embedding_scale(target))


def export_mtp(target: Bundle, precision: str) -> Bundle:
    """The layer that drafts in the target's own checkpoint. It is read only once."""
    a, (model, revision, _) = target.architecture, astuple(target.recipe.origin)
    if not (isinstance(a, Qwen35) and a.has_mtp):
        raise ModelError(f"{model} has no mtp layer")
    origin = Origin(f"{model}'s mtp layer", revision, "")
    if found := open_intact(_cached(origin, target, precision, ())):
        return found
    source = mtp_source(a)
    recognised = Recognised(source.family, source.head, {})
    pinned = None if Path(model).exists() else revision
    folder, *_ = locate(model, pinned, lambda folder, name: recognised)
    return _export(source, folder, origin, target, precision, ())


def _locate(model: str | Path, target: Bundle) -> tuple[Path, str, str]:
    def inspect(folder: Path, _: str) -> Recognised:
        source = read_source(folder, str(model), target)
        return Recognised(source.family, source.head, {})

    folder, _, name, revision = locate(model, None, inspect)
    return folder, name, revision


def _cached(origin: Origin, target: Bundle, precision: str, flipped: Sequence[str]) -> Path:
    """The target's precision counts too, since its weights are copied as they are stored."""
    facts = EXPORTER_VERSION, origin.model, origin.revision, target.recipe, sorted(flipped)
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
    return home() / "heads" / f"{slug(origin.model)}-{precision}-{key}"


def _export(
    source: HeadSource,
    folder: Path,
    origin: Origin,
    target: Bundle,
    precision: str,
    flipped: Sequence[str],
) -> Bundle:
    if folder.is_file():
        raise ModelError(f"{origin.model} is in a GGUF file, and heads are read from safetensors")
    weights, (head, family, _) = source.open(folder), source
    if "id_offsets.weight" in weights:
        ids = weights.read("id_offsets.weight") + np.arange(weights.shapes["head.weight"][0])
        if not 0 <= ids.min() <= ids.max() < head.vocab:
            raise ModelError(f"d2t of {origin.model} leads outside the target's vocabulary")
    origin = replace(origin, fingerprint=weights.fingerprint())
    checkpoint = Checkpoint(
        origin, family, head, family.decoding, target.vocabulary(), weights, None
    )
    recipe = Recipe(origin, precision, None, None, False)
    write = partial(_write_files, recipe, checkpoint, source, target)
    return write_once(_cached(origin, target, precision, flipped), recipe, write)


def _write_files(
    recipe: Recipe, checkpoint: Checkpoint, source: HeadSource, target: Bundle, folder: Path
) -> None:
    log.info("Exporting %s in %s", recipe.origin.model, recipe.precision)
    head = source.head
    with (folder / WEIGHTS_FILE).open("wb") as file:
        writer = WeightsWriter(file, checkpoint.weights, recipe.precision)
        for ours, theirs in source.borrowed.items():
            _copy(writer, head, ours, target, theirs)
        if shift := head.program.weights.get(name := f"{SHIFT}.weight"):
            writer.write(name, shift.shape, [np.broadcast_to([1, 0], shift.shape)])
        writer.write_program(head.program)
        writer.write_program(head.context())
    facts = {"masks": 0, "target_fingerprint": target.recipe.origin.fingerprint}
    describe(folder, recipe, checkpoint, writer.index, facts)


def _copy(writer: WeightsWriter, head: Head, ours: str, target: Bundle, theirs: str) -> None:
    """As it is stored. A table is plain, and a matrix is quantised wherever the target's is."""
    stored = {n.removeprefix(theirs): x for n, x in target.tensors() if n.startswith(theirs)}
    is_table = ours in head.program.tables
    if is_table and ours.removesuffix(".weight") not in head.program.matrices:
        stored = {"": stored[""]}
    elif not is_table and len(stored) > 1:
        stored.pop("", None)
    for ending, array in stored.items():
        pieces = np.array_split(array, -(-len(array) // _ROWS_A_PIECE))
        writer.write(ours + ending, array.shape, pieces, ir.DataType.from_numpy(array.dtype))
