"""Whether the disks have room for a download, its bundle and its engines."""

import shutil
from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path

from remask.bundle.files import home
from remask.errors import ModelError
from remask_export.checkpoint.detect import Recognised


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
    experts = sum(prod(shape) for name, shape in a.layer_matrices.items() if ".experts." in name)
    engines = size * (1 - experts / a.parameters) if with_engines else 0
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
