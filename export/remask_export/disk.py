"""Whether the disks have room for a download and for its bundle."""

import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from remask_export.errors import ModelError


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
