"""The cores and memory that this process may use, which a container can limit."""

import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    import psutil  # on use, so that a GPU benchmark runs without it

    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return max(1, min(cores, quota[0] // quota[1])) if quota else cores


def usable_memory() -> int:
    import psutil

    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limit])


def _numbers(*names: str) -> list[int]:
    """The numbers in these control files, or none if one is absent or says "no limit"."""
    try:
        words = [w for name in names for w in (_CGROUP / name).read_text("ascii").split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []
