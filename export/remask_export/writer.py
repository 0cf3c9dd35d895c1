"""Writes a bundle's folder."""

import json
import logging
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from filelock import FileLock

from remask.bundle import bundle
from remask.bundle.bundle import WEIGHTS_FILE, Bundle, Recipe, StoredTensor, open_intact
from remask.bundle.files import checksum, move_durably, read_json
from remask.bundle.precisions import PRECISIONS
from remask.errors import ModelError
from remask.models.vision import Vision
from remask_export.adapter import Adapter
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.peft import read_lora
from remask_export.onnx.graph import build_graph
from remask_export.vision import write_vision
from remask_export.weights_writer import WeightsWriter

log = logging.getLogger(__name__)

# Raise this whenever the same recipe gives other bytes, so that cached bundles are exported again.
# tests/export/test_versions.py fails until you do.
EXPORTER_VERSION = 11


@dataclass(frozen=True)
class Fp8Plan:
    in_bf16: frozenset[str] = frozenset()  # matrices that are too sensitive, such as layers.0.qkv
    agreement: float | None = None  # the share of bf16's top tokens that FP8 then keeps


Calibrate = Callable[[], Fp8Plan]  # it runs the model, which this package can't


class Measures(Protocol):
    """These run a bundle in int8 or int4 as well."""

    def input_squares(self, bundle: Bundle) -> Mapping[str, np.ndarray]:
        """The mean square of each matrix's inputs, by the name of its weight."""

    def passes_int8_cache(self, bundle: Bundle) -> bool: ...


def write_once(folder: Path, recipe: Recipe, write_files: Callable[[Path], None]) -> Bundle:
    """Write under a lock, and move into place when whole. A bundle that is up to date is kept."""
    staging = folder.with_name(f".{folder.name}.partial")
    try:
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            found = open_intact(folder)
            if found and (found.recipe, found.exporter_version) == (recipe, EXPORTER_VERSION):
                return found
            if not found and (folder / WEIGHTS_FILE).exists():
                log.warning("%s is damaged, so it is exported again", folder)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                write_files(staging)
                if folder.exists():
                    shutil.rmtree(folder)
                move_durably(staging, folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            return Bundle.open(folder)
    except OSError as error:
        raise ModelError(f"can't write the bundle {folder}: {error.strerror or error}") from None


def write_model(
    recipe: Recipe,
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    calibrate: Calibrate,
    measures: Measures | None,
    folder: Path,
) -> None:
    """int8 and int4 are written twice: the first runs, to show which inputs need finer weights."""
    is_rounded, squares = PRECISIONS[recipe.precision].bits and not checkpoint.weights.is_gguf, None
    if is_rounded and measures and not checkpoint.architecture.experts:
        _write_files(recipe, checkpoint, adapter, Fp8Plan(), None, folder)
        squares = measures.input_squares(Bundle.open(folder, verify=False))
        for path in folder.iterdir():
            path.unlink()
    plan = calibrate() if recipe.precision == "fp8" else Fp8Plan()
    _write_files(recipe, checkpoint, adapter, plan, squares, folder)
    if is_rounded and measures and measures.passes_int8_cache(Bundle.open(folder, verify=False)):
        _write_manifest(
            folder, read_json(folder / bundle.MANIFEST_FILE) | {"passed_int8_cache": True}
        )


def _write_files(
    recipe: Recipe,
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    plan: Fp8Plan,
    squares: Mapping[str, np.ndarray] | None,
    folder: Path,
) -> None:
    a, vocabulary = checkpoint.architecture, checkpoint.vocabulary
    tensors = adapter.read(a) if adapter else {}
    if recipe.wants_adapter and checkpoint.draft_lora:
        tensors = _draft_lora(checkpoint, checkpoint.draft_lora)
    with (folder / WEIGHTS_FILE).open("wb") as file:
        writer = WeightsWriter(file, checkpoint.weights, recipe.precision, plan.in_bf16, squares)
        writer.write_program(a.program)
        for name, array in tensors.items():
            writer.write(f"adapter.{name}", array.shape, [array])
    texts = {
        bundle.TOKENIZER_FILE: vocabulary.tokenizer_json,
        bundle.TEMPLATE_FILE: vocabulary.chat_template,
        bundle.TOOL_TEMPLATE_FILE: vocabulary.tool_template,
    }
    for name, text in texts.items():
        if text:
            (folder / name).write_text(text, encoding="utf-8")
    if adapter:
        np.save(folder / bundle.PAIRS_FILE, adapter.pairs())
    facts = {"masks": adapter.masks if adapter else 0, "fp8_agreement": plan.agreement}
    describe(folder, recipe, checkpoint, writer.index, facts, write_vision(checkpoint, folder))


def _draft_lora(checkpoint: Checkpoint, folder: Path) -> dict[str, np.ndarray]:
    """A checkpoint's own LoRA. It is not merged, since only draft passes use it."""
    try:
        factors = read_lora(folder, checkpoint.architecture, [checkpoint.family])
    except ModelError as error:
        raise ModelError(f"{error}. Pass --no-adapter to do without it") from None
    return {f"{n}.{half}": x for n, pair in factors.items() for half, x in pair._asdict().items()}


def describe(
    folder: Path,
    recipe: Recipe,
    checkpoint: Checkpoint,
    index: Mapping[str, StoredTensor],
    facts: Mapping[str, Any],
    vision: Vision | None = None,
) -> None:
    """Write the index, the ONNX graph, and last the manifest, which lists the folder's files."""
    a, vocabulary = checkpoint.architecture, checkpoint.vocabulary
    (folder / bundle.INDEX_FILE).write_text(json.dumps(index), encoding="utf-8")
    program = vision.applied_to(a.trace(index)) if vision else a.trace(index)
    ir.save(build_graph(program, recipe.precision, index), folder / bundle.GRAPH_FILE)
    files = sorted(folder.iterdir())
    manifest = {
        "format_version": bundle.FORMAT_VERSION,
        "exporter_version": EXPORTER_VERSION,
        "recipe": asdict(recipe),
        "family": checkpoint.family.name,
        "model": a.name,
        "architecture": asdict(a),
        "decoding": asdict(checkpoint.decoding),
        "stop_ids": vocabulary.stop_ids,
        "template_variables": vocabulary.template_variables,
        **facts,
        "vision": vision and {"name": vision.name} | asdict(vision),
        "files": {path.name: path.stat().st_size for path in files},
        "checksums": {path.name: checksum(path) for path in files},
    }
    _write_manifest(folder, manifest)


def _write_manifest(folder: Path, manifest: Mapping[str, Any]) -> None:
    text = json.dumps(manifest, indent=2) + "\n"
    (folder / bundle.MANIFEST_FILE).write_text(text, encoding="utf-8")
