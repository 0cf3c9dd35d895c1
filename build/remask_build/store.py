"""Engines under `REMASK_HOME`, named after all that they depend on: a stale one is never found."""

import hashlib
import logging
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx_ir as ir
from filelock import FileLock

from remask.bundle.bundle import Bundle
from remask.bundle.files import checksum, home, is_intact, move_durably, replacing, unique_slug
from remask.logs import throttled
from remask_build.compiler import DECODE, PREFILL, Profiles, compile_pieces
from remask_build.pieces import BuildError
from remask_export.exporter import check_room
from remask_export.onnx.graph import graph_of

log = logging.getLogger(__name__)

_PROGRESS_EVERY_SECONDS = 5
# Raise this when a change to the cuts, the check or the `torch` runtime outdates stored engines.
_CHECK_VERSION = 4


def ensure_engine(
    trt: Any,
    bundle: Bundle,
    profiles: Profiles,
    gpu: str,
    accept: Callable[[Path], None],
    rebuild: bool = False,
) -> Path:
    """The file of the pieces' engines, which are built if need be.

    `accept` rejects new engines by raising `BuildError`. A rejection is remembered, so that
    each start doesn't spend minutes on the same result. Other errors, such as a lack of memory,
    may not recur, and are not remembered.
    """
    machine = (trt.__version__, gpu, platform.machine())
    graph = hashlib.sha256(ir.to_proto(graph_of(bundle)).SerializeToString()).hexdigest()
    bounds = [profiles.piece_bounds(index) for index in (DECODE, PREFILL)]
    # The graph holds no weights, so the recipe and the exporter's version stand for them.
    key = _digest(machine, graph, bundle.recipe, bundle.exporter_version, bounds, _CHECK_VERSION)
    folder = home() / "engines"
    name = unique_slug(bundle.recipe.origin.model)
    path = folder / f"{name}-{bundle.recipe.precision}-{key}.engine"
    partial, verdict = path.with_suffix(".partial"), path.with_suffix(".rejected")
    summed = path.with_suffix(".checksum")
    with FileLock(folder / "lock"):  # one build at a time: they share the timing cache and the GPU
        if path.exists() and not rebuild:
            if summed.exists() and is_intact(path, summed.read_text("utf-8", "replace")):
                return path
            log.warning("%s is damaged, so it is built again", path)
        if verdict.exists() and not rebuild:
            raise BuildError(f"{verdict.read_text('utf-8')} (`remask build --rebuild` tries again)")
        partial.unlink(missing_ok=True)  # of a build that was killed
        size = sum(array.nbytes for name, array in bundle.tensors() if ".experts." not in name)
        check_room(f"building engines for {bundle.recipe.origin.model}", {folder: size})
        log.info("Building TensorRT engines for %s, which can take minutes", gpu)
        progress = throttled(log.info, _PROGRESS_EVERY_SECONDS)
        try:
            timings = folder / f"timings-{_digest(machine)}"
            report = compile_pieces(
                trt, bundle, profiles, partial, timing_cache=timings, progress=progress
            )
            log.info("Scratch memory: %d MiB", report.scratch_bytes >> 20)
            try:
                accept(partial)
            except BuildError as error:
                verdict.write_text(str(error), "utf-8")
                path.unlink(missing_ok=True)
                raise
            verdict.unlink(missing_ok=True)
            with replacing(summed) as written:
                written.write_text(checksum(partial), "utf-8")
            move_durably(partial, path)
            return path
        finally:
            partial.unlink(missing_ok=True)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
