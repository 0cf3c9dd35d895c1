"""Finds a model's bundle under `REMASK_HOME`, and exports it if it isn't there."""

import hashlib
import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

from remask.bundle.bundle import (
    FILES,
    GRAPH_FILE,
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Bundle,
    Origin,
    Recipe,
    open_intact,
)
from remask.bundle.files import home, read_json, slug
from remask.bundle.precisions import PRECISIONS
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask.models.families import CAUSAL
from remask_export.adapter import Adapter
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.detect import Recognised
from remask_export.writer import (
    EXPORTER_VERSION,
    Calibrate,
    Fp8Plan,
    Measures,
    write_model,
    write_once,
)

log = logging.getLogger(__name__)


def export(
    model: str | Path,
    *,
    revision: str | None = None,
    precision: str = "fp32",
    family: str | None = None,
    wants_adapter: bool = True,
    vet: Callable[[Recognised], None] = lambda recognised: None,
    adapter_for: Callable[[Origin], Adapter | None] = lambda origin: None,
    output: Path | None = None,
    calibrate: Calibrate | None = None,
    measures: Measures | None = None,
    with_engines: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Bundle:
    """Return the bundle of a hub id or a folder, from the cache or in `output`.

    A hub model that was exported before is found without the network. A `revision` that is a
    branch or a tag is always looked up, which is the way to update. A bundle from an older
    exporter is exported again, and is used as it is only if that fails. `vet` can refuse a model
    before its weights are downloaded. `with_engines` has the disk check count TensorRT's engines.
    `overrides` change config.json, and so give a bundle of their own.
    """
    if precision not in PRECISIONS:
        raise ModelError(f"unknown precision {precision}: use {' or '.join(PRECISIONS)}")
    if precision == "fp8" and calibrate is None:
        raise ModelError("fp8 needs calibration: use `remask export`")

    def recipe_for(origin: Origin) -> Recipe:
        adapter = adapter_for(origin)
        changes = json.dumps(overrides, sort_keys=True) if overrides else None
        digest = adapter.digest() if adapter else None
        return Recipe(origin, precision, digest, family, wants_adapter, changes)

    def write(revision: str | None, folder: Path | None = None) -> Bundle:
        def check_disk(recognised: Recognised, download: Mapping[Path, int]) -> None:
            if any(download.values()):  # otherwise the bundle may be there already
                needs = first_start_needs(recognised, precision, download, with_engines, folder)
                check_room(str(model), needs)

        checkpoint = Checkpoint.open(model, revision, family, vet, check_disk, overrides)
        recipe = recipe_for(checkpoint.origin)
        why_not = why_no_adapter(checkpoint.architecture, checkpoint.family.name)
        if recipe.adapter and why_not:
            raise ModelError(f"{model} {why_not}, and takes no adapter")
        folder = folder or _cached(recipe)
        if not folder.exists():
            log.info("Exporting %s in %s", model, precision)
        adapter, plan = adapter_for(checkpoint.origin), calibrate or Fp8Plan
        write_files = partial(write_model, recipe, checkpoint, adapter, plan, measures)
        return write_once(folder, recipe, write_files)

    if output is not None:
        _check_replaceable(output := output.expanduser().resolve())
        return write(revision, output)
    if Path(model).expanduser().exists() or not (known := _exported(str(model), revision)):
        return write(revision)
    recipe = recipe_for(known[0].recipe.origin)
    if bundle := open_intact(_cached(recipe)):
        return bundle
    try:
        return write(recipe.origin.revision)
    except ModelError as error:
        older = next((b for b in known if b.recipe == recipe and open_intact(b.path)), None)
        if older is None:
            raise
        log.warning("Using the bundle of another Remask version, since exporting failed: %s", error)
        return older


def why_no_adapter(a: Architecture, family: str) -> str | None:
    if a.experts:
        return "has experts"
    if a.program.takes_only_chains:
        return "has convolutions"
    if a.per_layer_parameters:
        return "has per-layer inputs"
    return None if family == CAUSAL.name else "is a diffusion model already"


def bundles_home() -> Path:
    return home() / "bundles"


def _cached(recipe: Recipe) -> Path:
    key = hashlib.sha256(repr((EXPORTER_VERSION, astuple(recipe))).encode()).hexdigest()[:12]
    return bundles_home() / f"{slug(recipe.origin.model)}-{recipe.precision}-{key}"


def _exported(model: str, revision: str | None) -> list[Bundle]:
    """The model's cached bundles from any version of the exporter, the newest first."""
    folders = bundles_home().glob("[!.]*")
    newest_first = sorted(folders, key=lambda path: path.stat().st_mtime, reverse=True)
    return [
        bundle
        for bundle in (open_intact(folder, verify=False) for folder in newest_first)
        if bundle
        and bundle.recipe.origin.model == model
        and revision in (None, bundle.recipe.origin.revision)
    ]


def _check_replaceable(output: Path) -> None:
    """Exporting replaces the whole folder, so it must hold nothing but an earlier bundle."""
    if not output.exists():
        return
    if not output.is_dir():
        raise ModelError(f"{output} is a file: name a folder for the bundle")
    present = {path.name for path in output.iterdir()}
    is_ours = present >= {MANIFEST_FILE, GRAPH_FILE, WEIGHTS_FILE} or (
        "format_version" in read_json(output / MANIFEST_FILE, required=False)
    )
    if others := present - (FILES if is_ours else set()):
        raise ModelError(f"{output} holds other files, such as {min(others)}: name a new folder")


def first_start_needs(
    recognised: Recognised,
    precision: str,
    download: Mapping[Path, int],
    with_engines: bool,
    output: Path | None = None,
) -> dict[Path, float]:
    """The most bytes that each folder holds at once.

    FP8's gate needs a bf16 bundle, which is deleted before the FP8 bundle is written. Engines hold
    the weights once more, but for the experts.
    """
    a, size = recognised.architecture, recognised.bytes_in(precision)
    engines = size * (1 - a.expert_parameters / a.parameters) if with_engines else 0
    gate = recognised.bytes_in("bf16") if precision == "fp8" else 0
    needs: dict[Path, float] = {output: size} if output else {}
    needs[home()] = max(gate, engines + (0 if output else size))
    return needs | {folder: needs.get(folder, 0) + count for folder, count in download.items()}


def check_room(model: str, needs: Mapping[Path, float]) -> None:
    """`needs` has bytes by folder, which need not exist yet. Those on one disk add up."""
    existing = {
        folder: next(p for p in (folder, *folder.parents) if p.exists()) for folder in needs
    }
    by_disk = Counter[int]()
    for folder, size in needs.items():
        by_disk[existing[folder].stat().st_dev] += int(size)
    for folder, path in existing.items():
        needed, free = by_disk[path.stat().st_dev], shutil.disk_usage(path).free
        if needs[folder] and needed > free:
            raise ModelError(
                f"not enough disk: {model} needs {needed / 1e9:.1f} GB on that of {folder}, which "
                f"has {free / 1e9:.1f} GB free. Free some, or move HF_HOME or REMASK_HOME"
            )
