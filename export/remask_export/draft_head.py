"""Reads and writes DFlash heads in their published form, and exports one for its target."""

import hashlib
import json
import logging
from collections.abc import Mapping
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx_ir as ir
from safetensors.numpy import save_file

from remask.bundle.bundle import WEIGHTS_FILE, Bundle, Origin, Recipe
from remask.bundle.files import home, read_json, replacing, slug
from remask.models.dflash import HeadConfig
from remask.models.families import DFLASH, Decoding, Family, standard_tensors
from remask.program.ops import Weight
from remask_export.checkpoint.checkpoint import Checkpoint, locate
from remask_export.checkpoint.detect import Recognised
from remask_export.checkpoint.tensors import SINGLE_FILE
from remask_export.checkpoint.weights import Weights, tensors_of
from remask_export.weights_writer import WeightsWriter
from remask_export.writer import EXPORTER_VERSION, describe, write_once

log = logging.getLogger(__name__)

_ROWS_A_PIECE = 4096
_OF_THE_TARGET = ("embedding.", "head.")
_CONTEXT_KV = "context_kv.weight"  # every layer's key and value projections again, as one matrix


def _family(head: HeadConfig) -> Family:
    tensors = {
        module: tuple(part.removeprefix("model.") for part in parts)
        for module, parts in standard_tensors().items()
    }
    layers = range(head.architecture.layers)
    context = tuple(f"layers.{n}.self_attn.{kind}_proj" for n in layers for kind in "kv")
    tensors |= {"fc": ("fc",), "hidden_norm": ("hidden_norm",), "context_kv": context}
    decoding = Decoding((), "block", block_size=head.block_size, mask_id=head.mask_id)
    return Family(DFLASH, (), decoding, tensors=tensors)


def own_weights(head: HeadConfig) -> dict[str, Weight]:
    """Each published tensor is in one of these. The embedding and the LM head are the target's."""
    every = {**head.architecture.program.weights, **head.architecture.context().weights}
    return {n: w for n, w in every.items() if not n.startswith((*_OF_THE_TARGET, _CONTEXT_KV))}


def open_weights(folder: Path, head: HeadConfig) -> Weights:
    a = head.architecture
    expected = own_weights(head) | {_CONTEXT_KV: a.context().weights[_CONTEXT_KV]}
    return Weights(folder, _family(head), replace(a, tied=False), expected)


def publish(folder: Path, head: HeadConfig, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a head in z-lab's format, from arrays under the names of `own_weights`."""
    a, tensors = head.architecture, dict[str, np.ndarray]()
    qkv_ends = np.cumsum([a.heads, a.kv_heads]) * a.head_dim
    for name, weight in own_weights(head).items():
        parts = tensors_of(_family(head), name, weight)
        pieces = np.split(arrays[name], qkv_ends if ".qkv." in name else len(parts))
        tensors |= {p: x.astype(ml_dtypes.bfloat16) for p, x in zip(parts, pieces, strict=True)}
    with replacing(folder / SINGLE_FILE) as path:
        save_file(tensors, path, metadata={"format": "pt"})
    with replacing(folder / "config.json") as path:
        path.write_text(json.dumps(head.published(), indent=2) + "\n", encoding="utf-8")


def export_head(model: str | Path, target: Bundle, precision: str) -> Bundle:
    """A head for another target is refused before its weights are downloaded."""
    base = target.recipe.origin

    def read(folder: Path) -> HeadConfig:
        head = HeadConfig.read(read_json(folder / "config.json"), str(model))
        names = f"the drafter {model} was made for another target than {base.model}"
        return head.fitted_to(target.architecture, base.fingerprint, names)

    def inspect(folder: Path, _: str) -> Recognised:
        return Recognised(_family(head := read(folder)), head.architecture, {})

    source, (family, a, _), name, revision = locate(model, None, inspect)
    head = read(source)
    weights = open_weights(source, head)
    origin = Origin(name, revision, weights.fingerprint())
    checkpoint = Checkpoint(origin, family, a, family.decoding, target.vocabulary(), weights, None)
    recipe = Recipe(origin, precision, None, None, False)
    key = hashlib.sha256(repr((EXPORTER_VERSION, astuple(recipe), base)).encode()).hexdigest()[:12]
    folder = home() / "heads" / f"{slug(name)}-{precision}-{key}"
    return write_once(folder, recipe, partial(_write_files, recipe, checkpoint, head, target))


def _write_files(
    recipe: Recipe, checkpoint: Checkpoint, head: HeadConfig, target: Bundle, folder: Path
) -> None:
    log.info("Exporting %s in %s", recipe.origin.model, recipe.precision)
    with (folder / WEIGHTS_FILE).open("wb") as file:
        writer = WeightsWriter(file, checkpoint.weights, recipe.precision)
        for name, array in target.tensors():
            if name.startswith(_OF_THE_TARGET):  # copied as they are stored
                pieces = np.array_split(array, -(-len(array) // _ROWS_A_PIECE))
                writer.write(name, array.shape, pieces, ir.DataType.from_numpy(array.dtype))
        writer.write_program(head.architecture.program)
        writer.write_program(head.architecture.context())
    facts = {"masks": 0, "target_fingerprint": target.recipe.origin.fingerprint}
    describe(folder, recipe, checkpoint, writer.index, facts)
