"""Keeps a NumPy on `PYTHONPATH` from hiding the one that Remask was installed with."""

import os
import sys
import sysconfig
from pathlib import Path


def prefer_own_numpy() -> None:
    """Triton needs NumPy 1, and NVIDIA's images have a folder with NumPy 2 on `PYTHONPATH`.

    Our own packages go ahead of such a folder, in this process and in those that it starts.
    """
    own = sysconfig.get_path("platlib")
    if "numpy" in sys.modules or not _has_numpy_1(own):
        return
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    for index, folder in enumerate(folders):
        if folder and Path(folder, "numpy").is_dir() and not _has_numpy_1(folder):
            os.environ["PYTHONPATH"] = os.pathsep.join([*folders[:index], own, *folders[index:]])
            hiding = [at for at, path in enumerate(sys.path) if Path(path, "numpy").is_dir()]
            sys.path.insert(hiding[0], own)
            return


def _has_numpy_1(folder: str) -> bool:
    return any(Path(folder).glob("numpy-1.*-info"))
