"""Host memory that the system commits only when it is written."""

import mmap
from contextlib import suppress

import numpy as np


def lazy_zeros(size: int, huge_pages: bool = False) -> np.ndarray:
    """`size` zero bytes, aligned to a page of the system."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if huge_pages:
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
